// TensorIterator as an ORT op.
#include "ort/custom_op.h"
#include "program/tensor_iterator.h"

namespace ort_recurrent::ort {
namespace {

std::vector<Tensor> Constants(const NodeInfo& node) {
  std::vector<Tensor> constants;
  for (size_t i = 0; i < node.input_count(); ++i) {
    constants.push_back(node.InputName(i).empty() ? Tensor{} : node.Constant(i));
  }
  return constants;
}

class IteratorKernel final : public Kernel {
 public:
  explicit IteratorKernel(const NodeInfo& node)
      : iterator_(node.attributes(), Constants(node), node.output_count()) {}

  void Compute(Call& call) const override {
    std::vector<Tensor> inputs;
    inputs.reserve(iterator_.run_time_inputs().size());
    for (const size_t input : iterator_.run_time_inputs()) inputs.push_back(call.Input(input));
    iterator_.Run(inputs, call, &call);
  }

 private:
  program::TensorIterator iterator_;
};

}  // namespace

// A shape function could not leave a rank unknown, so there is none, and ORT takes the outputs'
// types from the schema or from the model. Version 1 models need not declare them. Hence two names
// for one kernel: with float32 outputs, and with those that the model declares.
std::vector<Schema> IteratorSchemas() {
  const auto make_kernel = [](const char*, const NodeInfo& node) -> std::unique_ptr<Kernel> {
    return std::make_unique<IteratorKernel>(node);
  };
  const Parameter any{INPUT_OUTPUT_VARIADIC};
  const Parameter floats{INPUT_OUTPUT_VARIADIC, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT};
  return {{"TensorIterator", make_kernel, {any}, {floats}},
          {"TypedTensorIterator", make_kernel, {any}, {any}}};
}

}  // namespace ort_recurrent::ort
