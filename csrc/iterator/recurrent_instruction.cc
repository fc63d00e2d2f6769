// A sequence or cell op inside a program. It is planned once, and then calls the driver directly.
#include <algorithm>

#include "iterator/instructions.h"
#include "rnn/driver.h"

namespace ort_recurrent::iterator {
namespace {

constexpr Input kDataInputs[] = {kX, kH0, kC0};

// Leaves the operands X, H0 and C0.
void Load(Instruction& instruction, const Attributes& own, std::span<const Tensor> constants) {
  const Op& op = *FindRecurrentOp(instruction.name);
  auto layer = std::make_unique<Layer>(Spec(op, own));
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
  instruction.layer = std::move(layer);
}

void Lower(Lowering& l) {
  const Layer& layer = *l.instruction.layer;
  const Spec& spec = layer.spec();
  Inputs inputs;
  Ints shapes[3];
  View views[3];
  Stage stage = Stage::kOnce;
  for (const Input input : kDataInputs) {
    if (input != kX && !l.Has(input)) continue;
    views[input] = l.Operand(input);
    shapes[input] = views[input].Shape();
    inputs[input] = {DataType::kFloat32, nullptr, shapes[input]};
    if (views[input].stage != Stage::kOnce) stage = Stage::kStep;
  }
  Sequence<float> planned = layer.Describe(inputs);

  // A cell whose x depends on no state has its input product hoisted.
  std::optional<Address> projected;
  if (spec.op.form == OpForm::kCell && views[kX].stage < stage &&
      spec.x_layout.Position(kFeatures) + 1 == int(spec.x_layout.rank())) {
    const Matrix<float>& w = planned.matrices.directions[0].input;
    const size_t columns = w.strip_count() * w.lanes();
    const std::vector<float>& bias = planned.vectors.directions[0].input_bias;
    projected = l.builder.Linear(views[kX], w, bias, columns).ForStep().address;
    planned.projected_stride = planned.x.strides[kRows] ? columns : 0;
  }

  using Member = Strided Sequence<float>::*;
  std::vector<std::pair<Member, Address>> bound;
  constexpr Member kIn[] = {&Sequence<float>::x, &Sequence<float>::h0, &Sequence<float>::c0};
  for (const Input input : kDataInputs) {
    if (!inputs[input]) continue;
    const View view = views[input].ForStep();
    const Layout& layout = input == kX ? spec.x_layout : spec.state_layout;
    for (const Axis axis : {kSteps, kDirections, kRows, kFeatures}) {
      int64_t& stride = (planned.*kIn[input]).strides[axis];
      if (stride) stride = view.strides[size_t(1 + layout.Position(axis))];
    }
    bound.emplace_back(kIn[input], view.address);
  }
  constexpr Member kOut[] = {&Sequence<float>::y, &Sequence<float>::h, &Sequence<float>::c};
  const auto sizes = layer.OutputSizes(planned);
  for (size_t i = 0; i < spec.op.output_count(); ++i) {
    const size_t which = i + (spec.op.form == OpForm::kCell);
    const Layout& layout = which == 0 ? spec.y_layout : spec.final_layout;
    const Layout::Shape shape = layout.ShapeOf(sizes[which]);
    const View out = l.builder.Allocate(stage, {Dims(shape).begin(), Dims(shape).end()});
    (planned.*kOut[which]).strides = layout.Strides(sizes[which]);
    bound.emplace_back(kOut[which], out.address);
    l.Define(out);
  }
  if (planned.rows == 0) return;

  const Schedule schedule = MakeSchedule(planned, l.builder.threads);
  const Address scratch = l.builder.Reserve(ScratchBytes(planned, schedule));
  l.builder.Emit(stage, [=, pool_size = &l.builder.pool_size](const Frame& frame) {
    Sequence<float> s = planned;
    for (const auto& [member, address] : bound) {
      (s.*member).data = reinterpret_cast<std::byte*>(address.In(frame));
    }
    if (projected) s.projected = projected->In(frame);
    s.start_backwards = frame.backwards;
    RunSequence(s, schedule, reinterpret_cast<std::byte*>(scratch.In(frame)), frame.pool,
                pool_size);
  });
}

}  // namespace

Opcode RecurrentOpcode(const Op& op) { return {op.name, 1, op.inputs.size(), Lower, Load}; }

}  // namespace ort_recurrent::iterator
