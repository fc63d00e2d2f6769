// Removes a copy by giving both of its sides one place. So a producer writes straight into a
// Concat, a padded input, an output or a state, and the body reads a state where it lies.
#include <algorithm>

#include "program/plan/accesses.h"
#include "program/plan/passes.h"
#include "program/plan/relocation.h"

namespace ort_recurrent::program {
namespace {

class CopyRemover {
 public:
  explicit CopyRemover(Work& work)
      : work_(work), accesses_(AccessesOf(work)), is_removed_(work.tasks.size()) {}

  void Run() {
    for (size_t t = 0; t < work_.tasks.size(); ++t) {
      if (IsCopy(t, Array::kState) && IsReadBeforeReplaced(t)) Merge(t, 0);
    }
    for (size_t t = 0; t < work_.tasks.size(); ++t) {
      if (IsCopy(t, Array::kScratch) && MayWriteEarly(t)) Merge(t, 1);
    }
    RemoveTasks(work_, is_removed_);
  }

 private:
  const View& ViewOf(const Access& access) const {
    return work_.tasks[access.task].operands[access.operand];
  }

  bool IsCopy(size_t t, Array::Home source) const {
    const Task& task = work_.tasks[t];
    if (!task.As<Copying>() || is_removed_[t]) return false;
    const Array &to = work_.ArrayOf(task.operands[0]), &from = work_.ArrayOf(task.operands[1]);
    return from.home == source && from.type == to.type && &from != &to;
  }

  // Whether the copy is a snapshot whose readers are all done before the state changes.
  bool IsReadBeforeReplaced(size_t copy) const {
    const Task& task = work_.tasks[copy];
    if (work_.ArrayOf(task.operands[0]).home != Array::kScratch || !task.guards.empty())
      return false;
    const std::vector<Access>& uses = accesses_[task.operands[0].array];
    const auto is_other_write = [&](const Access& use) { return use.writes && use.task != copy; };
    const auto comes_between = [&](const Access& use) {
      return use.writes && use.task > copy && use.task <= uses.back().task;
    };
    return std::ranges::none_of(uses, is_other_write) &&
           std::ranges::none_of(accesses_[task.operands[1].array], comes_between);
  }

  std::optional<Relocation> RelocationOf(const Task& copy, size_t side) const {
    const View& own = copy.operands[side];
    return Relocation::Between(own, work_.ArrayOf(own).count, copy.operands[1 - side]);
  }

  // Whether the source's writers may write the target instead.
  bool MayWriteEarly(size_t copy) const {
    const Task& task = work_.tasks[copy];
    std::vector<Access> writes = accesses_[task.operands[1].array];
    std::erase_if(writes, [](const Access& use) { return !use.writes; });
    const auto runs_at_other_times = [&](const Access& use) {
      const Task& writer = work_.tasks[use.task];
      return writer.stage != task.stage || writer.guards != task.guards;
    };
    if (writes.empty() || std::ranges::any_of(writes, runs_at_other_times)) return false;
    const Array::Home home = work_.ArrayOf(task.operands[0]).home;
    // The start of a delay line is overwritten between chunks.
    if (home == Array::kDelayLine) return task.stage == Stage::kChunk;
    if (home != Array::kState) return true;

    const std::optional<Relocation> relocation = RelocationOf(task, 1);
    if (!relocation || task.stage != Stage::kChunk) return false;
    const Access& first = writes.front();
    const std::optional<View> written = relocation->Apply(ViewOf(first));
    return written &&
           std::ranges::all_of(accesses_[task.operands[0].array], [&](const Access& use) {
             if (use.writes || use.task < first.task || use.task > copy) return true;
             return use.task == first.task && TraitsOf(work_.tasks[use.task]).works_in_place &&
                    IsSamePlace(ViewOf(use), *written);
           });
  }

  // Moves the scratch array on one side of the copy to the other side's place, if it can.
  void Merge(size_t copy, size_t side) {
    const Task& task = work_.tasks[copy];
    const std::optional<Relocation> relocation = RelocationOf(task, side);
    if (!relocation) return;
    const size_t own = task.operands[side].array, other = task.operands[1 - side].array;
    std::vector<View> moved;
    for (const Access& use : accesses_[own]) {
      const std::optional<View> view = relocation->Apply(ViewOf(use));
      const bool lacks_padding =
          work_.arrays[other].lacks_padding() && ReadsPastEnd(work_.tasks[use.task], use.operand);
      if (!view || lacks_padding) return;
      moved.push_back(*view);
    }
    std::vector<Access>& merged = accesses_[other];
    const ptrdiff_t old_size = ptrdiff_t(merged.size());
    for (size_t i = 0; i < moved.size(); ++i) {
      const Access& use = merged.emplace_back(accesses_[own][i]);
      work_.tasks[use.task].operands[use.operand] = std::move(moved[i]);
    }
    std::ranges::inplace_merge(merged, merged.begin() + old_size, {}, &Access::task);
    std::erase_if(merged, [&](const Access& use) { return use.task == copy; });
    accesses_[own].clear();
    is_removed_[copy] = true;
  }

  Work& work_;
  std::vector<std::vector<Access>> accesses_;
  std::vector<bool> is_removed_;
};

}  // namespace

void RemoveCopies(Work& work) { CopyRemover(work).Run(); }

}  // namespace ort_recurrent::program
