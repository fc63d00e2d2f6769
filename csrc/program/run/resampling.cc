// The kernels of GridSample and Resize.
#include "program/run/kernel_makers.h"

namespace ort_recurrent::program {
namespace {

// The kernels count in 32 bits, and may work out a vector of places past the last.
constexpr int64_t kMaxReach = INT32_MAX - 64;

void CheckReach(int64_t elements) {
  if (elements > kMaxReach) Fail("it cannot resample across more than ", kMaxReach, " elements");
}

int64_t ReachOf(const View& view, size_t axis) {
  return std::max(view.dims[axis], (view.dims[axis] - 1) * std::abs(view.strides[axis]));
}

kernels::SampledAxis SampledAxisOf(const View& x, size_t axis) {
  return {int32_t(x.dims[axis]), x.Moves(axis) ? int32_t(x.strides[axis]) : 0};
}

}  // namespace

Kernel MakeKernel(const Sampling& sampling, KernelRequest& request) {
  const Task& task = request.task;
  const View &out = task.operands[0], &x = task.operands[1], &grid = task.operands[2];
  const size_t channel = task.loop_axes, down = channel + 1, across = channel + 2;
  CheckReach(ReachOf(x, down) + ReachOf(x, across));
  const Nest::Loop places =
      request.nest.Take([](const Nest::Loop& loop) { return loop.strides[1] == 0; });
  const kernels::GridSampling geometry{
      sampling.mode,
      {size_t(places.count), size_t(out.dims[channel]), places.strides[0], out.strides[channel],
       x.strides[channel]},
      SampledAxisOf(x, down),
      SampledAxisOf(x, across),
      places.strides[2],
      grid.strides.back()};
  return [geometry, run = ArrayKernels().sample_grid](kernels::Operands operands, RunContext&) {
    run(geometry, operands);
  };
}

Kernel MakeKernel(const Resizing& resizing, KernelRequest& request) {
  const View &out = request.task.operands[0], &x = request.task.operands[1];
  const size_t axis = request.task.loop_axes;
  CheckReach(std::max(ReachOf(x, axis), out.dims[axis]));
  Nest::Loop channels = request.nest.Take(
      [](const Nest::Loop& loop) { return loop.strides[0] == 1 && loop.strides[1] == 1; });
  if (channels.count == 1) channels = request.nest.TakeRows();
  const kernels::AxisResizing geometry{
      resizing.mode,
      {size_t(out.dims[axis]), size_t(channels.count), out.strides[axis], channels.strides[0],
       channels.strides[1]},
      SampledAxisOf(x, axis),
      resizing.scale != 0 ? resizing.scale : float(out.dims[axis]) / float(x.dims[axis])};
  return [geometry, run = ArrayKernels().resize_axis](kernels::Operands operands, RunContext&) {
    run(geometry, operands);
  };
}

}  // namespace ort_recurrent::program
