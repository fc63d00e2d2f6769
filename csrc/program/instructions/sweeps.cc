#include "program/instructions/sweeps.h"

#include <numeric>

#include "program/index_range.h"

namespace ort_recurrent::program {
namespace {

Sweep WithTaps(Sweep sweep, IndexRange taps) {
  sweep.tap_start += taps.begin * sweep.tap_step;
  sweep.in_start += taps.begin * sweep.in_tap_step;
  sweep.taps = taps.count();
  return sweep;
}

IndexRange ResultsThatRead(const Sweep& sweep, const Size& tap, const Size& size) {
  return IndicesInside(sweep.in_start + tap * sweep.in_tap_step, sweep.in_step, sweep.count, size);
}

}  // namespace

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
  const Size count = (size + stride - 1) / stride;
  const Size total = std::max<Size>(0, (count - 1) * stride + reach() - size);
  before = (total + (padding == kSameLower)) / 2;
  after = total - before;
}

Sweep SweepOf(const WindowAxis& window, const Size& size) {
  const Size room = size + window.before + window.after - window.reach();
  if (room < 0) Fail("a window of ", window.reach(), " does not fit an axis of size ", size);
  return {0,
          1,
          room / window.stride + 1,
          0,
          1,
          window.taps,
          -window.before,
          window.stride,
          window.dilation};
}

std::vector<Sweep> TransposedSweeps(const WindowAxis& window, const Size& size, Size& out_size) {
  const int64_t stride = window.stride;
  out_size = CheckedCount(size, stride) - stride + window.reach() - window.before - window.after;
  if (out_size < 1) Fail("an axis of size ", size, " leaves no result");
  // Input i with tap k adds to result i * stride + k * dilation - before.
  std::vector<Sweep> sweeps;
  const int64_t common = std::gcd(stride, window.dilation), tap_step = stride / common;
  for (int64_t phase = 0; phase < std::min<Size>(stride, out_size); ++phase) {
    const Size count = (out_size - phase + stride - 1) / stride;
    sweeps.push_back({phase, stride, count, 0, tap_step, 0, 0, 1, -window.dilation / common});
  }
  for (int64_t tap = 0; tap < std::min(tap_step, window.taps); ++tap) {
    const int64_t result = tap * window.dilation - window.before.Pinned(),
                  whole = FloorDiv(result, stride);
    const size_t phase = size_t(result - whole * stride);
    if (phase >= sweeps.size()) continue;
    sweeps[phase].tap_start = tap;
    sweeps[phase].taps = (window.taps - tap + tap_step - 1) / tap_step;
    sweeps[phase].in_start = -whole;
  }
  return sweeps;
}

Sweep WithoutIdleTaps(const Sweep& sweep, const Size& size) {
  IndexRange taps{0, sweep.taps};
  const auto is_idle = [&](const Size& tap) {
    return ResultsThatRead(sweep, tap, size).count() == 0;
  };
  while (taps.count() != 0 && is_idle(taps.begin)) taps.begin += 1;
  while (taps.count() != 0 && is_idle(taps.end - 1)) taps.end -= 1;
  return WithTaps(sweep, taps);
}

std::vector<Sweep> SplitAtBorders(const Sweep& sweep, const Size& size) {
  Sizes cuts = {0, sweep.count};
  for (int64_t tap = 0; tap < sweep.taps; ++tap) {
    const IndexRange results = ResultsThatRead(sweep, tap, size);
    if (results.count() != 0) cuts.insert(cuts.end(), {results.begin, results.end});
  }
  std::ranges::sort(cuts);
  cuts.erase(std::unique(cuts.begin(), cuts.end()), cuts.end());
  std::vector<Sweep> parts;
  for (size_t i = 0; i + 1 < cuts.size(); ++i) {
    Sweep part = sweep;
    part.count = cuts[i + 1] - cuts[i];
    part.out_start += cuts[i] * sweep.out_step;
    part.in_start += cuts[i] * sweep.in_step;
    parts.push_back(
        WithTaps(part, IndicesInside(part.in_start, part.in_tap_step, part.taps, size)));
  }
  return parts;
}

View WindowsOn(const View& image, const Sweep& down, const Sweep& across) {
  View windows = image;
  for (const auto& [axis, sweep] : {std::pair{kHeight, down}, {kWidth, across}}) {
    if (sweep.taps == 0) {
      windows = windows.WithoutAxis(axis).WithAxis(axis, sweep.count);
    } else {
      windows = windows.Narrowed(axis, sweep.in_start, sweep.count, sweep.in_step);
    }
    const Size tap_stride = sweep.taps > 1 ? image.strides[axis] * sweep.in_tap_step : 0;
    windows = windows.WithAxis(windows.rank(), sweep.taps, tap_stride);
  }
  return windows;
}

View ResultsOf(const View& image, const Sweep& down, const Sweep& across) {
  return image.Narrowed(kHeight, down.out_start, down.count, down.out_step)
      .Narrowed(kWidth, across.out_start, across.count, across.out_step);
}

bool PrefersChannelLanes(const Value& image, const Size& in_step, const Size& out_step,
                         const Size& width) {
  const Size channels = image.shape[kChannels];
  if (in_step != 1 || out_step != 1) return channels > 1;
  if (image.Largest().strides[kChannels] == 1) return 2 * channels > std::min<Size>(width, Lanes());
  return 2 * width <= std::min<Size>(channels, Lanes());
}

}  // namespace ort_recurrent::program
