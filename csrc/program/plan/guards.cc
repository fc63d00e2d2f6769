// Branches on the data. A Choose guards only its own two copies. Here each guard spreads back to
// the tasks that nothing else needs, so that the side which is not chosen costs nothing, and cannot
// fail.
//
// A task gets the guards that all of its readers have. If one reader runs under {a} and another
// under {b, a}, it runs under {a}.
#include <algorithm>
#include <map>

#include "program/plan/accesses.h"
#include "program/plan/passes.h"

namespace ort_recurrent::program {
namespace {

// In the order in which their flags are computed, so a flag is read only if it has been written.
using Guards = std::vector<Guard>;

// Leaves the guards that both have. Empty means that nothing has been seen yet.
void KeepShared(std::optional<Guards>& shared, std::span<const Guard> guards) {
  if (!shared) shared.emplace(guards.begin(), guards.end());
  if (std::ranges::equal(*shared, guards)) return;
  std::erase_if(*shared, [&](const Guard& guard) { return !std::ranges::count(guards, guard); });
}

// Likewise, but only those that both start with.
void KeepCommonStart(std::optional<Guards>& common, const Guards& guards) {
  if (!common) common = guards;
  common->erase(std::ranges::mismatch(*common, guards).in1, common->end());
}

// A task that can fail must stay under its guards, and so must all that follows from it.
void PinFallibleTasks(Work& work) {
  for (const Task& task : work.tasks) {
    const auto is_by_step = [&](const View& view) {
      return work.ArrayOf(view).changes == Changes::kByStep;
    };
    const bool is_pinned = (!task.guards.empty() && TraitsOf(task).can_fail) ||
                           std::ranges::any_of(task.read(), is_by_step);
    if (!is_pinned) continue;
    for (const View& view : task.written()) work.arrays[view.array].changes = Changes::kByStep;
  }
}

}  // namespace

bool SpreadGuards(Work& work) {
  if (std::ranges::all_of(work.tasks, &Guards::empty, &Task::guards)) return false;
  std::vector<size_t> written_at(work.arrays.size());
  for (size_t t = 0; t < work.tasks.size(); ++t) written_at[work.tasks[t].operands[0].array] = t;
  const auto time_of = [&](const Guard& guard) { return written_at[guard.flag]; };

  std::vector<std::optional<Guards>> read_under(work.arrays.size());
  for (size_t t = work.tasks.size(); t-- > 0;) {
    Task& task = work.tasks[t];
    std::optional<Guards> shared;
    for (const View& view : task.written()) {
      if (read_under[view.array]) KeepShared(shared, *read_under[view.array]);
    }
    Guards guards = shared.value_or(Guards{});
    std::erase_if(guards, [&](const Guard& guard) { return time_of(guard) >= t; });
    for (const Guard& own : task.guards) {
      if (!std::ranges::count(guards, own)) guards.push_back(own);
    }
    std::ranges::stable_sort(guards, {}, time_of);
    if (guards.size() > kMaxGuards) Fail("choices may nest ", kMaxGuards, " deep at most");
    for (const View& view : task.read()) {
      if (work.ArrayOf(view).home == Array::kScratch) KeepShared(read_under[view.array], guards);
    }
    for (auto guard = guards.begin(); guard != guards.end(); ++guard) {
      KeepShared(read_under[guard->flag], {guards.begin(), guard});
    }
    task.guards = std::move(guards);
  }
  PinFallibleTasks(work);
  return true;
}

void NestGuards(Work& work) {
  std::vector<std::optional<Guards>> used_under(work.arrays.size());
  // By the loop around it, and its guard.
  std::map<std::tuple<size_t, size_t, bool>, size_t> loops;
  for (Task& task : work.tasks) {
    for (const Guard& guard : task.guards) {
      const size_t outer = task.within.empty() ? SIZE_MAX : task.within.back();
      const auto [loop, is_new] =
          loops.try_emplace({outer, guard.flag, guard.wanted}, work.loops.size());
      if (is_new) work.loops.push_back({.count = 1, .guard = guard});
      task.within.push_back(loop->second);
      for (View& view : task.operands) view = view.WithAxis(0);
      ++task.loop_axes;
    }
    for (const View& view : task.operands) KeepCommonStart(used_under[view.array], task.guards);
  }
  for (size_t a = 0; a < work.arrays.size(); ++a) {
    if (used_under[a]) work.arrays[a].depth = used_under[a]->size();
  }
}

}  // namespace ort_recurrent::program
