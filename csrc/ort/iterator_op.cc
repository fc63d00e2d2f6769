// TensorIterator as an ORT op.
#include "ort/custom_op.h"
#include "ort/replay.h"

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
      : iterator_(node.attributes(), Constants(node), node.output_count()) {
    for (const size_t input : iterator_.run_time_inputs()) {
      is_constant_.push_back(!node.InputName(input).empty() && node.Constant(input));
    }
  }

  void Compute(Call& call) const override {
    std::vector<Tensor> inputs;
    inputs.reserve(iterator_.run_time_inputs().size());
    for (const size_t input : iterator_.run_time_inputs()) inputs.push_back(call.Input(input));
    RunAndRecord(iterator_, inputs, is_constant_, call, call);
  }

 private:
  program::TensorIterator iterator_;
  std::vector<bool> is_constant_;  // by run-time input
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
