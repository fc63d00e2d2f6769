// Moves the chosen arrays into the lanes, and gives the chosen tasks copies of the others.
#include "program/plan/lanes.h"

#include <algorithm>
#include <map>

#include "base/cost.h"

namespace ort_recurrent::program {
namespace {

// Restates a view of an array whose steps have moved into the lanes.
View InLanes(View view) {
  view.offset *= Lanes();
  for (Size& stride : view.strides) stride *= Lanes();
  view.strides[0] = 1;
  return view;
}

Task CopyFor(const Task& task, const View& to, const View& from) {
  return {.operation = Copying{},
          .operands = {to, from},
          .loop_axes = to.rank(),
          .instruction = task.instruction};
}

// Whether an operand that is the same in every step had better fill the lanes too. If it has a
// value for each channel, then the channels and the lanes make one long row.
bool IsWorthSpreading(const Task& task, size_t operand) {
  if (task.As<TapReducing>()) return true;
  if (task.As<WindowReducing>()) return operand + 1 < task.operands.size();
  const View& view = task.operands[operand];
  const int64_t values = view.SampleReach(1);
  return task.As<Elementwise>() && values > 1 &&
         view.count().sample() >= cost::kLongLoop * values * Lanes();
}

class LaneMover {
 public:
  LaneMover(Work& work, const LaneChoice& choice) : work_(work), choice_(choice) {}

  void Run() {
    for (size_t t = 0; t < work_.tasks.size(); ++t) {
      Task& task = work_.tasks[t];
      choice_.tasks[t] ? Move(std::move(task)) : tasks_.push_back(std::move(task));
    }
    work_.tasks = std::move(tasks_);
  }

 private:
  void Move(Task task) {
    std::vector<Task> afterwards;
    for (size_t i = 0; i < task.operands.size(); ++i) {
      View& view = task.operands[i];
      if (choice_.arrays[view.array]) {
        view = InLanes(view);
      } else if (ChangesByStep(work_, view) && !task.As<Copying>()) {  // a copy itself transposes
        const View plain = view;
        view = i < task.results ? RoomFor(plain) : Fetched(task, plain);
        if (i < task.results) afterwards.push_back(CopyFor(task, plain, view));
      } else if (IsWorthSpreading(task, i)) {
        View each = view.WithoutRepeats();
        each.dims[0] = Lanes();
        view = CopyOf(task, each).Broadcast(view.dims);
      }
    }
    AddLaneForm(work_, std::move(task), tasks_);
    std::ranges::move(afterwards, std::back_inserter(tasks_));
  }

  // Returns a new array in the lanes, with the view's shape and its order in memory.
  View RoomFor(const View& view) {
    const View room = View::Dense(work_.arrays.size(), view.dims, OrderEndingIn(view, 0));
    work_.arrays.push_back({.count = room.count(), .changes = Changes::kByStep});
    return room;
  }

  // Returns a copy of the view in the lanes. Windows that overlap still do so there.
  View Fetched(const Task& reader, const View& view) {
    const View distinct = view.WithoutRepeats(), hull = view.Hull(1);
    if (hull.count() > distinct.count()) return CopyOf(reader, distinct).Broadcast(view.dims);
    View fetched = view;
    fetched.array = CopyOf(reader, hull).array;
    fetched.offset -= hull.offset;
    return InLanes(fetched);
  }

  View CopyOf(const Task& reader, const View& view) {
    for (const auto& [source, copy] : copies_[view.array]) {
      if (source == view) return copy;
    }
    const View copy = RoomFor(view);
    tasks_.push_back(CopyFor(reader, copy, view));
    copies_[view.array].emplace_back(view, copy);
    return copy;
  }

  Work& work_;
  const LaneChoice& choice_;
  std::vector<Task> tasks_;
  std::map<size_t, std::vector<std::pair<View, View>>> copies_;  // by the source's array
};

}  // namespace

void PutStepsInLanes(Work& work, const LaneChoice& choice) { LaneMover(work, choice).Run(); }

}  // namespace ort_recurrent::program
