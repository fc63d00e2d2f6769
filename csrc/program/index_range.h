// Finds the entries of an arithmetic progression that fall on an axis.
#pragma once

#include <algorithm>
#include <cstdint>

namespace ort_recurrent::program {

struct IndexRange {
  int64_t begin, end;

  int64_t count() const { return end - begin; }
};

constexpr int64_t FloorDiv(int64_t a, int64_t b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

// Returns the i below `count` for which start + i * step is in [0, size). `step` is not 0.
inline IndexRange IndicesInside(int64_t start, int64_t step, int64_t count, int64_t size) {
  if (step < 0) return IndicesInside(size - 1 - start, -step, count, size);
  const int64_t begin = std::clamp<int64_t>(-FloorDiv(start, step), 0, count);
  return {begin, std::clamp<int64_t>(FloorDiv(size - 1 - start, step) + 1, begin, count)};
}

}  // namespace ort_recurrent::program
