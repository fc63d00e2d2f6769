#include "program/slices.h"

#include <algorithm>
#include <cstring>

#include "program/view.h"

namespace ort_recurrent::program {
namespace {

int64_t CheckedSteps(const Program& program, int64_t steps) {
  if (steps > program.max_steps)
    Fail("it may have ", program.max_steps, " steps at most, but has ", steps);
  return steps;
}

}  // namespace

template <class Int>
Slices<Int> SlicesOf(const SlicedInput& port, std::span<const Int> shape) {
  const size_t axis = AxisOf(shape, port.axis);
  const Int size = shape[axis];
  CountOf(shape);
  if (size == 0) return {axis, 0, 0, 0};
  const Int start = port.start < 0 ? port.start + size : port.start;
  const Int end = port.end < 0 ? port.end + size : port.end;
  const Int span = (port.stride < 0 ? start - end : end - start) + 1;
  if (std::min(start, end) < 0 || std::max(start, end) >= size || span < port.part_size) {
    Fail("input ", port.input, " has ", size, " entries on axis ", port.axis,
         ", which hold no part of ", port.part_size, " from ", port.start, " to ", port.end);
  }
  const Int steps = (span - port.part_size) / std::abs(port.stride) + 1;
  // Going backwards, `start` is the first part's last entry.
  const Int first = port.stride < 0 ? start - port.part_size + 1 : start;
  const Int entry = CountOf(shape) != 0 ? CountOf(shape.subspan(axis + 1)) : 0;
  return {axis, steps, first * entry, steps > 1 ? port.stride * entry : 0, first};
}

template <class Shape, class Int>
Slices<Int> SlicesOf(const OutputPort& port, const Shape& part, Int steps) {
  const size_t axis = AxisOf(part, port.axis);
  const Int size = CountOf(part) != 0 ? CountOf(std::span(part).subspan(axis)) : 0;
  CheckedCount(size, steps);
  return port.reversed ? Slices<Int>{axis, steps, (steps - 1) * size, -size}
                       : Slices<Int>{axis, steps, 0, size};
}

template <class Shape, class Int>
Shape ConcatenatedShape(const OutputPort& port, Shape part, Int steps) {
  Int& size = part[AxisOf(part, port.axis)];
  size = CheckedCount(size, steps);
  return part;
}

template Slices<int64_t> SlicesOf(const SlicedInput&, Dims);
template Slices<Size> SlicesOf(const SlicedInput&, SizeSpan);
template Slices<int64_t> SlicesOf(const OutputPort&, const Ints&, int64_t);
template Slices<Size> SlicesOf(const OutputPort&, const Sizes&, Size);
template Ints ConcatenatedShape(const OutputPort&, Ints, int64_t);
template CallShape ConcatenatedShape(const OutputPort&, CallShape, int64_t);
template Sizes ConcatenatedShape(const OutputPort&, Sizes, Size);

Tensor KeyIn(const Program& program, size_t input, const Tensor& tensor, int64_t step) {
  const bool is_sliced = std::ranges::count(program.sliced, input, &SlicedInput::input);
  if (is_sliced && (tensor.dims.empty() || step >= tensor.dims[0]))
    Fail("keyed input ", input, " has no step ", step);
  const Dims shape = tensor.dims.subspan(is_sliced);
  if (CountOf(shape) > kMaxKeyedCount || !IsProgramType(tensor.type)) {
    Fail("keyed input ", input, " must hold ", kMaxKeyedCount, " integers at most, but is ",
         ToString(tensor.type), " of shape ", ToString(shape));
  }
  const size_t offset = is_sliced ? size_t(step * CountOf(shape)) * SizeOf(tensor.type) : 0;
  return {tensor.type, static_cast<const std::byte*>(tensor.data) + offset, shape};
}

int64_t StepsWithSameKeys(const Program& program, std::span<const Tensor> inputs, int64_t first,
                          int64_t end) {
  for (const SlicedInput& port : program.sliced) {
    const InputPort& input = program.inputs[port.input];
    if (!input.is_keyed) continue;
    const Tensor key = KeyIn(program, port.input, inputs[input.place], first);
    const size_t bytes = size_t(CountOf(key.dims)) * SizeOf(key.type);
    for (int64_t step = first + 1; bytes && step < end; ++step) {
      const void* other = static_cast<const std::byte*>(key.data) + size_t(step - first) * bytes;
      if (std::memcmp(key.data, other, bytes)) end = step;
    }
  }
  return end - first;
}

int64_t CountSteps(const Program& program, std::span<const Tensor> inputs) {
  if (program.step_count) {
    const Tensor& count = inputs[program.inputs[*program.step_count].place];
    if (count.type != DataType::kInt64 || CountOf(count.dims) != 1) {
      Fail("the count of steps must be one int64, but is ", ToString(count.type), " of shape ",
           ToString(count.dims));
    }
    return CheckedSteps(program, std::max<int64_t>(*static_cast<const int64_t*>(count.data), 0));
  }
  int64_t steps = 1;
  for (const SlicedInput& port : program.sliced) {
    const int64_t own =
        CheckedSteps(program, SlicesOf(port, inputs[program.inputs[port.input].place].dims).steps);
    if (&port != &program.sliced[0] && own != steps) {
      Fail("input ", port.input, " gives ", own, " steps, but input ", program.sliced[0].input,
           " gives ", steps);
    }
    steps = own;
  }
  return steps;
}

}  // namespace ort_recurrent::program
