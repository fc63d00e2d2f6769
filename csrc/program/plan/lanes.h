// Steps in the lanes. With few channels, one step leaves most lanes of its vectors idle, and spends
// its time on shuffles and on the ends of short rows. So a chunk takes one step for each lane,
// which is a caller of a pool or a frame of a clip, and each of its values becomes a whole vector:
//
//   tmp[16:528 33:16 16:1]  becomes  tmp[16:1 33:256 16:16]
//
// Every task sums in the order that it did, so no bit changes. Ports and states stay as they are,
// and so does an array that a task outside the lanes touches. Copies transpose to and from those.
#pragma once

#include "program/task.h"

namespace ort_recurrent::program {

// All of these take work that has been through BatchSteps, so the first axis of a view is the
// steps.

// Which tasks and which arrays have their steps in the lanes.
struct LaneChoice {
  std::vector<bool> tasks, arrays;
};

// Returns nothing if too little would be gained.
std::optional<LaneChoice> ChooseLanes(const Work& work);
// The chunk must have a step for each lane.
void PutStepsInLanes(Work& work, const LaneChoice& choice);

inline bool ChangesByStep(const Work& work, const View& view) {
  return work.ArrayOf(view).changes == Changes::kByStep;
}

bool HasLaneForm(const Work& work, const Task& task);
// Appends the tasks that do the work of one whose steps lie in the lanes already.
void AddLaneForm(const Work& work, Task task, std::vector<Task>& tasks);

}  // namespace ort_recurrent::program
