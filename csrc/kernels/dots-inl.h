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

// Returns a vector of products. `offset` takes the number of one, and a stride.
template <bool kSharesA, class Offset>
HWY_INLINE Vec<float> VectorOfDots(const Dots& dots, const float* a, const float* b,
                                   Offset offset) {
  constexpr size_t kL = kLanes<float>;
  Vec<float> sums[kL];
  ORT_RECURRENT_UNROLL
  for (size_t i = 0; i < kL; ++i) sums[i] = hn::Zero(Tag<float>());
  const auto add = [&](size_t k, auto load) __attribute__((always_inline)) {
    const Vec<float> first = load(a + k);
    ORT_RECURRENT_UNROLL
    for (size_t i = 0; i < kL; ++i) {
      const Vec<float> own = kSharesA ? first : load(a + k + offset(i, dots.a_stride));
      sums[i] = hn::MulAdd(own, load(b + k + offset(i, dots.b_stride)), sums[i]);
    }
  };
  size_t k = 0;
  for (; k + kL <= dots.depth; k += kL) add(k, WholeVectors());
  if (k < dots.depth) add(k, FirstLanes{dots.depth - k});
  return SumsOfLanes<kL>(sums);
}

void MultiplyAlongDepth(const Dots& given, Operands operands) {
  const Dots dots = given;  // a copy, which the stores cannot alias
  constexpr size_t kL = kLanes<float>;
  const size_t count = Least(kL, dots.count);
  const auto in_turn = [](size_t i, ptrdiff_t stride) { return ptrdiff_t(i) * stride; };
  const auto up_to_last = [&](size_t i, ptrdiff_t stride) {
    return in_turn(Least(i, count - 1), stride);
  };
  for (size_t next = 0; next < dots.count; next += kL) {
    // The last vector steps back, and computes some products again.
    const ptrdiff_t first = ptrdiff_t(Least(next, dots.count - count));
    const float* const a = static_cast<const float*>(operands[1]) + first * dots.a_stride;
    const float* const b = static_cast<const float*>(operands[2]) + first * dots.b_stride;
    const Vec<float> results = count == kL && dots.a_stride == 0
                                   ? VectorOfDots<true>(dots, a, b, in_turn)
                                   : VectorOfDots<false>(dots, a, b, up_to_last);
    float* const out = static_cast<float*>(operands[0]) + first * dots.out_stride;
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
