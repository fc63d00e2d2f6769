// A sequence or cell op inside a program. It is planned once, and then calls the driver directly.
#include <algorithm>

#include "program/instructions/lowering.h"
#include "rnn/layer.h"

namespace ort_recurrent::program {
namespace {

using Floats32 = Sequence<float>;
constexpr Input kDataInputs[] = {kX, kH0, kC0};
constexpr Recurring::Role kInputRoles[] = {&Floats32::x, &Floats32::h0, &Floats32::c0};
constexpr Recurring::Role kOutputRoles[] = {&Floats32::y, &Floats32::h, &Floats32::c};

// A task's operands have these axes.
constexpr Axis kTaskAxes[] = {kRows, kSteps, kDirections, kFeatures};

// Leaves the operands X, H0 and C0.
void Load(Instruction& instruction, const Attributes& own, std::span<const Tensor> constants) {
  const Op& op = *FindRecurrentOp(instruction.name);
  auto layer = std::make_shared<Layer>(Spec(op, own));
  if (layer->spec().reverse_y) Fail("in a program it does not take reverse_y");
  Inputs weights;
  Ints data(std::size(kDataInputs), -1);
  for (size_t i = 0; i < instruction.operands.size(); ++i) {
    const Input input = op.inputs[i];
    if (instruction.operands[i] < 0) continue;
    if (input == kLengths || input == kMask) Fail("in a program it takes no lengths and no mask");
    if (std::ranges::count(kDataInputs, input)) {
      data[input] = instruction.operands[i];
    } else {
      weights[input] = ConstantOperand(instruction, i, constants);
    }
  }
  layer->PackConstants(weights, {});
  instruction.operands = data;
  instruction.results = op.output_count();
  instruction.packed = std::move(layer);
}

View InputOperand(const View& view, const Layout& layout) {
  View operand{view.array, view.offset, {}, {}};
  for (const Axis axis : kTaskAxes) {
    const int position = layout.Position(axis);
    operand.dims.push_back(layout.SizeIn(view.dims, axis));
    operand.strides.push_back(position < 0 ? 0 : view.strides[size_t(position)]);
  }
  return operand;
}

View OutputOperand(const View& view, const Layout& layout, const PerAxis& sizes) {
  View operand{view.array, view.offset, {}, {}};
  for (const Axis axis : kTaskAxes) {
    operand.dims.push_back(sizes[axis]);
    operand.strides.push_back(layout.Strides(sizes)[axis]);
  }
  return operand;
}

void Lower(Lowering& l) {
  const Layer& layer = l.Packed<Layer>();
  const Spec& spec = layer.spec();
  Inputs inputs;
  for (const Input input : kDataInputs) {
    if (input == kX || l.Has(input))
      inputs[input] = {DataType::kFloat32, nullptr, l.FloatOperand(input).shape};
  }
  Recurring recurring{std::make_shared<const Floats32>(layer.Describe(inputs)), {}};
  const Floats32& sequence = *recurring.sequence;

  std::vector<View> operands;
  const auto sizes = layer.OutputSizes(sequence);
  for (size_t i = 0; i < spec.op.output_count(); ++i) {
    const size_t which = i + (spec.op.form == OpForm::kCell);
    const Layout& layout = which == 0 ? spec.y_layout : spec.final_layout;
    const Layout::Shape shape = layout.ShapeOf(sizes[which]);
    const View out =
        l.builder.Allocate({Dims(shape).begin(), Dims(shape).end()}, PlainOrder(shape.rank));
    operands.push_back(OutputOperand(out, layout, sizes[which]));
    recurring.roles.push_back(kOutputRoles[which]);
    l.Define(out);
  }
  for (const Input input : kDataInputs) {
    if (!inputs[input]) continue;
    View operand = InputOperand(l.Whole(input), input == kX ? spec.x_layout : spec.state_layout);
    operand = l.builder.WithContiguous(operand, operand.rank() - 1);
    // With the product of x as a task of its own, the planner may take it out of the cycle.
    const bool projects =
        input == kX && l.builder.batches_steps && sequence.steps == 1 && spec.directions == 1;
    if (projects) {
      operand = MultiplyByMatrix(l.builder, operand, sequence.matrices.directions[0].input,
                                 sequence.vectors.directions[0].input_bias);
    }
    Ints shape = operand.dims;
    shape[0] = int64_t(sequence.rows);
    operands.push_back(operand.Broadcast(shape));
    recurring.roles.push_back(projects ? nullptr : kInputRoles[input]);
  }
  l.builder.Emit({std::move(recurring), std::move(operands), 1, spec.op.output_count()});
}

}  // namespace

std::optional<Opcode> RecurrentOpcode(const std::string& name) {
  const Op* op = FindRecurrentOp(name);
  if (!op || op->form == OpForm::kStandard) return std::nullopt;
  return Opcode{op->name, 1, op->inputs.size(), Lower, true, Load};
}

}  // namespace ort_recurrent::program
