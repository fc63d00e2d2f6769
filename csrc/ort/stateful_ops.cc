// ONNX's LinearAttention and CausalConvWithState, each run as a program of one instruction.
#include <map>

#include "linear/values.h"
#include "ort/custom_op.h"
#include "program/tensor_iterator.h"

namespace ort_recurrent::ort {
namespace {

constexpr size_t kResults = 2;

struct Instruction {
  const char* name;
  Ints integers;
  float alpha;
  size_t state_input;
};

Instruction LinearAttentionOf(const NodeInfo& node) {
  constexpr size_t kDecay = 4, kBeta = 5;
  const Attributes attributes = node.attributes();
  const std::string rule = attributes.Get<std::string>("update_rule", "gated_delta");
  const bool decays = rule == "gated" || rule == "gated_delta";
  const bool corrects = rule == "delta" || rule == "gated_delta";
  if (!decays && !corrects && rule != "linear")
    Fail("its update_rule ", Quoted(rule), " is unknown");
  if (decays == node.InputName(kDecay).empty() || corrects == node.InputName(kBeta).empty())
    Fail("its inputs decay and beta do not fit the update_rule ", Quoted(rule));
  return {"LinearAttention",
          {attributes.Get<int64_t>("q_num_heads"), attributes.Get<int64_t>("kv_num_heads")},
          attributes.Get<float>("scale"),
          3};
}

Instruction CausalConvOf(const NodeInfo& node) {
  const std::string activation = node.attributes().Get<std::string>("activation", "none");
  if (activation != "none" && activation != "silu" && activation != "swish")
    Fail("its activation ", Quoted(activation), " is unknown");
  return {"CausalConv", {1, activation != "none"}, 0, 3};
}

Attributes ProgramOf(const Instruction& instruction, const NodeInfo& node) {
  const int64_t inputs = int64_t(node.input_count());
  Ints operands = {inputs}, integers = instruction.integers;
  for (int64_t i = 0; i < inputs; ++i)
    operands.push_back(node.InputName(size_t(i)).empty() ? -1 : i);
  integers.insert(integers.begin(), std::ssize(integers));
  const std::map<std::string, Attribute> attributes = {
      {"instructions", Strings{instruction.name}},
      {"operands", operands},
      {"integers", integers},
      {"floats", Floats{instruction.alpha, 0}},
      {"last_outputs", Ints{0, inputs, 1, inputs + 1}}};
  return Attributes([attributes](const std::string& name) -> std::optional<Attribute> {
    const auto found = attributes.find(name);
    return found == attributes.end() ? std::nullopt : std::optional(found->second);
  });
}

size_t ElementsIn(Dims dims) { return size_t(program::CountOf(dims)); }

// Gives a program float32 memory for each output, and then hands that on in the node's type.
class FloatOutputs final : public Outputs {
 public:
  FloatOutputs(Call& call, std::array<DataType, kResults> types) : call_(call), types_(types) {}

  void* Allocate(size_t index, DataType type, Dims dims) override {
    void* const own = call_.Allocate(index, types_[index], dims);
    if (own && types_[index] == type) return own;
    narrow_[index] = own;
    wide_[index] = Buffer(ElementsIn(dims) * sizeof(float));
    return wide_[index].data();
  }

  void Finish() const {
    for (size_t i = 0; i < kResults; ++i) {
      if (!narrow_[i]) continue;
      WriteValues(reinterpret_cast<const float*>(wide_[i].data()), wide_[i].size() / sizeof(float),
                  types_[i], narrow_[i], 1);
    }
  }

 private:
  Call& call_;
  const std::array<DataType, kResults> types_;
  std::array<Buffer, kResults> wide_;
  std::array<void*, kResults> narrow_{};
};

class OneInstructionKernel final : public Kernel {
 public:
  OneInstructionKernel(const Instruction& instruction, const NodeInfo& node)
      : iterator_(ProgramOf(instruction, node), FloatConstants(node), kResults),
        typed_input_(node.InputName(instruction.state_input).empty() ? 0
                                                                     : instruction.state_input) {
    program::FreeAxes free_axes;
    for (const size_t input : iterator_.run_time_inputs())
      free_axes.push_back(node.FreeAxes(input));
    iterator_.ExpectToVary(std::move(free_axes));
  }

  void Compute(Call& call) const override {
    std::vector<Tensor> inputs;
    std::vector<Buffer> widened;
    inputs.reserve(iterator_.run_time_inputs().size());
    for (const size_t index : iterator_.run_time_inputs()) {
      Tensor& input = inputs.emplace_back(call.Input(index));
      if (!IsHalf(input.type)) continue;
      const size_t count = ElementsIn(input.dims);
      auto* const wide =
          reinterpret_cast<float*>(widened.emplace_back(count * sizeof(float)).data());
      ReadValues(input.type, input.data, 1, count, wide);
      input = {DataType::kFloat32, wide, input.dims};
    }
    FloatOutputs outputs(call, {call.Input(0).type, call.Input(typed_input_).type});
    iterator_.Run(inputs, outputs, &call);
    outputs.Finish();
  }

 private:
  static std::vector<Tensor> FloatConstants(const NodeInfo& node) {
    std::vector<Tensor> constants = node.Constants();
    for (Tensor& constant : constants) {
      if (constant.type != DataType::kFloat32) constant = {};
    }
    return constants;
  }

  program::TensorIterator iterator_;
  size_t typed_input_;  // whose type the next state has
};

template <Instruction (*kInstructionOf)(const NodeInfo&)>
std::unique_ptr<Kernel> MakeKernel(const char*, const NodeInfo& node) {
  return std::make_unique<OneInstructionKernel>(kInstructionOf(node), node);
}

}  // namespace

// Opset 29 changes both.
void AddStatefulSchemas(std::vector<Schema>& schemas) {
  AddReplacement(schemas, "LinearAttention", MakeKernel<LinearAttentionOf>, 27, 28);
  AddReplacement(schemas, "CausalConvWithState", MakeKernel<CausalConvOf>, 27, 28);
}

}  // namespace ort_recurrent::ort
