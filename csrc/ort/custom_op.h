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

  const OrtApi* table = nullptr;
  std::string subject;
  size_t output_count = 0;
};

struct Parameter {
  OrtCustomOpInputOutputCharacteristic presence;
  // Undefined means any: the kernel checks it, with a better message. Each such parameter adds
  // about 20 µs to the start of every session.
  ONNXTensorElementDataType type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
};

using KernelMaker = std::unique_ptr<Kernel> (*)(const char* name, const NodeInfo& node);

struct Schema {
  const char* name;
  KernelMaker make_kernel;
  std::vector<Parameter> inputs{}, outputs{};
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
  static void Enter(const OrtCustomOp* op) { api = static_cast<const CustomOp*>(op)->table_; }

  Schema schema_;
  const OrtApi* const table_ = api;
};

// Adds an op of the default domain that takes the place of ORT's own kernel in these opsets.
void AddReplacement(std::vector<Schema>& schemas, const char* name, KernelMaker make_kernel,
                    int first_version, int last_version);

// All of those, and two families of them.
std::vector<Schema> StandardSchemas();
void AddRecurrentSchemas(std::vector<Schema>& schemas);
void AddStatefulSchemas(std::vector<Schema>& schemas);
// Those of the domain ort_recurrent.
std::vector<Schema> SequenceAndCellSchemas();
std::vector<Schema> IteratorSchemas();

}  // namespace ort_recurrent::ort
