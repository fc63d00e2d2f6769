// TensorIterator as an ORT op.
#include "iterator/tensor_iterator.h"
#include "ort/custom_op.h"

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
    std::vector<Tensor> inputs(iterator_.input_count());
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (iterator_.Needs(i)) inputs[i] = call.Input(i);
    }
    iterator_.Run(inputs, call, &call);
  }

 private:
  iterator::TensorIterator iterator_;
};

}  // namespace

// There is no shape function: the graph pass declares the outputs' shapes in the model.
Schema TensorIteratorSchema() {
  return {.name = "TensorIterator",
          .make_kernel = [](const char*, const NodeInfo& node) -> std::unique_ptr<Kernel> {
            return std::make_unique<IteratorKernel>(node);
          },
          .inputs = {{INPUT_OUTPUT_VARIADIC}},
          .outputs = {{INPUT_OUTPUT_VARIADIC, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT}}};
}

}  // namespace ort_recurrent::ort
