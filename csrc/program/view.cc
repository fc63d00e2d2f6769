#include "program/view.h"

#include <algorithm>
#include <numeric>

namespace ort_recurrent::program {

int64_t CountOf(Dims dims) {
  size_t count = 1;
  for (const int64_t dim : dims) count = CheckedProduct(count, size_t(dim ? dim : 1));
  return std::ranges::count(dims, 0) ? 0 : int64_t(count);
}

Ints BroadcastShape(const Ints& a, const Ints& b) {
  Ints shape = a.size() < b.size() ? b : a;
  const Ints& other = a.size() < b.size() ? a : b;
  for (size_t i = 0; i < other.size(); ++i) {
    int64_t& dim = shape[shape.size() - other.size() + i];
    if (dim == 1) dim = other[i];
    if (other[i] != 1 && other[i] != dim) {
      Fail("shapes ", ToString(a), " and ", ToString(b), " do not broadcast");
    }
  }
  return shape;
}

size_t AxisOf(Dims shape, int64_t axis) {
  const int64_t rank = int64_t(shape.size());
  if (axis < -rank || axis >= rank) Fail("shape ", ToString(shape), " has no axis ", axis);
  return size_t(axis < 0 ? axis + rank : axis);
}

Order PlainOrder(size_t rank) {
  Order order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

View View::Dense(size_t array, const Ints& shape, const Order& order) {
  CountOf(shape);
  View view{array, 0, shape, Ints(shape.size())};
  int64_t stride = 1;
  for (size_t i = order.size(); i-- > 0;) {
    view.strides[order[i]] = stride;
    stride *= shape[order[i]];
  }
  return view;
}

int64_t View::DistinctCount(size_t first) const {
  // Windows overlap, so there are no more than the span holds.
  double count = 1, span = 1;
  for (size_t axis = first; axis < rank(); ++axis) {
    if (dims[axis] == 0) return 0;
    if (!Moves(axis)) continue;
    count *= double(dims[axis]);
    span += double(dims[axis] - 1) * double(std::abs(strides[axis]));
  }
  return int64_t(std::min(count, span));
}

View View::Narrowed(size_t axis, int64_t start, int64_t count, int64_t step) const {
  View view = *this;
  view.dims[axis] = count;
  if (count > 0) view.offset += start * strides[axis];
  if (count > 1) view.strides[axis] *= step;
  return view;
}

View View::Permuted(const Order& order) const {
  View view = *this;
  for (size_t i = 0; i < order.size(); ++i) {
    view.dims[i] = dims[order[i]];
    view.strides[i] = strides[order[i]];
  }
  return view;
}

View View::WithAxis(size_t axis, int64_t size, int64_t stride) const {
  View view = *this;
  view.dims.insert(view.dims.begin() + ptrdiff_t(axis), size);
  view.strides.insert(view.strides.begin() + ptrdiff_t(axis), stride);
  return view;
}

View View::WithoutAxis(size_t axis) const {
  View view = *this;
  view.dims.erase(view.dims.begin() + ptrdiff_t(axis));
  view.strides.erase(view.strides.begin() + ptrdiff_t(axis));
  return view;
}

View View::Broadcast(const Ints& shape) const {
  View view = *this;
  view.dims = shape;
  view.strides.assign(shape.size(), 0);
  for (size_t axis = 0; axis < rank(); ++axis) {
    if (dims[axis] != 1) view.strides[shape.size() - rank() + axis] = strides[axis];
  }
  return view;
}

View View::WithoutRepeats() const {
  View view = *this;
  for (size_t axis = 0; axis < rank(); ++axis) {
    if (dims[axis] > 1 && strides[axis] == 0) view.dims[axis] = 1;
  }
  return view;
}

std::optional<View> View::Reshaped(const Ints& shape) const {
  View view{array, offset, shape, Ints(shape.size(), 0)};
  if (CountOf(shape) == 0) return view;
  // From the back, each new axis takes its share of a run of old axes that have no gaps.
  size_t old = rank();
  int64_t run = 1, stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    while (run % shape[axis] != 0) {
      if (dims[--old] == 1) continue;
      if (run == 1) stride = strides[old];
      if (strides[old] != stride * run) return std::nullopt;
      run *= dims[old];
    }
    view.strides[axis] = stride;
    stride *= shape[axis];
    run /= shape[axis];
  }
  return view;
}

Order MemoryOrder(std::span<const View> views) {
  const auto is_inside = [&](size_t a, size_t b) -> std::optional<bool> {
    for (const View& view : views) {
      if (!view.Moves(a) || !view.Moves(b)) continue;
      const int64_t first = std::abs(view.strides[a]), second = std::abs(view.strides[b]);
      if (first != second) return first < second;
    }
    return std::nullopt;
  };
  // An insertion sort, since this is not a total order.
  Order order;
  for (size_t axis = 0; axis < views[0].rank(); ++axis) {
    size_t place = order.size();
    for (size_t i = order.size(); i-- > 0;) {
      const std::optional<bool> inside = is_inside(order[i], axis);
      if (inside == false) break;
      if (inside) place = i;
    }
    order.insert(order.begin() + ptrdiff_t(place), axis);
  }
  return order;
}

}  // namespace ort_recurrent::program
