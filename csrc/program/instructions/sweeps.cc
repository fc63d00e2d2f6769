#include "program/instructions/sweeps.h"

#include <numeric>

#include "program/index_range.h"

namespace ort_recurrent::program {

WindowAxis WindowAxis::Read(const Lowering& l, size_t first, int64_t taps) {
  if (taps < 1 || taps > kMaxWindowSetting) Fail("a window cannot have ", taps, " taps");
  return {taps, l.IntegerWithin(first, 1, kMaxWindowSetting),
          l.IntegerWithin(first + 1, 1, kMaxWindowSetting),
          l.IntegerWithin(first + 2, -kMaxWindowSetting, kMaxWindowSetting),
          l.IntegerWithin(first + 3, -kMaxWindowSetting, kMaxWindowSetting)};
}

void WindowAxis::ApplyPadding(const Lowering& l, size_t index, const Size& size) {
  enum : int64_t { kAsGiven, kSameUpper, kSameLower };
  const int64_t padding = l.IntegerWithin(index, kAsGiven, kSameLower);
  if (padding == kAsGiven) return;
  is_padded_by_size = reach() > 1;
  const Size count = (size + stride - 1) / stride;
  const Size total = Greater(0, (count - 1) * stride + reach() - size);
  before = (total + (padding == kSameLower)) / 2;
  after = total - before;
}

Sweep SweepOf(const WindowAxis& window, const Size& size) {
  const Size room = size + window.before + window.after - window.reach();
  if (room < 0) Fail("a window of ", window.reach(), " does not fit an axis of size ", size);
  const Size count = room / window.stride + 1;
  return {.slide = {count, window.taps, -window.before, window.stride, window.dilation},
          .may_overhang = window.is_padded_by_size || window.before > 0 || window.after > 0};
}

std::vector<Sweep> TransposedSweeps(const WindowAxis& window, const Size& size, Size& out_size) {
  const int64_t stride = window.stride;
  out_size = CheckedCount(size, stride) - stride + window.reach() - window.before - window.after;
  if (out_size < 1) Fail("an axis of size ", size, " leaves no result");
  // Input i with tap k adds to result i * stride + k * dilation - before.
  std::vector<Sweep> sweeps;
  const int64_t common = std::gcd(stride, window.dilation), tap_step = stride / common;
  for (int64_t phase = 0; phase < std::min<Size>(stride, out_size); ++phase) {
    const Size count = DividedUp(out_size - phase, stride);
    sweeps.push_back({{count, 0, 0, 1, -window.dilation / common}, phase, stride, 0, tap_step});
  }
  for (int64_t tap = 0; tap < std::min(tap_step, window.taps); ++tap) {
    const int64_t result = tap * window.dilation - window.before.Pinned();
    const int64_t whole = FloorDiv(result, stride);
    const size_t phase = size_t(result - whole * stride);
    if (phase >= sweeps.size()) continue;
    Sweep& sweep = sweeps[phase];
    sweep.tap_start = tap;
    sweep.slide.taps = (window.taps - tap + tap_step - 1) / tap_step;
    sweep.slide.start = -whole;
    sweep.may_overhang = sweep.lowest() < 0 || sweep.highest() >= size;
  }
  return sweeps;
}

Sweep WithInsideTaps(Sweep sweep, const Size& size) {
  Slide& slide = sweep.slide;
  const IndexRange taps = IndicesInside(slide.start, slide.tap_step, slide.taps, size);
  sweep.tap_start += taps.begin * sweep.tap_step;
  slide.start += taps.begin * slide.tap_step;
  slide.taps = taps.count();
  sweep.may_overhang = false;
  return sweep;
}

View InLayout(Builder& builder, const Value& image, const Order& order) {
  if (image.pieces.size() > 1) return builder.Copied(image, order);
  return builder.WithContiguous(image.pieces[0].view, order.back());
}

View WindowsOn(const View& image, const Sweep& down, const Sweep& across) {
  View windows = image;
  for (const auto& [axis, slide] : {std::pair{kHeight, down.slide}, {kWidth, across.slide}}) {
    if (slide.taps == 0) {
      windows = windows.WithoutAxis(axis).WithAxis(axis, slide.count);
    } else {
      windows = windows.Narrowed(axis, slide.start, slide.count, slide.step);
    }
    const Size tap_stride = slide.taps > 1 ? image.strides[axis] * slide.tap_step : 0;
    windows = windows.WithAxis(windows.rank(), slide.taps, tap_stride);
  }
  return windows;
}

View ResultsOf(const View& image, const Sweep& down, const Sweep& across) {
  return image.Narrowed(kHeight, down.out_start, down.slide.count, down.out_step)
      .Narrowed(kWidth, across.out_start, across.slide.count, across.out_step);
}

View Grouped(const View& image, const Size& groups) {
  const Size each = image.dims[kChannels] / groups;
  return image.Narrowed(kChannels, 0, groups, each)
      .WithAxis(image.rank(), each, image.strides[kChannels]);
}

Task SlidingTask(Builder& builder, Operation operation, const View& results, const View& image,
                 std::span<const View> parameters) {
  const Size groups = parameters.empty() ? 1 : parameters[0].dims[0];
  const Size &height = results.dims[kHeight], &width = results.dims[kWidth];
  const auto everywhere = [&](const View& view) {
    return view.WithAxis(kHeight, height).WithAxis(kWidth, width);
  };
  Task task{
      std::move(operation), {Grouped(results, groups), everywhere(Grouped(image, groups))}, 4};
  for (const View& view : parameters)
    task.operands.push_back(everywhere(view.WithAxis(0, results.dims[0])));
  // It is never read: its address is the number of the position.
  const View positions = builder.Constant(nullptr, {height, width}, DataType::kUint8);
  task.operands.push_back(positions.WithAxis(0, groups).WithAxis(0, results.dims[0]));
  return task;
}

bool PrefersChannelLanes(const Value& image, const Sweep& across) {
  const Size &channels = image.shape[kChannels], &width = across.slide.count;
  if (across.slide.step != 1 || across.out_step != 1) return channels > 1;
  // A wide window repays transposing a cache, to join a new frame that has its channels last.
  const auto is_such_a_frame = [&](const Value::Piece& piece) {
    return piece.view.strides[kChannels] == 1 && piece.view.dims[kWidth] == image.shape[kWidth];
  };
  const bool joins_frame = image.pieces.size() > 1 && across.slide.taps > 2 &&
                           std::ranges::any_of(image.pieces, is_such_a_frame) &&
                           channels >= Lanes();
  if (joins_frame || image.Largest().strides[kChannels] == 1)
    return 2 * channels > Lesser(width, Lanes());
  return 2 * width <= Lesser(channels, Lanes());
}

}  // namespace ort_recurrent::program
