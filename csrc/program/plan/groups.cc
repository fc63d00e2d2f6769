#include "program/plan/groups.h"

#include <algorithm>
#include <utility>

namespace ort_recurrent::program {

Group::Group(std::span<const Task> tasks, Member last) : tasks_(tasks), units_(CountOf(last)) {
  Add(last);
}

void Group::Add(Member member) {
  members_.push_back(member);
  const Task& task = tasks_[member.task];
  for (size_t i = 0; i < task.operands.size(); ++i)
    uses_[task.operands[i].array].push_back({member, i});
}

std::optional<Group::Footprint> Group::FootprintIn(size_t array) const {
  const size_t shared_axes = tasks_[0].within.size();
  const View* first = nullptr;
  Size low, high, stride;
  for (const Use& use : uses_.at(array)) {
    const View& view = tasks_[use.member.task].operands[use.operand];
    const Size share = ShareOf(use.member), own_stride = view.strides[use.member.axis] * share;
    if (!first) first = &view, stride = own_stride, low = high = view.offset;
    if (!AreKeptEqual(own_stride, stride) ||
        !std::ranges::equal(SizeSpan(view.strides).first(shared_axes),
                            SizeSpan(first->strides).first(shared_axes), AreKeptEqual)) {
      return std::nullopt;
    }
    Size least = view.offset, most = view.offset;
    for (size_t axis = shared_axes; axis < view.rank(); ++axis) {
      const Size count = axis == use.member.axis ? share : view.dims[axis];
      if (!count.IsAlways(1))
        (view.strides[axis] < 0 ? least : most) += (count - 1) * view.strides[axis];
    }
    low = Lesser(low, least);
    high = Greater(high, most);
  }
  // The sample comes first, so that a refusal does not narrow the class.
  const Size span = high - low;
  if (span.sample() >= std::abs(stride.sample()) || span >= Abs(stride)) return std::nullopt;
  return Footprint{low, stride};
}

bool Group::IsSafe(size_t array) const {
  const std::vector<Use>& uses = uses_.at(array);
  const auto writes = [&](const Use& use) { return use.operand < tasks_[use.member.task].results; };
  // Writers never overlap.
  return std::ranges::all_of(uses, writes) || std::ranges::none_of(uses, writes) ||
         FootprintIn(array);
}

bool Group::TryAdding(Member member, int64_t least_units) {
  // What is safe in small units is safe in any multiple of them, so only this task's arrays matter.
  const Size units = CommonFactor(units_, CountOf(member));
  if (units.sample() < std::min(units_.sample(), least_units)) return false;
  const std::vector<View>& operands = tasks_[member.task].operands;
  std::vector<size_t> shared;
  for (const View& view : operands) {
    if (AccessCount(view.array)) shared.push_back(view.array);
  }
  if (shared.empty()) return false;

  const Size old_units = std::exchange(units_, units);
  Add(member);
  const auto is_safe = [&](size_t array) { return IsSafe(array); };
  const auto lines_up = [&](size_t array) { return FootprintIn(array).has_value(); };
  if (std::ranges::all_of(shared, is_safe) && std::ranges::any_of(shared, lines_up)) return true;
  for (const View& view : operands) uses_[view.array].pop_back();
  members_.pop_back();
  units_ = old_units;
  return false;
}

}  // namespace ort_recurrent::program
