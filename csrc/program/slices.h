// Divides a call's tensors into steps.
#pragma once

#include "program/program.h"

namespace ort_recurrent::program {

// Step k's part starts offset + k * stride elements in.
struct Slices {
  size_t axis;
  int64_t steps;
  int64_t offset, stride;
};

Slices SlicesOf(const SlicedInput& port, Dims shape);
// Returns the slices of a concatenated output, whose parts have the shape `part`.
Slices SlicesOf(const OutputPort& port, Dims part, int64_t steps);

// Returns the shape of the whole of that output.
Ints ConcatenatedShape(const OutputPort& port, Ints part, int64_t steps);

// Returns the values that a keyed input has in a step. Throws if it has too many.
Tensor KeyIn(const Program& program, size_t input, const Tensor& tensor, int64_t step);
// Counts the steps from `first` on, and before `end`, in which no keyed input changes.
int64_t StepsWithSameKeys(const Program& program, std::span<const Tensor> inputs, int64_t first,
                          int64_t end);

// Returns the number of steps that the run-time inputs give, of which an exit may skip some. Throws
// if they disagree, or give too many.
int64_t CountSteps(const Program& program, std::span<const Tensor> inputs);

}  // namespace ort_recurrent::program
