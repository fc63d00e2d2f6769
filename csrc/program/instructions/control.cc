// Instructions that decide what runs.
#include "program/instructions/lowering.h"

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

constexpr Opcode kOpcodes[] = {
    {.name = "Choose",
     .least_operands = 3,
     .most_operands = 3,
     .lower = LowerChoose,
     .needs = IsNeeded},
    {"FirstStep", 1, 1, LowerFirstStep},
    {"Fail", 1, 1, LowerFail},
};

}  // namespace

std::optional<Opcode> ControlOpcode(const std::string& name) { return FindIn(kOpcodes, name); }

}  // namespace ort_recurrent::program
