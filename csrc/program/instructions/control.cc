// Instructions that decide what runs: choices, and a loop inside the body.
#include <map>

#include "program/instructions/lowering.h"
#include "program/tensor_iterator.h"

namespace ort_recurrent::program {
namespace {

// Empty if it is known only when the program runs.
std::optional<size_t> ChosenOperand(Lowering& l) {
  const View condition = l.WholeFloats(0);
  if (condition.count() != 1) Fail("its condition must be one value, but has ", condition.count());
  if (!l.builder.TryToKnow(condition)) {
    l.builder.FlagOf(condition);  // before the tasks that it will guard
    return std::nullopt;
  }
  return l.builder.KnownFloats(l.Operand(0))[0] != 0 ? 1 : 2;
}

bool IsNeeded(Lowering& l, size_t operand) { return ChosenOperand(l).value_or(operand) == operand; }

void FailInBranch(kernels::Operands, ScalarWork::Line) {
  Fail("the shapes do not fit in the branch that the data chose");
}

// Only the copies are guarded here. plan/guards.cc adds the tasks that they alone need.
void LowerChoose(Lowering& l) {
  if (const std::optional<size_t> chosen = ChosenOperand(l)) return l.Define(l.Operand(*chosen));
  if (!l.IsLowered(1) && !l.IsLowered(2)) Fail("the shapes fit in neither of its branches");
  const Value &a = l.Operand(l.IsLowered(1) ? 1 : 2), &b = l.Operand(l.IsLowered(2) ? 2 : 1);
  if (a.shape != b.shape || l.builder.TypeOf(a) != l.builder.TypeOf(b)) {
    Fail("its condition is not known, so its values must agree in type and shape, but have shapes ",
         ToString(a.shape), " and ", ToString(b.shape));
  }
  const size_t flag = l.builder.FlagOf(l.Whole(0));
  const View out = l.builder.Allocate(a.shape, MemoryOrder({&a.Largest(), 1}), l.builder.TypeOf(a));
  l.builder.work.arrays[out.array].changes = Changes::kByStep;
  for (const bool wanted : {true, false}) {
    std::vector<Task>& tasks = l.builder.work.tasks;
    const size_t first = tasks.size();
    if (l.IsLowered(wanted ? 1 : 2)) {
      l.builder.Copy(wanted ? a : b, out);
    } else {
      const View condition{l.Whole(0).array, l.Whole(0).offset, {}, {}};
      l.builder.Emit({ScalarWork{FailInBranch}, {out, condition.Broadcast(out.dims)}, out.rank()});
    }
    for (size_t t = first; t < tasks.size(); ++t) tasks[t].guards = {{flag, wanted}};
  }
  l.Define(out);
}

// The planner knows the answer, so the first step and the later ones each have only their branch.
void LowerFirstStep(Lowering& l) {
  const std::vector<float> starts_loop = l.builder.KnownFloats(l.Operand(0));
  if (starts_loop.size() != 1) Fail("its operand must be one value, but has ", starts_loop.size());
  const bool is_first = starts_loop[0] != 0 && l.builder.is_first_step;
  l.builder.holds_for_one_step |= is_first;
  l.Define(l.builder.Scalar(is_first));
}

void LowerFail(Lowering&) { Fail("the model cannot run on the branch that its inputs chose"); }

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

// Lays tensors end to end, in one array for each type and each rate of change. So those that are
// the same in every step are packed once.
class Packs {
 public:
  explicit Packs(size_t first_operand) : first_operand_(first_operand) {}

  Calling::Part Add(DataType type, const Ints& shape, bool by_step) {
    const auto [found, is_new] = places_.try_emplace({type, by_step}, counts_.size());
    if (is_new) counts_.emplace_back(type, 0);
    int64_t& count = counts_[found->second].second;
    const Calling::Part part{first_operand_ + found->second, count, type, shape};
    count = int64_t(CheckedProduct(size_t(count + CountOf(shape)), 1));
    return part;
  }

  void Allocate(Builder& builder, std::vector<View>& operands) const {
    for (const auto& [type, count] : counts_)
      operands.push_back(builder.Allocate({count}, {0}, type));
  }

 private:
  size_t first_operand_;
  std::map<std::pair<DataType, bool>, size_t> places_;
  std::vector<std::pair<DataType, int64_t>> counts_;
};

View ViewOf(const Calling::Part& part, const std::vector<View>& operands) {
  View view = View::Dense(operands[part.operand].array, {part.shape.begin(), part.shape.end()},
                          PlainOrder(part.shape.size()));
  view.offset = part.offset;
  return view;
}

void LowerLoop(Lowering& l) {
  Calling call{&l.Packed<TensorIterator>(), {}, {}};
  std::vector<Ints> shapes(l.operand_count());
  std::vector<Tensor> inputs;
  for (size_t i = 0; i < l.operand_count(); ++i) {
    shapes[i] = Pinned(l.Whole(i).dims);
    inputs.push_back({l.builder.TypeOf(l.Operand(i)), nullptr, shapes[i]});
  }
  std::vector<View> operands;
  Packs results(0);
  for (const auto& [type, shape] : call.callee->FixedOutputs(inputs))
    call.outputs.push_back(results.Add(type, shape, true));
  results.Allocate(l.builder, operands);
  const size_t result_count = operands.size();
  // A long loop is not for the planner to run, unless it must know a result.
  for (const View& result : operands) {
    l.builder.work.arrays[result.array].changes = Changes::kByCall;
    l.builder.work.arrays[result.array].is_deferred = true;
  }

  Packs arguments(result_count);
  for (size_t i = 0; i < inputs.size(); ++i) {
    call.inputs.push_back(arguments.Add(inputs[i].type, shapes[i],
                                        l.builder.ChangesOf(l.Whole(i)) == Changes::kByStep));
  }
  arguments.Allocate(l.builder, operands);
  for (size_t i = 0; i < inputs.size(); ++i)
    l.builder.Copy(l.Operand(i), ViewOf(call.inputs[i], operands));
  for (const Calling::Part& part : call.outputs) l.Define(ViewOf(part, operands));
  l.builder.Emit({std::move(call), std::move(operands), 0, result_count});
}

constexpr Opcode kOpcodes[] = {
    {.name = "Choose",
     .least_operands = 3,
     .most_operands = 3,
     .lower = LowerChoose,
     .needs = IsNeeded},
    {"FirstStep", 1, 1, LowerFirstStep},
    {"Fail", 1, 1, LowerFail},
    {.name = "Loop",
     .least_operands = 1,
     .most_operands = kManyOperands,
     .lower = LowerLoop,
     .load = LoadLoop},
};

}  // namespace

std::optional<Opcode> ControlOpcode(const std::string& name) { return FindIn(kOpcodes, name); }

}  // namespace ort_recurrent::program
