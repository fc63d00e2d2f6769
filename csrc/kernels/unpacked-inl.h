// Weights as models store them, one output column after another: packing them into a panel, and
// multiplying by them where they lie.
#pragma once

#include "kernels/product-inl.h"
#include "kernels/transpose-inl.h"

namespace ort_recurrent::kernels {
namespace {

// Columns are `stride` apart.
template <class T>
void PackPanel(const T* weights, size_t columns, size_t stride, size_t depth, T* panel) {
  size_t k = 0;
  if constexpr (sizeof(T) == 4) {
    for (; columns == kLanes<T> && k + 4 <= depth; k += 4) {
      Vec<T> v[4];
      ORT_RECURRENT_UNROLL
      for (size_t i = 0; i < 4; ++i)
        v[i] = LoadEveryFourthColumn(Tag<T>(), weights + i * stride + k, ptrdiff_t(stride));
      TransposeBlocks(v);
      ORT_RECURRENT_UNROLL
      for (size_t i = 0; i < 4; ++i) hn::Store(v[i], Tag<T>(), panel + (k + i) * kLanes<T>);
    }
  }
  for (; k < depth; ++k) {
    hn::Store(hn::Zero(Tag<T>()), Tag<T>(), panel + k * kLanes<T>);
    for (size_t c = 0; c < columns; ++c) panel[k * kLanes<T> + c] = weights[c * stride + k];
  }
}

// Adds halves until `kCount` lanes are left. Rotating `v` only rotates the result.
template <size_t kCount, class V>
HWY_INLINE auto SumTo(V v) {
  if constexpr (hn::MaxLanes(hn::DFromV<V>()) == kCount) {
    return v;
  } else {
    const hn::Half<hn::DFromV<V>> half;
    return SumTo<kCount>(hn::Add(hn::LowerHalf(half, v), hn::UpperHalf(half, v)));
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
  // Loads that straddle cache lines are slow, so a short first one aligns the rest. That only
  // rotates the lanes, and so the result does not depend on where the weights lie.
  const size_t skew = reinterpret_cast<uintptr_t>(weights) / sizeof(T) % kLanes<T>;
  if (skew && depth % kLanes<T> == 0 && depth >= 6 * kLanes<T>) {
    add(0, [&](const T* p) { return hn::SlideUpLanes(d, hn::LoadU(d, p), skew); });
    k = kLanes<T> - skew;
  }
  for (; k + kLanes<T> <= depth; k += kLanes<T>)
    add(k, [&](const T* p) { return hn::LoadU(d, p); });
  if (k < depth) add(k, [&](const T* p) { return hn::LoadN(d, p, depth - k); });
  if constexpr (kColumns == 4 && sizeof(T) == 4) {
    const hn::FixedTag<T, 4> four;
    hn::Vec<decltype(four)> v[4] = {SumTo<4>(sums[0]), SumTo<4>(sums[1]), SumTo<4>(sums[2]),
                                    SumTo<4>(sums[3])};
    TransposeBlocks(v);
    const auto total = hn::Add(hn::Add(v[0], v[2]), hn::Add(v[1], v[3]));
    hn::StoreU(hn::Add(total, bias ? hn::LoadU(four, bias) : hn::Zero(four)), four, out);
  } else {
    for (size_t c = 0; c < kColumns; ++c) {
      out[c] = hn::GetLane(SumTo<1>(sums[c])) + (bias ? bias[c] : 0);
    }
  }
}

template <class T>
void MultiplyUnpacked(const Product<T>& p) {
  if (p.row_count > 2) {
    return MultiplyThroughStack(p, 0, [&](const std::byte* at, size_t begin, size_t depth, T* out) {
      const auto& panel = *reinterpret_cast<const UnpackedPanel*>(at);
      PackPanel(static_cast<const T*>(panel.weights) + begin, panel.columns, p.depth, depth, out);
    });
  }
  for (size_t i = 0; i < p.panel_count; ++i) {
    const size_t s = p.backwards ? p.panel_count - 1 - i : i;
    const auto& panel = *reinterpret_cast<const UnpackedPanel*>(p.panels + s * p.panel_bytes);
    const T* weights = static_cast<const T*>(panel.weights);
    for (size_t r = 0; r < p.row_count; ++r) {
      const T* row = static_cast<const T*>(p.rows[r]);
      T* out = p.out + r * p.out_stride + s * kLanes<T>;
      hn::StoreU(hn::Zero(Tag<T>()), Tag<T>(), out);
      const auto bias = [&](size_t c) { return p.bias ? p.bias + s * kLanes<T> + c : nullptr; };
      size_t c = 0;
      for (; c + 4 <= panel.columns; c += 4) {
        DotColumns<T, 4>(row, weights + c * p.depth, p.depth, bias(c), out + c);
      }
      for (; c < panel.columns; ++c) {
        DotColumns<T, 1>(row, weights + c * p.depth, p.depth, bias(c), out + c);
      }
    }
  }
}

}  // namespace
}  // namespace ort_recurrent::kernels
