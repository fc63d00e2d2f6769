// Weights as models store them, one output column after another: packing them into a strip, and
// multiplying by them where they lie.
#pragma once

#include "kernels/vector-inl.h"

namespace ort_recurrent::kernels {
namespace {

template <class T>
void PackStrip(const T* weights, size_t columns, size_t depth, T* strip) {
  size_t k = 0;
  if constexpr (sizeof(T) == 4) {
    // Transposes 4 x 4 blocks.
    const hn::Full128<T> d;
    const hn::Full128<uint64_t> pairs;
    for (; k + 4 <= depth; k += 4) {
      for (size_t c = 0; c < kLanes<T>; c += 4) {
        const auto load = [&](size_t column) {
          return column < columns ? hn::LoadU(d, weights + column * depth + k) : hn::Zero(d);
        };
        const auto store = [&](size_t at, auto first, auto second) {
          const auto a = hn::BitCast(pairs, first), b = hn::BitCast(pairs, second);
          hn::Store(hn::BitCast(d, hn::InterleaveLower(pairs, a, b)), d, strip + at);
          hn::Store(hn::BitCast(d, hn::InterleaveUpper(pairs, a, b)), d, strip + at + kLanes<T>);
        };
        const auto w0 = load(c), w1 = load(c + 1), w2 = load(c + 2), w3 = load(c + 3);
        store(k * kLanes<T> + c, hn::InterleaveLower(d, w0, w1), hn::InterleaveLower(d, w2, w3));
        store((k + 2) * kLanes<T> + c, hn::InterleaveUpper(d, w0, w1),
              hn::InterleaveUpper(d, w2, w3));
      }
    }
  }
  for (; k < depth; ++k) {
    for (size_t c = 0; c < kLanes<T>; ++c) {
      strip[k * kLanes<T> + c] = c < columns ? weights[c * depth + k] : T{0};
    }
  }
}

template <class T, size_t kColumns>
HWY_INLINE void DotColumns(const T* row, const T* weights, size_t depth, const T* bias, T* out) {
  const Tag<T> d;
  Vec<T> sums[kColumns];
  ORT_RECURRENT_UNROLL
  for (size_t c = 0; c < kColumns; ++c) sums[c] = hn::Zero(d);
  const auto add = [&](size_t k, auto load) __attribute__((always_inline)) {
    const Vec<T> x = load(row + k);
    ORT_RECURRENT_UNROLL
    for (size_t c = 0; c < kColumns; ++c) {
      sums[c] = hn::MulAdd(x, load(weights + c * depth + k), sums[c]);
    }
  };
  size_t k = 0;
  for (; k + kLanes<T> <= depth; k += kLanes<T>)
    add(k, [&](const T* p) { return hn::LoadU(d, p); });
  if (k < depth) add(k, [&](const T* p) { return hn::LoadN(d, p, depth - k); });
  ORT_RECURRENT_UNROLL
  for (size_t c = 0; c < kColumns; ++c) out[c] = hn::ReduceSum(d, sums[c]) + (bias ? bias[c] : 0);
}

template <class T>
void MultiplyUnpacked(const Product<T>& p) {
  for (size_t i = 0; i < p.strip_count; ++i) {
    const size_t s = p.backwards ? p.strip_count - 1 - i : i;
    const auto& strip = *reinterpret_cast<const UnpackedStrip*>(p.strips + s * p.strip_bytes);
    const T* weights = static_cast<const T*>(strip.weights);
    for (size_t r = 0; r < p.row_count; ++r) {
      const T* row = static_cast<const T*>(p.rows[r]);
      T* out = p.out + r * p.out_stride + s * kLanes<T>;
      hn::StoreU(hn::Zero(Tag<T>()), Tag<T>(), out);
      const auto bias = [&](size_t c) { return p.bias ? p.bias + s * kLanes<T> + c : nullptr; };
      size_t c = 0;
      for (; c + 4 <= strip.columns; c += 4) {
        DotColumns<T, 4>(row, weights + c * p.depth, p.depth, bias(c), out + c);
      }
      for (; c < strip.columns; ++c) {
        DotColumns<T, 1>(row, weights + c * p.depth, p.depth, bias(c), out + c);
      }
    }
  }
}

}  // namespace
}  // namespace ort_recurrent::kernels
