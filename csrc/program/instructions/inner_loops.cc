// A loop inside the body. One step is lowered in its place, and more are a call of its own program.
#include <map>

#include "program/evaluation.h"
#include "program/slices.h"
#include "program/tensor_iterator.h"

namespace ort_recurrent::program {
namespace {

// Leaves the operands that the inner program needs in each call.
void LoadLoop(Instruction& instruction, const Attributes& own, std::span<const Tensor> constants) {
  if (own.depth() > kMaxNesting) Fail("loops may nest ", kMaxNesting, " deep at most");
  const Ints& integers = instruction.integers;
  if (integers.empty() || integers[0] < 1 || integers[0] > int64_t(kMaxInstructions)) {
    Fail("its integer must be the number of its results");
  }
  std::vector<Tensor> given;
  for (const int64_t operand : instruction.operands) {
    given.push_back(size_t(operand) < constants.size() ? constants[size_t(operand)] : Tensor{});
  }
  const auto callee = std::make_shared<const TensorIterator>(own, given, size_t(integers[0]));
  callee->CheckNestable();
  Ints needed;
  for (const size_t input : callee->run_time_inputs())
    needed.push_back(instruction.operands[input]);
  instruction.operands = needed;
  instruction.results = size_t(integers[0]);
  instruction.packed = callee;
}

// Returns the number of steps, if the sliced inputs alone decide it and all steps are alike.
std::optional<Size> CountAlikeSteps(Lowering& l, const Program& body) {
  if (body.step_count || body.continue_while || body.tests_first_step) return std::nullopt;
  std::optional<Size> steps;
  for (const SlicedInput& port : body.sliced) {
    const Size own = SlicesOf(port, SizeSpan(l.Operand(body.inputs[port.input].place).shape)).steps;
    if (own < 1 || own > body.max_steps || own != steps.value_or(own)) return std::nullopt;
    steps = own;
  }
  return steps;
}

// Returns what each output is after the first step. If more steps follow, it returns nothing unless
// the states keep their shapes.
std::optional<std::vector<Value>> LowerFirstStep(Lowering& l, const Program& body, bool is_last) {
  Evaluation step(body, l.builder, [&](size_t index) {
    const InputPort& input = body.inputs[index];
    View view = input.kept ? l.builder.Constant(input.kept) : l.Whole(input.place);
    const auto port = std::ranges::find(body.sliced, index, &SlicedInput::input);
    if (port != body.sliced.end()) {
      const Slices<Size> slices = SlicesOf(*port, SizeSpan(view.dims));
      view = view.Narrowed(slices.axis, slices.first_entry, port->part_size);
      if (!port->keeps_axis) view = view.WithoutAxis(slices.axis);
    }
    return CastTo(l.builder, view, input.type);
  });
  for (const BackEdge& edge : body.back_edges) {
    const Value &old = step.Require(edge.input), &next = step.Require(edge.source);
    if (l.builder.TypeOf(old) != l.builder.TypeOf(next) || (!is_last && old.shape != next.shape))
      return std::nullopt;
  }
  std::vector<Value> outputs;
  for (const OutputPort& port : body.outputs) {
    const bool is_state = port.kind == OutputPort::kState;
    Value value = step.Require(is_state ? body.back_edges[port.source].source : port.source);
    if (l.builder.TypeOf(value) != port.type)
      value = l.builder.Converted(l.builder.Whole(value), port.type);
    if (port.kind == OutputPort::kConcatenated) {
      if (port.adds_axis) value = value.WithAxis(AxisOf(value.WithAxis(0).shape, port.axis));
      AxisOf(value.shape, port.axis);
    }
    outputs.push_back(std::move(value));
  }
  return outputs;
}

// Lays tensors end to end, in one array for each type and each rate of change. So those that are
// the same in every step are packed once.
class Packs {
 public:
  explicit Packs(size_t first_operand) : first_operand_(first_operand) {}

  Calling::Part Add(DataType type, const Sizes& shape, bool by_step) {
    const auto [found, is_new] = places_.try_emplace({type, by_step}, counts_.size());
    if (is_new) counts_.emplace_back(type, 0);
    Size& count = counts_[found->second].second;
    const Calling::Part part{first_operand_ + found->second, count, type, shape};
    count = CheckedCount(count + CountOf(shape), 1);
    return part;
  }

