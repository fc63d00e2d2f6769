// Finds the tasks of one stage.
#pragma once

#include <algorithm>

#include "program/task.h"

namespace ort_recurrent::program {

// `tasks` are sorted by stage. clang 14 cannot compile std::ranges::equal_range.
template <class AnyTask>
std::span<AnyTask> TasksOf(std::span<AnyTask> tasks, Stage stage) {
  return {std::ranges::lower_bound(tasks, stage, {}, &Task::stage),
          std::ranges::upper_bound(tasks, stage, {}, &Task::stage)};
}

}  // namespace ort_recurrent::program
