// Finds the entries of an arithmetic progression that fall on an axis. `Int` is int64_t or Size.
#pragma once

#include <algorithm>

namespace ort_recurrent::program {

template <class Int>
struct IndexRange {
  Int begin, end;

  Int count() const { return end - begin; }
};

template <class Int>
Int FloorDiv(const Int& a, const Int& b) {
  if ((a < 0) == (b < 0)) return a / b;
  return a % b == 0 ? a / b : a / b - 1;
}

// Returns the i below `count` for which start + i * step is in [0, size). `step` is not 0.
template <class Int>
IndexRange<Int> IndicesInside(const Int& start, const Int& step, const Int& count,
                              const Int& size) {
  if (step < 0) return IndicesInside<Int>(size - 1 - start, -step, count, size);
  const Int begin = start >= 0 ? 0 : std::min<Int>((step - 1 - start) / step, count);
  if (start + (count - 1) * step < size) return {begin, count};
  return {begin, start >= size ? begin : std::max<Int>((size - start + step - 1) / step, begin)};
}

}  // namespace ort_recurrent::program
