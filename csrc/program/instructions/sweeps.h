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
  bool is_padded_by_size = false;
};

// A sweep is a run of evenly spaced results that use the same evenly spaced taps.
struct Sweep {
  Slide slide;
  Size out_start = 0, out_step = 1;
  Size tap_start = 0, tap_step = 1;  // among the weights
  // Whether some tap may lie outside the input. It does not depend on how a stride divides a size.
  bool may_overhang = false;

  // The least and the greatest index that it reads, if it has taps.
  Size lowest() const { return slide.start + std::min<Size>(0, (slide.taps - 1) * slide.tap_step); }
  Size highest() const {
    return slide.start + (slide.count - 1) * slide.step +
           std::max<Size>(0, (slide.taps - 1) * slide.tap_step);
  }
};

// Returns the window's sweep over an axis. Throws if there is no room for one window.
Sweep SweepOf(const WindowAxis& window, const Size& size);
// Returns a transposed convolution's sweeps, one for each phase of the stride. Sets `out_size`.
std::vector<Sweep> TransposedSweeps(const WindowAxis& window, const Size& size, Size& out_size);
// Returns a sweep of one result without the taps that lie outside [0, size).
Sweep WithInsideTaps(Sweep sweep, const Size& size);

// Images are [N, C, H, W]. One with a single axis of positions gets an H of 1.
inline constexpr size_t kChannels = 1, kHeight = 2, kWidth = 3;
inline const Order kChannelsFirst = {0, 1, 2, 3}, kChannelsLast = {0, 2, 3, 1};

// Returns the image in one piece, and contiguous along the last axis of `order`.
View InLayout(Builder& builder, const Value& image, const Order& order);

// Returns windows that lie inside the image, as [N, C, H, W, taps of H, taps of W].
View WindowsOn(const View& image, const Sweep& down, const Sweep& across);
View ResultsOf(const View& image, const Sweep& down, const Sweep& across);
// Returns a task on Windows, whose loops are [N, groups, H, W]. `parameters` have a first axis for
// the groups, and then their own.
Task SlidingTask(Builder& builder, Operation operation, const View& results, const View& image,
                 std::span<const View> parameters = {});
// Returns an image with an entry of axis 1 for each group, and a last axis that runs through it.
View Grouped(const View& image, const Size& groups);

// Returns whether an op that keeps channels apart should vectorise over them and not over W.
bool PrefersChannelLanes(const Value& image, const Sweep& across);

}  // namespace ort_recurrent::program
