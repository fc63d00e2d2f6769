// A view says where a tensor's elements lie in an array. Slices, transposes, windows and most
// reshapes only make new views, and cost nothing in a step.
#pragma once

#include <optional>
#include <vector>

#include "program/size.h"

namespace ort_recurrent::program {

// Axes, the outermost first.
using Order = ShortList<size_t, 12>;

// How an image [N, C, ...] should lie in memory.
enum class ImageLayout : uint8_t { kAny, kChannelsFirst, kChannelsLast };

// Counts the elements. Throws if the product of the dimensions that are not zero is too large.
int64_t CountOf(Dims dims);
Size CountOf(SizeSpan dims);
Sizes BroadcastShape(const Sizes& a, const Sizes& b);
// Returns the index of an axis that may count from the back.
template <class Shape>
size_t AxisOf(const Shape& shape, int64_t axis) {
  const int64_t rank = int64_t(shape.size());
  if (axis < -rank || axis >= rank) Fail("shape ", ToString(shape), " has no axis ", axis);
  return size_t(axis < 0 ? axis + rank : axis);
}
Order PlainOrder(size_t rank);

struct View {
  // Returns a view of a whole array, with no gaps.
  static View Dense(size_t array, const Sizes& shape, const Order& order);

  size_t rank() const { return dims.size(); }
  Size count() const { return CountOf(dims); }
  // Counts the elements without the repeats of broadcasting.
  Size DistinctCount() const;
  // Whether a step along the axis reaches other elements.
  bool Moves(size_t axis) const { return dims[axis] > 1 && strides[axis] != 0; }
  // These two are for estimates, and look only at the sample. The first counts the elements that
  // the axes from `first` on reach, which is fewer where windows overlap.
  int64_t SampleReach(size_t first = 0) const;
  bool MovesInSample(size_t axis) const {
    return dims[axis].sample() > 1 && strides[axis].sample() != 0;
  }
  bool is_fixed() const { return offset.is_fixed() && AreFixed(dims) && AreFixed(strides); }
  void Pin() const { offset.Pinned(), Pinned(dims), Pinned(strides); }

  // Returns one contiguous run from its lowest element to its highest, for each entry of the axes
  // before `first`.
  View Hull(size_t first) const;
  View Narrowed(size_t axis, const Size& start, const Size& count, const Size& step = 1) const;
  View Permuted(const Order& order) const;
  View WithAxis(size_t axis, const Size& size = 1, const Size& stride = 0) const;
  // Drops an axis, and keeps its first entry.
  View WithoutAxis(size_t axis) const;
  View Broadcast(const Sizes& shape) const;
  // Gives size 1 to every axis that only repeats.
  View WithoutRepeats() const;
  // Reshapes without a copy, or returns nothing if the strides do not allow it.
  std::optional<View> Reshaped(const Sizes& shape) const;

  bool operator==(const View&) const = default;

  size_t array = 0;
  Size offset = 0;
  Sizes dims, strides;
};

// Whether the views have the same elements at the same indices.
bool IsSamePlace(const View& a, const View& b);

// Returns the order in memory of the axes of views of one rank. Where they disagree the earlier
// view wins, and axes that none of them orders keep their places.
Order MemoryOrder(std::span<const View> views);
// Returns the view's order in memory, but with this axis innermost.
Order OrderEndingIn(const View& view, size_t axis);

}  // namespace ort_recurrent::program
