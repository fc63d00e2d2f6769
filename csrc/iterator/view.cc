#include "iterator/view.h"

#include <algorithm>

namespace ort_recurrent::iterator {

int64_t CountOf(Dims dims) {
  size_t count = 1;
  for (const int64_t dim : dims) count = CheckedProduct(count, size_t(dim ? dim : 1));
  return std::ranges::count(dims, 0) ? 0 : int64_t(count);
}

Ints ContiguousStrides(const Ints& dims) {
  CountOf(dims);
  Ints strides(dims.size(), 1);
  for (size_t i = dims.size(); i-- > 1;) strides[i - 1] = strides[i] * dims[i];
  return strides;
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

bool View::IsContiguous() const {
  const Ints wanted = ContiguousStrides(dims);
  for (size_t i = 0; i < dims.size(); ++i) {
    if (dims[i] != 1 && strides[i] != wanted[i]) return false;
  }
  return true;
}

size_t View::AxisAt(int64_t axis) const {
  const int64_t count = int64_t(rank());
  if (axis < -count || axis >= count) Fail("shape ", ToString(Shape()), " has no axis ", axis);
  return size_t(1 + (axis < 0 ? axis + count : axis));
}

View View::Narrowed(size_t at, int64_t start, int64_t count, int64_t step) const {
  View view = *this;
  view.dims[at] = count;
  if (count > 0) view.address.offset += start * strides[at];
  if (count > 1) view.strides[at] *= step;
  return view;
}

View View::Permuted(const std::vector<size_t>& order) const {
  View view = *this;
  for (size_t i = 0; i < order.size(); ++i) {
    view.dims[i] = dims[order[i]];
    view.strides[i] = strides[order[i]];
  }
  return view;
}

View View::WithAxis(size_t at) const {
  View view = *this;
  view.dims.insert(view.dims.begin() + ptrdiff_t(at), 1);
  view.strides.insert(view.strides.begin() + ptrdiff_t(at), 0);
  return view;
}

View View::WithoutAxis(size_t at) const {
  if (dims[at] != 1) Fail("axis ", at - 1, " of shape ", ToString(Shape()), " is not of size 1");
  View view = *this;
  view.dims.erase(view.dims.begin() + ptrdiff_t(at));
  view.strides.erase(view.strides.begin() + ptrdiff_t(at));
  return view;
}

View View::Broadcast(const Ints& target) const {
  View view = *this;
  while (view.dims.size() < target.size()) view = view.WithAxis(1);
  for (size_t i = 0; i < target.size(); ++i) {
    if (view.dims[i] == 1) view.strides[i] = 0;
  }
  view.dims = target;
  return view;
}

std::optional<View> View::Reshaped(const Ints& shape) const {
  View view = *this;
  view.dims.resize(1);
  view.dims.insert(view.dims.end(), shape.begin(), shape.end());
  view.strides.resize(1);
  view.strides.resize(view.dims.size(), 0);
  if (CountOf(shape) == 0) return view;
  // From the back, each new axis takes its share of a run of old axes that have no gaps.
  size_t old = dims.size() - 1;
  int64_t run = 1, stride = 1;
  for (size_t i = view.dims.size(); i-- > 1;) {
    for (; run % view.dims[i] != 0; --old) {
      if (dims[old] == 1) continue;
      if (run == 1) stride = strides[old];
      if (strides[old] != stride * run) return std::nullopt;
      run *= dims[old];
    }
    view.strides[i] = stride;
    stride *= view.dims[i];
    run /= view.dims[i];
  }
  return view;
}

View View::ForStep() const {
  if (stage != Stage::kChunk) return *this;
  View view = *this;
  view.address.step_stride = strides[0];
  view.dims[0] = 1;
  view.stage = Stage::kStep;
  return view;
}

}  // namespace ort_recurrent::iterator
