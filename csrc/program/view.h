// Where a tensor's elements lie in an array. Slices, transposes, windows and most reshapes only
// make new views, and cost nothing in a step.
#pragma once

#include <optional>
#include <vector>

#include "base/attributes.h"
#include "base/tensor.h"

namespace ort_recurrent::program {

// Axes, the outermost first.
using Order = std::vector<size_t>;

// Throws if the product of the dimensions that are not zero is too large.
int64_t CountOf(Dims dims);
Ints BroadcastShape(const Ints& a, const Ints& b);
// An axis that may count from the back, as an index.
size_t AxisOf(Dims shape, int64_t axis);
Order PlainOrder(size_t rank);

struct View {
  // The whole of an array, with no gaps.
  static View Dense(size_t array, const Ints& shape, const Order& order);

  size_t rank() const { return dims.size(); }
  int64_t count() const { return CountOf(dims); }
  // Without the repeats of broadcasting, over the axes from `first` on.
  int64_t DistinctCount(size_t first = 0) const;
  // Whether a step along the axis reaches other elements.
  bool Moves(size_t axis) const { return dims[axis] > 1 && strides[axis] != 0; }

  View Narrowed(size_t axis, int64_t start, int64_t count, int64_t step = 1) const;
  View Permuted(const Order& order) const;
  View WithAxis(size_t axis, int64_t size = 1, int64_t stride = 0) const;
  // Its first entry along the axis.
  View WithoutAxis(size_t axis) const;
  View Broadcast(const Ints& shape) const;
  // With size 1 on every axis that only repeats.
  View WithoutRepeats() const;
  // Empty if the strides do not allow it.
  std::optional<View> Reshaped(const Ints& shape) const;

  bool operator==(const View&) const = default;

  size_t array = 0;
  int64_t offset = 0;
  Ints dims, strides;
};

// The order in memory of views of one rank. Where they disagree the earlier wins, and axes on which
// none has a say keep their places.
Order MemoryOrder(std::span<const View> views);

}  // namespace ort_recurrent::program
