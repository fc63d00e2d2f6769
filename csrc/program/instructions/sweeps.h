// Works out where a window reads along one axis, for convolutions and pooling.
#pragma once

#include "program/instructions/lowering.h"

namespace ort_recurrent::program {

struct WindowAxis {
  // Reads stride, dilation, before and after from the instruction's integers, from `first` on.
  static WindowAxis Read(const Lowering& l, size_t first, int64_t taps);

  int64_t reach() const { return (taps - 1) * dilation + 1; }
  // Replaces `before` and `after`, unless the integer at `index` says to keep them.
  void ApplyPadding(const Lowering& l, size_t index, const Size& size);

  int64_t taps = 1, stride = 1, dilation = 1;
  Size before = 0, after = 0;
};

// A sweep is a run of evenly spaced results that use the same evenly spaced taps. Result j with tap
// k reads the input at in_start + j * in_step + k * in_tap_step.
struct Sweep {
  Size out_start, out_step, count;
  Size tap_start, tap_step, taps;
  Size in_start, in_step, in_tap_step;

  // The least and the greatest index that it reads, if it has taps.
  Size lowest() const { return in_start + std::min<Size>(0, (taps - 1) * in_tap_step); }
  Size highest() const {
    return in_start + (count - 1) * in_step + std::max<Size>(0, (taps - 1) * in_tap_step);
  }
};

// Returns the window's sweep over an axis. Throws if there is no room for one window.
Sweep SweepOf(const WindowAxis& window, const Size& size);
// Returns a transposed convolution's sweeps, one for each phase of the stride. Sets `out_size`.
std::vector<Sweep> TransposedSweeps(const WindowAxis& window, const Size& size, Size& out_size);

// Drops the outer taps that never read in [0, size).
Sweep WithoutIdleTaps(const Sweep& sweep, const Size& size);
// Splits a sweep into parts whose taps all read in [0, size).
std::vector<Sweep> SplitAtBorders(const Sweep& sweep, const Size& size);

// Images are [N, C, H, W]. One with a single axis of positions gets an H of 1.
inline constexpr size_t kChannels = 1, kHeight = 2, kWidth = 3;
inline const Order kChannelsFirst = {0, 1, 2, 3}, kChannelsLast = {0, 2, 3, 1};

// Returns the image's windows as [N, C, H, W, taps of H, taps of W].
View WindowsOn(const View& image, const Sweep& down, const Sweep& across);
View ResultsOf(const View& image, const Sweep& down, const Sweep& across);

// Returns whether an op that keeps channels apart should vectorise over them and not over W.
bool PrefersChannelLanes(const Value& image, const Size& in_step, const Size& out_step,
                         const Size& width);

}  // namespace ort_recurrent::program