  void Allocate(Builder& builder, std::vector<View>& operands) const {
    for (const auto& [type, count] : counts_)
      operands.push_back(builder.Allocate({count}, {0}, type));
  }

 private:
  size_t first_operand_;
  std::map<std::pair<DataType, bool>, size_t> places_;
  std::vector<std::pair<DataType, Size>> counts_;
};

View ViewOf(const Calling::Part& part, const std::vector<View>& operands) {
  View view = View::Dense(operands[part.operand].array, part.shape, PlainOrder(part.shape.size()));
  view.offset = part.offset;
  return view;
}

// The callee's own planner finds these, for one set of sizes.
std::vector<Sizes> PinnedOutputShapes(Lowering& l, const TensorIterator& callee) {
  std::vector<Ints> shapes(l.operand_count());
  std::vector<Tensor> inputs;
  for (size_t i = 0; i < l.operand_count(); ++i) {
    shapes[i] = Pinned(l.Operand(i).shape);
    inputs.push_back({l.builder.TypeOf(l.Operand(i)), nullptr, shapes[i]});
  }
  std::vector<Sizes> outputs;
  for (const Ints& shape : callee.FixedOutputShapes(inputs))
    outputs.emplace_back(shape.begin(), shape.end());
  return outputs;
}

void EmitCall(Lowering& l, const TensorIterator& callee, const std::vector<Sizes>& output_shapes) {
  Calling call{&callee, {}, {}};
  std::vector<View> operands;
  Packs results(0);
  for (size_t i = 0; i < output_shapes.size(); ++i)
    call.outputs.push_back(results.Add(callee.program().outputs[i].type, output_shapes[i], true));
  results.Allocate(l.builder, operands);
  const size_t result_count = operands.size();
  // A long loop is not for the planner to run, unless it must know a result.
  for (const View& result : operands) {
    l.builder.work.arrays[result.array].changes = Changes::kByCall;
    l.builder.work.arrays[result.array].is_deferred = true;
  }

  Packs arguments(result_count);
  for (size_t i = 0; i < l.operand_count(); ++i) {
    const View given = l.Whole(i);
    call.inputs.push_back(arguments.Add(l.builder.TypeOf(given), given.dims,
                                        l.builder.ChangesOf(given) == Changes::kByStep));
  }
  arguments.Allocate(l.builder, operands);
  for (size_t i = 0; i < l.operand_count(); ++i)
    l.builder.Copy(l.Operand(i), ViewOf(call.inputs[i], operands));
  for (const Calling::Part& part : call.outputs) l.Define(ViewOf(part, operands));
  l.builder.Emit({std::move(call), std::move(operands), 0, result_count});
}

void LowerLoop(Lowering& l) {
  const TensorIterator& callee = l.Packed<TensorIterator>();
  const Program& body = callee.program();
  const std::optional<Size> steps = CountAlikeSteps(l, body);
  const bool has_one_step = steps && *steps == 1;
  const std::optional<std::vector<Value>> first =
      steps ? LowerFirstStep(l, body, has_one_step) : std::nullopt;
  if (!first) return EmitCall(l, callee, PinnedOutputShapes(l, callee));
  if (has_one_step) {
    for (const Value& output : *first) l.Define(output);
    return;
  }
  // That step was wanted only for its shapes, so its tasks are dead.
  std::vector<Sizes> shapes;
  for (size_t i = 0; i < first->size(); ++i) {
    const OutputPort& port = body.outputs[i];
    const Sizes& shape = (*first)[i].shape;
    shapes.push_back(port.kind == OutputPort::kConcatenated ? ConcatenatedShape(port, shape, *steps)
                                                            : shape);
  }
  EmitCall(l, callee, shapes);
}

constexpr Opcode kLoop = {"Loop", 1, kManyOperands, LowerLoop, false, LoadLoop};

}  // namespace

std::optional<Opcode> InnerLoopOpcode(const std::string& name) { return FindIn({&kLoop, 1}, name); }

}  // namespace ort_recurrent::program
