// The kernels of element-wise tasks and of reductions. Their columns must be contiguous, so where
// no loop is, a row has one column.
#include <cmath>
#include <cstring>

#include "program/run/kernel_makers.h"

namespace ort_recurrent::program {
namespace {

using Loop = Nest::Loop;

kernels::Spread SpreadOf(const Loop& rows, const Loop& columns, size_t operand) {
  return {rows.strides[operand], columns.strides[operand] == 0};
}

Kernel RowsReducer(void (*run)(const kernels::RowReduction&, kernels::Operands),
                   const Size& divisor, KernelRequest& request) {
  const Loop rows = request.nest.TakeRows();
  const View& in = request.task.operands[1];
  const size_t axis = request.task.loop_axes;
  const kernels::RowReduction reduction{
      size_t(rows.count), size_t(request.real(in.dims[axis])), rows.strides[0],
      rows.strides[1],    float(request.real(divisor)),        request.real(in.strides[axis])};
  return [reduction, run](kernels::Operands operands, RunContext&) { run(reduction, operands); };
}

}  // namespace

Kernel MakeKernel(const Elementwise& elementwise, KernelRequest& request) {
  const Loop columns = request.nest.Take([](const Loop& loop) {
    return loop.strides[0] == 1 &&
           std::ranges::all_of(loop.strides, [](int64_t s) { return s == 0 || s == 1; });
  });
  const Loop rows = request.nest.TakeRows();
  kernels::Map map{size_t(rows.count), size_t(columns.count), rows.strides[0], {},
                   elementwise.alpha,  elementwise.beta};
  for (size_t i = 0; i < elementwise.kernel->arity; ++i) {
    map.in[i] = SpreadOf(rows, columns, 1 + i);
    if (columns.count == 1) map.in[i].one_per_row = false;
  }
  return [map, run = elementwise.kernel->run](kernels::Operands operands, RunContext&) {
    run(map, operands);
  };
}

Kernel MakeKernel(const ScalarWork& work, KernelRequest& request) {
  const View &out = request.task.operands[0], &first = request.task.operands[1];
  const RealSizes& real = request.real;
  ScalarWork::Line line{1, 0, 0};
  if (first.rank() > request.task.loop_axes)
    line = {real(first.dims.back()), real(first.strides.back()), 0};
  if (out.rank() > request.task.loop_axes) line.out_stride = real(out.strides.back());
  return [run = work.run, line](kernels::Operands operands, RunContext&) { run(operands, line); };
}

Kernel MakeKernel(const Repairing& repairing, KernelRequest& request) {
  const View &out = request.task.operands[0], &x = request.task.operands[2];
  return [compute = repairing.compute, count = size_t(request.real(out.dims.back())),
          samples = request.real(x.dims.back()),
          stride = request.real(x.strides.back())](kernels::Operands operands, RunContext&) {
    const std::span result(static_cast<float*>(operands[0]), count);
    std::memmove(result.data(), operands[1], result.size_bytes());
    if (std::isfinite(result[0])) return;  // every sample goes into every result
    std::vector<float> context;
    for (int64_t i = 0; i < samples; ++i)
      context.push_back(static_cast<float*>(operands[2])[i * stride]);
    if (!std::ranges::all_of(context, [](float each) { return std::isfinite(each); }))
      compute(context, result);
  };
}

Kernel MakeKernel(const RowReducing& reducing, KernelRequest& request) {
  return RowsReducer(reducing.run, reducing.divisor, request);
}

Kernel MakeKernel(const ReducingInLanes& in_lanes, KernelRequest& request) {
  return RowsReducer(in_lanes.reducing.run_in_lanes, in_lanes.reducing.divisor, request);
}

Kernel MakeKernel(const TapReducing& reducing, KernelRequest& request) {
  const Task& task = request.task;
  const Loop columns = request.nest.Take([](const Loop& loop) {
    const auto& s = loop.strides;
    return s[0] == 1 && s[1] == 1 && s[2] == s[3] && (s[2] == 0 || s[2] == 1);
  });
  const Loop rows = request.nest.TakeRows();
  const auto taps = [&](size_t axis) {
    const View& x = task.operands[1];
    const int64_t weight_stride =
        task.operands.size() > 2 ? request.real(task.operands[2].strides[axis]) : 0;
    return kernels::Stencil::Taps{size_t(request.real(x.dims[axis])), request.real(x.strides[axis]),
                                  weight_stride};
  };
  kernels::Stencil stencil{
      size_t(rows.count),   size_t(columns.count),      rows.strides[0],
      rows.strides[1],      SpreadOf(rows, columns, 2), SpreadOf(rows, columns, 3),
      taps(task.loop_axes), taps(task.loop_axes + 1),   float(request.real(reducing.divisor)),
      task.epilogue};
  if (stencil.inner.count == 1) std::swap(stencil.inner, stencil.outer);
  const bool shares_weights = task.operands.size() > 2 && columns.strides[2] == 1 &&
                              rows.strides[2] == 0 && rows.strides[3] == 0 &&
                              rows.count >= cost::kLongLoop;
  return [stencil, run = shares_weights ? ArrayKernels().depthwise : reducing.run](
             kernels::Operands operands, RunContext&) { run(stencil, operands); };
}

}  // namespace ort_recurrent::program
