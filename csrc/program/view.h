// A view says where a tensor's elements lie in an array. Slices, transposes, windows and most
// reshapes only make new views, and cost nothing in a step.
#pragma once

#include <optional>
#include <vector>

#include "base/attributes.h"
#include "base/tensor.h"

namespace ort_recurrent::program {

// Axes, the outermost first.
using Order = std::vector<size_t>;

// Counts the elements. Throws if the product of the dimensions that are not zero is too large.
int64_t CountOf(Dims dims);
Ints BroadcastShape(const Ints& a, const Ints& b);
// Returns the index of an axis that may count from the back.
size_t AxisOf(Dims shape, int64_t axis);
Order PlainOrder(size_t rank);

struct View {
  // Returns a view of a whole array, with no gaps.
  static View Dense(size_t array, const Ints& shape, const Order& order);

  size_t rank() const { return dims.size(); }
  int64_t count() const { return CountOf(dims); }
  // Counts the elements over the axes from `first` on, without the repeats of broadcasting.
  int64_t DistinctCount(size_t first = 0) const;
  // Whether a step along the axis reaches other elements.
  bool Moves(size_t axis) const { return dims[axis] > 1 && strides[axis] != 0; }

  View Narrowed(size_t axis, int64_t start, int64_t count, int64_t step = 1) const;
  View Permuted(const Order& order) const;
  View WithAxis(size_t axis, int64_t size = 1, int64_t stride = 0) const;
  // Drops an axis, and keeps its first entry.
  View WithoutAxis(size_t axis) const;
  View Broadcast(const Ints& shape) const;
  // Gives size 1 to every axis that only repeats.
  View WithoutRepeats() const;
  // Reshapes without a copy, or returns nothing if the strides do not allow it.
  std::optional<View> Reshaped(const Ints& shape) const;

  bool operator==(const View&) const = default;

  size_t array = 0;
  int64_t offset = 0;
  Ints dims, strides;
};

// Returns the order in memory of the axes of views of one rank. Where they disagree the earlier
// view wins, and axes that none of them orders keep their places.
Order MemoryOrder(std::span<const View> views);

}  // namespace ort_recurrent::program
