// Follows sizes through a program's arithmetic on shapes. The planner computes `Shape(x)[0] + 1` as
// it does any constant, on the sample's values. Here the result gets its formula too.
#pragma once

#include "program/task.h"

namespace ort_recurrent::program {

// Returns an entry of a constant of int64.
Size KnownSize(const Array& array, int64_t index);

// Whether the task's results can be formulas, if its operands are.
bool CanFollowSizes(const Task& task, const Work& work);

// For a task on constants: gives its results their formulas, or else pins those of its operands.
void FollowSizes(const Task& task, Work& work);

}  // namespace ort_recurrent::program
