// A sequence or cell op inside a program. It is planned once, and then calls the driver directly.
#include <algorithm>

#include "program/instructions/lowering.h"
#include "rnn/layer.h"

namespace ort_recurrent::program {
namespace {

using Floats32 = Sequence<float>;
constexpr Input kDataInputs[] = {kX, kH0, kC0};
constexpr Recurring::Member kInputRoles[] = {&Floats32::x, &Floats32::h0, &Floats32::c0};
constexpr Recurring::Member kOutputRoles[] = {&Floats32::y, &Floats32::h, &Floats32::c};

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
    operand.dims.push_back(position < 0 ? 1 : view.dims[size_t(position)]);
    operand.strides.push_back(position < 0 ? 0 : view.strides[size_t(position)]);
  }
  return operand;
}

// Defines a result in this layout, and returns it as an operand of the task.
View DefineOutput(Lowering& l, const Layout& layout, const Sizes& sizes) {
  Sizes by_letter, shape(layout.rank(), 1);
  for (const Axis axis : layout.letters()) {
    Size& merged = shape[layout.PositionOfLetter(by_letter.size())];
    merged = CheckedCount(merged, sizes[axis]);
    by_letter.push_back(sizes[axis]);
  }
  const View out = l.builder.Allocate(by_letter, PlainOrder(by_letter.size()));
  l.Define(View::Dense(out.array, shape, PlainOrder(shape.size())));
  View operand{out.array, 0, {}, {}};
  for (const Axis axis : kTaskAxes) {
    const size_t letter =
        size_t(std::ranges::find(layout.letters(), axis) - layout.letters().begin());
    const bool moves = letter < out.rank() && (axis == kFeatures || sizes[axis] != 1);
    operand.dims.push_back(sizes[axis]);
    operand.strides.push_back(moves ? out.strides[letter] : 0);
  }
  return operand;
}

// The layer checks only the sample's shapes. This narrows the class to those of which it would say
// the same, and returns the steps and the rows.
std::pair<Size, Size> StepsAndRows(Lowering& l, const Spec& spec) {
  Size steps = 1, rows = 1;
  for (const Input input : kDataInputs) {
    if (input != kX && !l.Has(input)) continue;
    const Layout& layout = input == kX ? spec.x_layout : spec.state_layout;
    const Sizes& shape = l.FloatOperand(input).shape;
    for (int axis = 0; axis < int(shape.size()); ++axis) {
      const Size& size = shape[size_t(axis)];
      const bool is_modest = size > 1 && size <= INT32_MAX;
      if (is_modest && input == kX && axis == layout.Position(kSteps)) {
        steps = size;
      } else if (is_modest && axis == layout.Position(kRows) && (rows == 1 || rows == size)) {
        rows = size;
      } else {
        size.Pinned();
      }
    }
  }
  return {steps, rows};
}

void Lower(Lowering& l) {
  const Layer& layer = l.Packed<Layer>();
  const Spec& spec = layer.spec();
  auto [steps, rows] = StepsAndRows(l, spec);
  Inputs inputs;
  Ints shapes[std::size(kDataInputs)];
  for (const Input input : kDataInputs) {
    if (input != kX && !l.Has(input)) continue;
    shapes[input] = RealSizes()(l.Operand(input).shape);
    inputs[input] = {DataType::kFloat32, nullptr, shapes[input]};
  }
  const auto described = std::make_shared<Floats32>(layer.Describe(inputs));
  Recurring recurring{{described}, {}, steps};
  Floats32& sequence = *described;
  if (sequence.steps == 0) recurring.steps = steps = 0;
  if (sequence.rows == 0) rows = 0;

  std::vector<View> operands;
  const auto sizes = layer.OutputSizes(sequence);
  for (size_t i = 0; i < spec.op.output_count(); ++i) {
    const size_t which = i + (spec.op.form == OpForm::kCell);
    const Layout& layout = which == 0 ? spec.y_layout : spec.final_layout;
    Sizes own(sizes[which].begin(), sizes[which].end());
    own[kRows] = rows;
    if (which == 0) own[kSteps] = steps;
    operands.push_back(DefineOutput(l, layout, own));
    recurring.roles.push_back({kOutputRoles[which]});
  }
  for (const Input input : kDataInputs) {
    if (!inputs[input]) continue;
    View operand = InputOperand(l.Whole(input), input == kX ? spec.x_layout : spec.state_layout);
    operand = l.builder.WithContiguous(operand, operand.rank() - 1);
    // With the product of x as a task of its own, the planner may take it out of the cycle.
    const bool projects = input == kX && l.builder.batches_steps && l.builder.has_cycles &&
                          sequence.steps == 1 && spec.directions == 1;
    if (projects) {
      sequence.is_projected = true;
      operand = MultiplyByMatrix(l.builder, operand, sequence.matrices.directions[0].input,
                                 sequence.vectors.directions[0].input_bias);
    }
    Sizes shape = operand.dims;
    shape[0] = rows;
    operands.push_back(operand.Broadcast(shape));
    recurring.roles.push_back({projects ? nullptr : kInputRoles[input]});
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
