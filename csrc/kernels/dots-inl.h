// Products with the depth in the lanes, for a matrix of too few rows or columns to fill them.
#pragma once

#include "kernels/arrays.h"
#include "kernels/vector-inl.h"

namespace ort_recurrent::kernels {
namespace {

// Lane i of the result is the sum of the lanes of vector i, always taken in the same order.
template <size_t kCount>
HWY_INLINE Vec<float> SumsOfLanes(const Vec<float>* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    const Tag<float> d;
    const Vec<float> low = SumsOfLanes<kCount / 2>(vectors);
    const Vec<float> high = SumsOfLanes<kCount / 2>(vectors + kCount / 2);
    return hn::Add(hn::ConcatEven(d, high, low), hn::ConcatOdd(d, high, low));
  }
}

void MultiplyAlongDepth(const Dots& given, Operands operands) {
  const Dots dots = given;  // a copy, which the stores cannot alias
  constexpr size_t kL = kLanes<float>, kSideBySide = 4;
  const size_t whole = dots.depth / kL * kL;
  for (size_t first = 0; first < dots.count; first += kL) {
    const size_t count = Least(kL, dots.count - first);
    Vec<float> sums[kL];
    ORT_RECURRENT_UNROLL
    for (size_t group = 0; group < kL; group += kSideBySide) {
      const float *a[kSideBySide], *b[kSideBySide];
      ORT_RECURRENT_UNROLL
      for (size_t i = 0; i < kSideBySide; ++i) {
        // Past the end, the last is computed again.
        const ptrdiff_t index = ptrdiff_t(first + Least(group + i, count - 1));
        a[i] = static_cast<const float*>(operands[1]) + index * dots.a_stride;
        b[i] = static_cast<const float*>(operands[2]) + index * dots.b_stride;
        sums[group + i] = hn::Zero(Tag<float>());
      }
      if (group >= count) continue;
      const auto add = [&](size_t k, auto load) __attribute__((always_inline)) {
        ORT_RECURRENT_UNROLL
        for (size_t i = 0; i < kSideBySide; ++i)
          sums[group + i] = hn::MulAdd(load(a[i] + k), load(b[i] + k), sums[group + i]);
      };
      for (size_t k = 0; k < whole; k += kL) add(k, WholeVectors());
      if (whole < dots.depth) add(whole, FirstLanes{dots.depth - whole});
    }
    const Vec<float> results = SumsOfLanes<kL>(sums);
    float* const out = static_cast<float*>(operands[0]) + ptrdiff_t(first) * dots.out_stride;
    if (dots.out_stride == 1) {
      StoreFirst(results, out, count);
    } else {
      HWY_ALIGN float each[kL];
      hn::Store(results, Tag<float>(), each);
      for (size_t i = 0; i < count; ++i) out[ptrdiff_t(i) * dots.out_stride] = each[i];
    }
  }
}

}  // namespace
}  // namespace ort_recurrent::kernels
