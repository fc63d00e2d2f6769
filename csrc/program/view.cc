#include "program/view.h"

#include <algorithm>
#include <numeric>

namespace ort_recurrent::program {

namespace {

template <class Int>
Int CountElements(std::span<const Int> dims) {
  Int count = 1;
  bool is_empty = false;
  for (const Int& dim : dims) {
    if (dim == 0) {
      is_empty = true;
    } else {
      count = CheckedCount(count, dim);
    }
  }
  return is_empty ? 0 : count;
}

}  // namespace

int64_t CountOf(Dims dims) { return CountElements(dims); }
Size CountOf(SizeSpan dims) { return CountElements(dims); }

Sizes BroadcastShape(const Sizes& a, const Sizes& b) {
  Sizes shape = a.size() < b.size() ? b : a;
  const Sizes& other = a.size() < b.size() ? a : b;
  for (size_t i = 0; i < other.size(); ++i) {
    Size& dim = shape[shape.size() - other.size() + i];
    if (dim == 1) dim = other[i];
    if (other[i] != 1 && other[i] != dim) {
      Fail("shapes ", ToString(a), " and ", ToString(b), " do not broadcast");
    }
  }
  return shape;
}

Order PlainOrder(size_t rank) {
  Order order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

View View::Dense(size_t array, const Sizes& shape, const Order& order) {
  CountOf(shape);
  View view{array, 0, shape, Sizes(shape.size())};
  Size stride = 1;
  for (size_t i = order.size(); i-- > 0;) {
    view.strides[order[i]] = stride;
    stride *= shape[order[i]];
  }
  return view;
}

Size View::DistinctCount() const {
  Size count = 1;
  for (size_t axis = 0; axis < rank(); ++axis) {
    if (dims[axis] == 0) return 0;
    if (Moves(axis)) count = CheckedCount(count, dims[axis]);
  }
  return count;
}

int64_t View::SampleReach(size_t first) const {
  double count = 1, span = 1;
  for (size_t axis = first; axis < rank(); ++axis) {
    if (dims[axis].sample() == 0) return 0;
    if (!MovesInSample(axis)) continue;
    count *= double(dims[axis].sample());
    span += double(dims[axis].sample() - 1) * double(std::abs(strides[axis].sample()));
  }
  return int64_t(std::min(count, span));
}

View View::Hull(size_t first) const {
  View hull = *this;
  Size span = 1;
  for (size_t axis = rank(); axis-- > first;) {
    const Size reach = (dims[axis] - 1) * strides[axis];
    hull.offset += Lesser(reach, 0);
    span += Abs(reach);
    hull = hull.WithoutAxis(axis);
  }
  return hull.WithAxis(first, span, 1);
}

View View::Narrowed(size_t axis, const Size& start, const Size& count, const Size& step) const {
  View view = *this;
  view.dims[axis] = count;
  if (!count.IsAlways(0)) view.offset += start * strides[axis];
  if (!step.IsAlways(1) && count > 1) view.strides[axis] *= step;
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

View View::WithAxis(size_t axis, const Size& size, const Size& stride) const {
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

View View::Broadcast(const Sizes& shape) const {
  View view = *this;
  view.dims = shape;
  view.strides = Sizes(shape.size());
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

std::optional<View> View::Reshaped(const Sizes& shape) const {
  View view{array, offset, shape, Sizes(shape.size(), 0)};
  if (CountOf(shape) == 0) return view;
  // From the back, each new axis takes its share of a run of old axes that have no gaps.
  size_t old = rank();
  Size run = 1, stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    while (run < shape[axis] || run % shape[axis] != 0) {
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

bool IsSamePlace(const View& a, const View& b) {
  if (a.array != b.array || a.offset != b.offset || a.dims != b.dims) return false;
  for (size_t axis = 0; axis < a.rank(); ++axis) {
    if (a.dims[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

Order MemoryOrder(std::span<const View> views) {
  const auto is_inside = [&](size_t a, size_t b) -> std::optional<bool> {
    for (const View& view : views) {
      if (!view.Moves(a) || !view.Moves(b)) continue;
      const Size first = Abs(view.strides[a]), second = Abs(view.strides[b]);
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

Order OrderEndingIn(const View& view, size_t axis) {
  Order order = MemoryOrder({&view, 1});
  order.remove(axis);
  order.push_back(axis);
  return order;
}

}  // namespace ort_recurrent::program
