// Divides a call's tensors into steps.
#pragma once

#include "base/short_list.h"
#include "program/program.h"

namespace ort_recurrent::program {

// Step k's part starts offset + k * stride elements in.
// The planner's integers are Sizes, and those of a call are int64_t.
template <class Int>
struct Slices {
  size_t axis;
  Int steps;
  Int offset, stride;
  Int first_entry = 0;  // of an input's axis, in the first part
};

template <class Int>
Slices<Int> SlicesOf(const SlicedInput& port, std::span<const Int> shape);
// Returns the slices of a concatenated output, whose parts have the shape `part`.
template <class Shape, class Int>
Slices<Int> SlicesOf(const OutputPort& port, const Shape& part, Int steps);

// A shape that a call can work out without the heap.
using CallShape = ShortList<int64_t, 8>;

// Returns the shape of the whole of that output.
template <class Shape, class Int>
Shape ConcatenatedShape(const OutputPort& port, Shape part, Int steps);

// Returns the values that a keyed input has in a step. Throws if it has too many.
Tensor KeyIn(const Program& program, size_t input, const Tensor& tensor, int64_t step);
// Counts the steps from `first` on, and before `end`, in which no keyed input changes.
int64_t StepsWithSameKeys(const Program& program, std::span<const Tensor> inputs, int64_t first,
                          int64_t end);

// Returns the number of steps that the run-time inputs give, of which an exit may skip some. Throws
// if they disagree, or give too many.
int64_t CountSteps(const Program& program, std::span<const Tensor> inputs);

}  // namespace ort_recurrent::program
