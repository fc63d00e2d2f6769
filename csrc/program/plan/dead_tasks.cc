// Drops the tasks that no port or state depends on: those of a value that was wanted only for its
// shape, or of a Concat's piece that is sliced away.
#include <algorithm>

#include "program/plan/accesses.h"
#include "program/plan/passes.h"

namespace ort_recurrent::program {

void RemoveDeadTasks(Work& work) {
  std::vector<bool> is_read(work.arrays.size()), is_dead(work.tasks.size());
  for (size_t t = work.tasks.size(); t-- > 0;) {
    const Task& task = work.tasks[t];
    is_dead[t] = std::ranges::none_of(task.written(), [&](const View& view) {
      return is_read[view.array] || work.ArrayOf(view).home != Array::kScratch;
    });
    if (is_dead[t]) continue;
    for (const View& view : task.read()) is_read[view.array] = true;
  }
  RemoveTasks(work, is_dead);
}

}  // namespace ort_recurrent::program
