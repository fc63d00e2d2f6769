// Branches on the data. A Choose guards only its own two copies. Here each guard spreads back to
// the tasks that nothing else needs, so that the side which is not chosen costs nothing, and cannot
// fail.
#include <algorithm>
#include <map>

#include "program/plan/accesses.h"
#include "program/plan/passes.h"

namespace ort_recurrent::program {
namespace {

// The outermost first.
using Guards = std::vector<Guard>;

constexpr size_t kMaxGuards = 16;

// Leaves what both start with. Empty means that nothing has been seen yet.
void KeepCommon(std::optional<Guards>& common, const Guards& guards) {
  if (!common) common = guards;
  common->erase(std::ranges::mismatch(*common, guards).in1, common->end());
}

bool CanFail(const Task& task) {
  return task.As<Gathering>() || task.As<ScalarWork>() || task.As<Calling>();
}

// A task that can fail must stay under its guards, and so must all that follows from it.
void PinFallibleTasks(Work& work) {
  for (const Task& task : work.tasks) {
    const auto is_by_step = [&](const View& view) {
      return work.ArrayOf(view).changes == Changes::kByStep;
    };
    const bool is_pinned =
        (!task.guards.empty() && CanFail(task)) || std::ranges::any_of(task.read(), is_by_step);
    if (!is_pinned) continue;
    for (const View& view : task.written()) work.arrays[view.array].changes = Changes::kByStep;
  }
}

}  // namespace

bool SpreadGuards(Work& work) {
  if (std::ranges::all_of(work.tasks, &Guards::empty, &Task::guards)) return false;
  std::vector<size_t> written_at(work.arrays.size());
  for (size_t t = 0; t < work.tasks.size(); ++t) written_at[work.tasks[t].operands[0].array] = t;

  std::vector<std::optional<Guards>> read_under(work.arrays.size());
  for (size_t t = work.tasks.size(); t-- > 0;) {
    Task& task = work.tasks[t];
    std::optional<Guards> common;
    for (const View& view : task.written()) {
      if (read_under[view.array]) KeepCommon(common, *read_under[view.array]);
    }
    Guards guards = common.value_or(Guards{});
    const auto is_too_late = [&](const Guard& guard) { return written_at[guard.flag] >= t; };
    guards.erase(std::ranges::find_if(guards, is_too_late), guards.end());
    guards.insert(guards.end(), task.guards.begin(), task.guards.end());
    if (guards.size() > kMaxGuards) Fail("choices may nest ", kMaxGuards, " deep at most");
    for (const View& view : task.read()) {
      if (work.ArrayOf(view).home == Array::kScratch) KeepCommon(read_under[view.array], guards);
    }
    for (auto guard = guards.begin(); guard != guards.end(); ++guard) {
      KeepCommon(read_under[guard->flag], {guards.begin(), guard});
    }
    task.guards = std::move(guards);
  }
  PinFallibleTasks(work);
  return true;
}

void NestGuards(Work& work) {
  std::vector<std::optional<Guards>> used_under(work.arrays.size());
  std::map<std::pair<size_t, bool>, size_t> loops;
  for (Task& task : work.tasks) {
    for (const Guard& guard : task.guards) {
      const auto [loop, is_new] = loops.try_emplace({guard.flag, guard.wanted}, work.loops.size());
      if (is_new) work.loops.push_back({.count = 1, .guard = guard});
      task.within.push_back(loop->second);
      for (View& view : task.operands) view = view.WithAxis(0);
      ++task.loop_axes;
    }
    for (const View& view : task.operands) KeepCommon(used_under[view.array], task.guards);
  }
  for (size_t a = 0; a < work.arrays.size(); ++a) {
    if (used_under[a]) work.arrays[a].depth = used_under[a]->size();
  }
}

}  // namespace ort_recurrent::program
