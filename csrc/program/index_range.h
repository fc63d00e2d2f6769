// Finds the entries of an arithmetic progression that fall on an axis.
#pragma once

#include <algorithm>

#include "program/size.h"

namespace ort_recurrent::program {

struct IndexRange {
  Size begin, end;

  Size count() const { return end - begin; }
};

template <class Int>
Int FloorDiv(const Int& a, const Int& b) {
  if ((a < 0) == (b < 0)) return a / b;
  return a % b == 0 ? a / b : a / b - 1;
}

// Returns the i below `count` for which start + i * step is in [0, size). `step` is not 0.
inline IndexRange IndicesInside(const Size& start, const Size& step, const Size& count,
                                const Size& size) {
  if (step < 0) return IndicesInside(size - 1 - start, -step, count, size);
  const Size begin = start >= 0 ? 0 : std::min(DividedUp(-start, step), count);
  if (start + (count - 1) * step < size) return {begin, count};
  return {begin, start >= size ? begin : std::max(DividedUp(size - start, step), begin)};
}

}  // namespace ort_recurrent::program
