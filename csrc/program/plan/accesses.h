// Lists the tasks that read or write each array.
#pragma once

#include <algorithm>

#include "program/task.h"

namespace ort_recurrent::program {

struct Access {
  size_t task, operand;
  bool writes;
};

// Returns each array's accesses, in the order of the tasks.
inline std::vector<std::vector<Access>> AccessesOf(const Work& work) {
  std::vector<std::vector<Access>> accesses(work.arrays.size());
  for (size_t t = 0; t < work.tasks.size(); ++t) {
    const Task& task = work.tasks[t];
    for (size_t i = 0; i < task.operands.size(); ++i) {
      accesses[task.operands[i].array].push_back({t, i, i < task.results});
    }
  }
  return accesses;
}

// Whether the one reads an array that the other writes.
inline bool Reads(const Task& reader, const Task& writer) {
  return std::ranges::any_of(writer.written(), [&](const View& view) {
    return std::ranges::count(reader.read(), view.array, &View::array) > 0;
  });
}

// Whether each runs once whenever the other does.
inline bool RunTogether(const Task& first, const Task& second) {
  return first.stage == second.stage && first.within == second.within &&
         first.guards == second.guards;
}

inline void RemoveTasks(Work& work, const std::vector<bool>& is_removed) {
  std::vector<Task> kept;
  for (size_t t = 0; t < work.tasks.size(); ++t) {
    if (!is_removed[t]) kept.push_back(std::move(work.tasks[t]));
  }
  work.tasks = std::move(kept);
}

}  // namespace ort_recurrent::program
