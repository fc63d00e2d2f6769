// The nine recurrent ops: three standard ones and our sequence and cell ops, all on one kernel.
#include "base/mapped_pages.h"
#include "ort/custom_op.h"
#include "ort/shape_inference.h"
#include "rnn/layer.h"

namespace ort_recurrent::ort {
namespace {

Spec ReadSpec(const Op& op, const NodeInfo& node) {
  std::array<std::string, kInputCount> names;
  for (size_t i = 0; i < std::min(node.input_count(), op.inputs.size()); ++i) {
    names[op.inputs[i]] = node.InputName(i);
  }
  Spec spec(op, node.attributes(), !names[kB].empty());
  spec.tensor_names = std::move(names);
  return spec;
}

class RecurrentKernel final : public Kernel {
 public:
  RecurrentKernel(const Op& op, const NodeInfo& node) : layer_(ReadSpec(op, node)) {
    Inputs constants;
    std::array<bool, kInputCount> varying{};
    for (size_t i = 0; i < op.inputs.size(); ++i) {
      const Input input = op.inputs[i];
      if (layer_.spec().tensor_names[input].empty()) continue;
      constants[input] = node.Constant(i);
      varying[input] = !constants[input];
    }
    try {
      layer_.PackConstants(constants, varying);
    } catch (const std::invalid_argument&) {
      // Stock ORT loads wrong weights and fails only if the node runs. Unpacked, so will this.
    }
    for (size_t i = 0; i < op.inputs.size(); ++i) {
      const Input input = op.inputs[i];
      if (layer_.spec().tensor_names[input].empty()) continue;
      if (layer_.Needs(input)) {
        needed_.push_back(i);
      } else {
        UnloadFilePages(constants[input]);
      }
    }
  }

  void Compute(Call& call) const override {
    Inputs inputs;
    for (const size_t i : needed_) inputs[layer_.spec().op.inputs[i]] = call.Input(i);
    layer_.Run(inputs, call, &call);
  }

 private:
  Layer layer_;
  std::vector<size_t> needed_;
};

std::unique_ptr<Kernel> MakeKernel(const char* name, const NodeInfo& node) {
  return std::make_unique<RecurrentKernel>(*FindRecurrentOp(name), node);
}

}  // namespace

void AddRecurrentSchemas(std::vector<Schema>& schemas) {
  for (const Op& op : RecurrentOps()) {
    if (op.form == OpForm::kStandard) AddReplacement(schemas, op.name, MakeKernel, 7, 998);
  }
}

std::vector<Schema> SequenceAndCellSchemas() {
  std::vector<Schema> schemas;
  for (const Op& op : RecurrentOps()) {
    if (op.form == OpForm::kStandard) continue;
    Schema schema{.name = op.name, .make_kernel = MakeKernel, .infer_shapes = InferRecurrentShapes};
    for (const Input input : op.inputs) {
      const bool required = input == kX || input == kW || input == kR;
      Parameter& added = schema.inputs.emplace_back(
          Parameter{required ? INPUT_OUTPUT_REQUIRED : INPUT_OUTPUT_OPTIONAL});
      if (input == kMask) added.type = ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL;
      if (input >= kWScale) added.type = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
    }
    schema.outputs.assign(op.output_count(), {INPUT_OUTPUT_REQUIRED});
    schemas.push_back(std::move(schema));
  }
  return schemas;
}

}  // namespace ort_recurrent::ort
