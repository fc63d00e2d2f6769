// The kernel of a pool or a depthwise convolution whose windows hang over the edges. It runs the
// stencil on each rectangle of positions that have the same taps.
#include "program/run/windows.h"

#include "program/index_range.h"

namespace ort_recurrent::program {

RealSlide::RealSlide(const Slide& slide, const View& image, size_t axis, const RealSizes& real)
    : count(real(slide.count)), taps(real(slide.taps)) {
  const int64_t first = real(slide.start), step = real(slide.step), tap_step = real(slide.tap_step);
  const int64_t size = real(image.dims[axis]), spacing = real(image.strides[axis]);
  const int64_t before = real(slide.counted_before), after = real(slide.counted_after);
  start = first * spacing;
  stride = step * spacing;
  tap_stride = tap_step * spacing;
  for (int64_t position = 0; position < count;) {
    const int64_t at = first + position * step;
    const IndexRange inside = IndicesInside(at, tap_step, taps, size);
    const IndexRange counted = IndicesInside(at + before, tap_step, taps, before + size + after);
    Stretch next{position, position + 1, inside.begin, inside.count(), counted.count()};
    if (next.taps == 0) next.first_tap = 0;
    if (next.taps == taps) {
      const int64_t highest = at + std::max<int64_t>(0, (taps - 1) * tap_step);
      next.end = std::clamp(next.end + (size - 1 - highest) / step, next.end, count);
    }
    position = next.end;
    const auto taps_of = [](const Stretch& s) {
      return std::tie(s.first_tap, s.taps, s.counted_taps);
    };
    if (!stretches.empty() && taps_of(stretches.back()) == taps_of(next)) {
      stretches.back().end = next.end;
    } else {
      stretches.push_back(next);
    }
  }
}

RealWindows::RealWindows(const Windows& windows, KernelRequest& request)
    : down(windows.down, request.task.operands[1], request.task.loop_axes, request.real),
      across(windows.across, request.task.operands[1], request.task.loop_axes + 1, request.real),
      position_operand(request.task.operands.size() - 1) {
  positions = request.nest.Take(
      [&](const Nest::Loop& loop) { return loop.strides[position_operand] == 1; });
  const bool has_weights = position_operand > 2;
  repeats = request.nest.Take(
      [&](const Nest::Loop& loop) { return !has_weights || loop.strides[2] == 0; });
}

namespace {

class WindowReducer {
 public:
  WindowReducer(const WindowReducing& reducing, KernelRequest& request)
      : windows_(reducing.windows, request),
        run_(reducing.run),
        averages_(reducing.averages),
        has_weights_(request.task.operands.size() > 3),
        epilogue_(request.task.epilogue) {
    const View &out = request.task.operands[0], &x = request.task.operands[1];
    channels_ = {request.real(out.dims.back()),
                 {request.real(out.strides.back()), request.real(x.strides.back())}};
    const bool has_channel_lanes =
        channels_.count > 1 && channels_.strides[0] == 1 && channels_.strides[1] == 1;
    has_width_lanes_ =
        !has_weights_ && !has_channel_lanes && reducing.windows.across.step.IsAlways(1);
    if (!has_weights_) return;
    const SizeSpan by_tap = SizeSpan(request.task.operands[2].strides).last(3);
    weights_down_ = request.real(by_tap[0]);
    weights_across_ = request.real(by_tap[1]);
  }

  void operator()(kernels::Operands operands, RunContext&) const {
    windows_.ForEachRectangle(operands, [&](const Rectangle& part) { Reduce(part, operands); });
  }

 private:
  using Loop = Nest::Loop;

  void Reduce(const Rectangle& part, kernels::Operands operands) const {
    const RealSlide &down = windows_.down, &across = windows_.across;
    const int64_t out_stride = windows_.positions.strides[0];
    // From the outermost to the one in the lanes.
    Loop loops[] = {{part.images, windows_.repeats.strides},
                    {part.down.count(), {out_stride * across.count, down.stride}},
                    {part.across.count(), {out_stride, across.stride}},
                    channels_};
    if (has_width_lanes_) std::swap(loops[2], loops[3]);
    for (const size_t other : {1, 0}) {
      if (loops[2].count < std::min(loops[other].count, cost::kLongLoop))
        std::swap(loops[other], loops[2]);
    }
    const auto& [outer, inner, rows, columns] = loops;

    const int64_t counted = part.down.counted_taps * part.across.counted_taps;
    kernels::Stencil stencil{size_t(rows.count),
                             size_t(columns.count),
                             rows.strides[0],
                             rows.strides[1],
                             {},
                             {},
                             {size_t(part.down.taps), down.tap_stride, weights_down_},
                             {size_t(part.across.taps), across.tap_stride, weights_across_},
                             averages_ ? float(std::max<int64_t>(counted, 1)) : 1,
                             epilogue_};
    if (stencil.inner.count == 1) std::swap(stencil.inner, stencil.outer);
    float* const out = static_cast<float*>(operands[0]) + part.out;
    float* x = static_cast<float*>(operands[1]);
    if (part.down.taps && part.across.taps)
      x += part.x + part.down.first_tap * down.tap_stride +
           part.across.first_tap * across.tap_stride;
    void* own[4] = {};
    if (has_weights_) {
      own[2] = static_cast<float*>(operands[2]) + part.down.first_tap * weights_down_ +
               part.across.first_tap * weights_across_;
      own[3] = operands[3];
    }
    for (int64_t i = 0; i < outer.count; ++i) {
      for (int64_t j = 0; j < inner.count; ++j) {
        own[0] = out + i * outer.strides[0] + j * inner.strides[0];
        own[1] = x + i * outer.strides[1] + j * inner.strides[1];
        run_(stencil, own);
      }
    }
  }

  RealWindows windows_;
  void (*run_)(const kernels::Stencil&, kernels::Operands);
  bool averages_, has_weights_, has_width_lanes_;
  kernels::Epilogue epilogue_;
  Loop channels_;
  int64_t weights_down_ = 0, weights_across_ = 0;  // from one tap to the next
};

}  // namespace

Kernel MakeKernel(const WindowReducing& reducing, KernelRequest& request) {
  return WindowReducer(reducing, request);
}

}  // namespace ort_recurrent::program
