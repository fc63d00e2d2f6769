// Makes one task of two short passes that follow each other:
//
//   t = PRelu(x, slope); y = Add(r, t)             y = PRelu+Add(x, slope, r)
//   y[0, 2, ...] = a; y[1, 3, ...] = b             y = zip(a, b)
//
// The first keeps its value in a register, and the second writes whole vectors.
#include <algorithm>

#include "program/plan/accesses.h"
#include "program/plan/passes.h"

namespace ort_recurrent::program {
namespace {

// How far a task may move down to join the one that reads it.
constexpr size_t kMostTasksBetween = 8;

bool HaveOneLayout(const View& first, const View& second) {
  if (!std::ranges::equal(first.dims, second.dims, AreKeptEqual)) return false;
  for (size_t axis = 0; axis < first.rank(); ++axis) {
    if (!first.dims[axis].IsAlways(1) && !AreKeptEqual(first.strides[axis], second.strides[axis]))
      return false;
  }
  return true;
}

// Whether `view` has a loop of that stride, along which `other` is contiguous.
bool HasColumnsOf(const View& view, const View& other, int64_t stride, size_t first_axis) {
  for (size_t axis = first_axis; axis < view.rank(); ++axis) {
    if (view.MovesInSample(axis) && view.strides[axis].IsAlways(stride))
      return other.strides[axis].IsAlways(1);
  }
  return false;
}

class NeighbourJoiner {
 public:
  explicit NeighbourJoiner(Work& work)
      : work_(work), accesses_(AccessesOf(work)), is_removed_(work.tasks.size()) {}

  void Run() {
    for (size_t t = 1; t < work_.tasks.size(); ++t) {
      if (work_.tasks[t].As<Copying>()) TryZipping(t);
      const Elementwise* const function = work_.tasks[t].As<Elementwise>();
      if (function && function->kernel->arity == 2 && !TryChaining(t, 2)) TryChaining(t, 1);
    }
    RemoveTasks(work_, is_removed_);
  }

 private:
  // Whether the first task would read the same values in the second's place.
  bool MayMoveDown(size_t from, size_t to) const {
    const Task &moved = work_.tasks[from], &kept = work_.tasks[to];
    if (to - from > kMostTasksBetween + 1 || !RunTogether(moved, kept)) return false;
    for (size_t t = from + 1; t <= to; ++t) {
      if (Reads(moved, work_.tasks[t])) return false;
    }
    return true;
  }

  bool TryChaining(size_t t, size_t operand) {
    Task& second = work_.tasks[t];
    const View& between = second.operands[operand];
    const std::vector<Access>& uses = accesses_[between.array];
    if (work_.ArrayOf(between).home != Array::kScratch || uses.size() != 2) return false;
    const Task& first = work_.tasks[uses[0].task];
    if (!first.As<Elementwise>() || !MayMoveDown(uses[0].task, t)) return false;
    Elementwise chain = *first.As<Elementwise>();
    chain.kernel = FindChain(chain.kernel->name, second.As<Elementwise>()->kernel->name);
    const View& made = first.operands[0];
    if (!chain.kernel || !HaveOneLayout(made, between) ||
        !AreKeptEqual(made.offset, between.offset) ||
        !HasColumnsOf(second.operands[0], made, 1, second.within.size()))
      return false;
    std::vector<View> operands = first.operands;
    operands[0] = second.operands[0];
    operands.push_back(second.operands[3 - operand]);
    second.operands = std::move(operands);
    second.operation = chain;
    return is_removed_[uses[0].task] = true;
  }

  void TryZipping(size_t t) {
    Task &first = work_.tasks[t - 1], &second = work_.tasks[t];
    if (!first.As<Copying>() || !MayMoveDown(t - 1, t) || Reads(second, first)) return;
    const View &even = first.operands[0], &odd = second.operands[0];
    if (even.array != odd.array || !AreKeptEqual(even.offset + 1, odd.offset) ||
        !HaveOneLayout(even, odd))
      return;
    for (const Task* const copy : {&first, &second}) {
      const auto is_float = [&](const View& view) {
        return work_.ArrayOf(view).type == DataType::kFloat32;
      };
      if (!std::ranges::all_of(copy->operands, is_float) ||
          !HasColumnsOf(even, copy->operands[1], 2, first.within.size()))
        return;
    }
    second.operands = {even.WithAxis(even.rank(), 2, 1), first.operands[1], second.operands[1]};
    second.operation = Zipping{};
    is_removed_[t - 1] = true;
  }

  Work& work_;
  const std::vector<std::vector<Access>> accesses_;
  std::vector<bool> is_removed_;
};

}  // namespace

void JoinNeighbours(Work& work) { NeighbourJoiner(work).Run(); }

}  // namespace ort_recurrent::program
