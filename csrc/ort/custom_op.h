// An op's schema and kernel, in the form of ORT's table of callbacks.
#pragma once

#include <memory>
#include <vector>

#include "ort/node.h"

namespace ort_recurrent::ort {

class Kernel {
 public:
  virtual ~Kernel() = default;
  // Many calls may run at once.
  virtual void Compute(Call& call) const = 0;

  std::string subject;
  size_t output_count = 0;
};

struct Schema {
  const char* name;
  std::unique_ptr<Kernel> (*make_kernel)(const char* name, const NodeInfo& node);
  std::vector<OrtCustomOpInputOutputCharacteristic> inputs{}, outputs{};
  ONNXTensorElementDataType output_type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  void (*infer_shapes)(const char* name, OrtShapeInferContext* context) = nullptr;
  int first_version = 1;
  int last_version = INT32_MAX;
};

class CustomOp : public OrtCustomOp {
 public:
  explicit CustomOp(Schema schema);

 private:
  static const Schema& Of(const OrtCustomOp* op) {
    return static_cast<const CustomOp*>(op)->schema_;
  }

  Schema schema_;
};

// The ops that take the place of ORT's own kernels, in the default domain.
std::vector<Schema> StandardSchemas();
// Those of the domain ort_recurrent.
std::vector<Schema> SequenceAndCellSchemas();
Schema TensorIteratorSchema();

}  // namespace ort_recurrent::ort
