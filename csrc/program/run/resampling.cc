// The kernels of GridSample and Resize.
#include "program/run/kernel_makers.h"

namespace ort_recurrent::program {
namespace {

// The kernels count in 32 bits, and may work out a vector of places past the last.
constexpr int64_t kMaxReach = INT32_MAX - 64;

void CheckReach(int64_t elements) {
  if (elements > kMaxReach) Fail("it cannot resample across more than ", kMaxReach, " elements");
}

struct RealAxis {
  RealAxis(const View& view, size_t axis, const RealSizes& real)
      : size(real(view.dims[axis])), stride(real(view.strides[axis])) {}

  int64_t reach() const { return std::max(size, (size - 1) * std::abs(stride)); }
  kernels::SampledAxis sampled() const { return {int32_t(size), size > 1 ? int32_t(stride) : 0}; }

  int64_t size, stride;
};

}  // namespace

Kernel MakeKernel(const Sampling& sampling, KernelRequest& request) {
  const Task& task = request.task;
  const View &out = task.operands[0], &x = task.operands[1], &grid = task.operands[2];
  const RealSizes& real = request.real;
  const size_t own = task.loop_axes;
  const RealAxis channels(out, own, real), down(x, own + 1, real), across(x, own + 2, real);
  CheckReach(down.reach() + across.reach());
  const Nest::Loop places =
      request.nest.Take([](const Nest::Loop& loop) { return loop.strides[1] == 0; });
  const kernels::GridSampling geometry{sampling.mode,
                                       {size_t(places.count), size_t(channels.size),
                                        places.strides[0], channels.stride, real(x.strides[own])},
                                       down.sampled(),
                                       across.sampled(),
                                       places.strides[2],
                                       real(grid.strides.back())};
  return [geometry, run = ArrayKernels().sample_grid](kernels::Operands operands, RunContext&) {
    run(geometry, operands);
  };
}

Kernel MakeKernel(const Resizing& resizing, KernelRequest& request) {
  const Task& task = request.task;
  const RealAxis out(task.operands[0], task.loop_axes, request.real);
  const RealAxis x(task.operands[1], task.loop_axes, request.real);
  CheckReach(std::max(x.reach(), out.size));
  Nest::Loop channels = request.nest.Take(
      [](const Nest::Loop& loop) { return loop.strides[0] == 1 && loop.strides[1] == 1; });
  if (channels.count == 1) channels = request.nest.TakeRows();
  const kernels::AxisResizing geometry{
      resizing.mode,
      {size_t(out.size), size_t(channels.count), out.stride, channels.strides[0],
       channels.strides[1]},
      x.sampled(),
      resizing.scale != 0 ? resizing.scale : float(out.size) / float(x.size)};
  return [geometry, run = ArrayKernels().resize_axis](kernels::Operands operands, RunContext&) {
    run(geometry, operands);
  };
}

}  // namespace ort_recurrent::program
