// A cache that slides along an inner axis is copied from an input to an output in many short runs,
// which all move by the same distance. One long copy is several times as fast. It also takes what
// lies between the runs, where the new entries go, and so it comes before all other tasks.
#include <algorithm>
#include <map>

#include "base/cost.h"
#include "program/plan/accesses.h"
#include "program/plan/passes.h"

namespace ort_recurrent::program {
namespace {

// The copies between two ports that move by one distance.
struct Shift {
  std::vector<size_t> tasks;
  int64_t low = INT64_MAX, end = 0;  // in the output
  int64_t elements = 0;
};

class GapCopier {
 public:
  GapCopier(Work& work, size_t step_axes)
      : work_(work), step_axes_(step_axes), accesses_(AccessesOf(work)) {}

  void Run() {
    std::vector<Task> added;
    std::vector<bool> is_removed(work_.tasks.size());
    for (size_t a = 0; a < work_.arrays.size(); ++a) {
      if (work_.arrays[a].home != Array::kPort) continue;
      const Shift shift = LargestShiftInto(a);
      if (!Pays(shift, work_.arrays[a])) continue;
      added.push_back(InOnePiece(shift));
      for (const size_t t : shift.tasks) is_removed[t] = true;
    }
    if (added.empty()) return;
    RemoveTasks(work_, is_removed);
    const auto start = std::ranges::lower_bound(work_.tasks, Stage::kChunk, {}, &Task::stage);
    work_.tasks.insert(start, added.begin(), added.end());
  }

 private:
  bool IsShift(const Task& task) const {
    if (!task.As<Copying>() || !task.within.empty() || !task.guards.empty()) return false;
    const auto is_plain_port = [&](const View& view) {
      const Array& array = work_.ArrayOf(view);
      return array.home == Array::kPort && array.type == DataType::kFloat32 && !array.is_lent &&
             (step_axes_ ? view.WithoutAxis(0) : view).is_fixed();
    };
    if (!std::ranges::all_of(task.operands, is_plain_port)) return false;
    const View &to = task.operands[0], &from = task.operands[1];
    for (size_t axis = step_axes_; axis < to.rank(); ++axis) {
      if (to.dims[axis] > 1 && to.strides[axis] != from.strides[axis]) return false;
    }
    return !accesses_[from.array].front().writes;  // it is an input
  }

  Shift LargestShiftInto(size_t port) const {
    std::map<std::pair<size_t, int64_t>, Shift> shifts;  // by source and distance
    for (const Access& use : accesses_[port]) {
      const Task& task = work_.tasks[use.task];
      if (use.writes && task.stage != Stage::kChunk) return {};
      if (!use.writes || !IsShift(task)) continue;
      const View &to = task.operands[0], &from = task.operands[1], hull = to.Hull(step_axes_);
      Shift& shift = shifts[{from.array, (from.offset - to.offset).sample()}];
      shift.tasks.push_back(use.task);
      shift.low = std::min(shift.low, hull.offset.sample());
      shift.end = std::max(shift.end, (hull.offset + hull.dims.back()).sample());
      shift.elements += to.SampleReach(step_axes_);
    }
    Shift largest;
    for (const auto& [key, shift] : shifts) {
      if (shift.elements > largest.elements) largest = shift;
    }
    return largest;
  }

  static bool Pays(const Shift& shift, const Array& port) {
    if (shift.tasks.empty()) return false;
    const int64_t span = shift.end - shift.low;
    const bool is_worth_it = span > shift.elements && span >= cost::kFloatsForMemcpy &&
                             double(shift.elements) >= cost::kShareWithoutGaps * double(span) &&
                             size_t(span) * sizeof(float) <= cost::MostBytesWithGaps();
    // If the parts of a port lie among each other, a gap may be another step's.
    return is_worth_it && (port.changes != Changes::kByStep || span <= Abs(port.step_stride));
  }

  Task InOnePiece(const Shift& shift) const {
    Task task = work_.tasks[shift.tasks[0]];
    const Size start = shift.low - task.operands[0].offset;
    for (View& view : task.operands) {
      const Size offset = view.offset + start;
      view = view.Hull(step_axes_);
      view.offset = offset;
      view.dims.back() = shift.end - shift.low;
    }
    task.operation = CopyingWithGaps{};
    task.loop_axes = step_axes_ + 1;
    return task;
  }

  Work& work_;
  const size_t step_axes_;
  const std::vector<std::vector<Access>> accesses_;
};

}  // namespace

void CopyWithGaps(Work& work, size_t step_axes) { GapCopier(work, step_axes).Run(); }

}  // namespace ort_recurrent::program
