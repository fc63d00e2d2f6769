// How a call's tensors divide into steps.
#pragma once

#include "program/program.h"

namespace ort_recurrent::program {

// KernelCall k's part starts offset + k * stride elements in.
struct Slices {
  size_t axis;
  int64_t steps;
  int64_t offset, stride;
};

Slices SlicesOf(const SlicedInput& port, Dims shape);
// Of a concatenated output, whose parts have the shape `part`.
Slices SlicesOf(const OutputPort& port, Dims part, int64_t steps);

// The whole of that output.
Ints ConcatenatedShape(const OutputPort& port, Ints part, int64_t steps);

// The values that a keyed input has in a step. Throws if it has too many.
Tensor KeyIn(const Program& program, size_t input, const Tensor& tensor, int64_t step);
// How many steps from `first` on, and before `end`, have the same values in every keyed input.
int64_t StepsWithSameKeys(const Program& program, std::span<const Tensor> inputs, int64_t first,
                          int64_t end);

// `inputs` are the run-time ones. Throws if they disagree, or give too many. An exit may
// leave fewer.
int64_t CountSteps(const Program& program, std::span<const Tensor> inputs);

}  // namespace ort_recurrent::program
