// A depthwise convolution with its channels in the lanes. The rows are positions that all have the
// same weights, so several share each weight, and neighbours share what they read.
#pragma once

#include "kernels/arrays.h"
#include "kernels/product-inl.h"

namespace ort_recurrent::kernels {
namespace {

class DepthwiseWalk {
 public:
  DepthwiseWalk(const Stencil& stencil, Operands operands)
      : s_(stencil),
        out_(static_cast<float*>(operands[0])),
        x_(static_cast<const float*>(operands[1])),
        weights_(static_cast<const float*>(operands[2])),
        bias_(static_cast<const float*>(operands[3])) {}

  template <size_t kRows = 8>
  HWY_INLINE void Run(size_t row = 0) const {
    const size_t whole = s_.columns / kLanes<float> * kLanes<float>;
    for (; row + kRows <= s_.rows; row += kRows) {
      for (size_t column = 0; column < whole; column += kLanes<float>)
        Rows<kRows>(ptrdiff_t(row), column, WholeVectors());
      if (whole < s_.columns) Rows<kRows>(ptrdiff_t(row), whole, FirstLanes{s_.columns - whole});
    }
    if constexpr (kRows > 1) Run<kRows / 2>(row);
  }

 private:
  // Adds some taps to each sum, in order. With more than one, a row's second is the next's first.
  template <size_t kTaps, size_t kRows, class Lanes>
  HWY_INLINE void AddTaps(Floats (&sums)[kRows], const float* x, const float* weights,
                          Lanes load) const {
    Floats factors[kTaps];
    ORT_RECURRENT_UNROLL
    for (size_t tap = 0; tap < kTaps; ++tap)
      factors[tap] = WholeVectors()(weights + ptrdiff_t(tap) * s_.inner.weight_stride);
    ORT_RECURRENT_UNROLL
    for (size_t place = 0; place < kRows + kTaps - 1; ++place) {
      Floats value = load(x + ptrdiff_t(place) * s_.x_stride);
      if constexpr (kTaps > 1) KeepInRegister(value);
      ORT_RECURRENT_UNROLL
      for (size_t tap = 0; tap < kTaps; ++tap) {
        if (tap <= place && place - tap < kRows)
          sums[place - tap] = hn::MulAdd(value, factors[tap], sums[place - tap]);
      }
    }
  }

  template <size_t kRows, class Lanes>
  HWY_INLINE void Rows(ptrdiff_t row, size_t column, Lanes lanes) const {
    Floats sums[kRows];
    ORT_RECURRENT_UNROLL
    for (size_t r = 0; r < kRows; ++r) sums[r] = WholeVectors()(bias_ + column);
    const size_t overlapping = kRows > 1 && s_.x_stride == s_.inner.x_stride ? s_.inner.count : 0;
    for (ptrdiff_t outer = 0; outer < ptrdiff_t(s_.outer.count); ++outer) {
      const float* const x = x_ + row * s_.x_stride + outer * s_.outer.x_stride + column;
      const float* const weights = weights_ + outer * s_.outer.weight_stride + column;
      size_t tap = 0;
      const auto add_taps = [&]<size_t kTaps>(size_t end) __attribute__((always_inline)) {
        for (; tap + kTaps <= end; tap += kTaps) {
          AddTaps<kTaps>(sums, x + ptrdiff_t(tap) * s_.inner.x_stride,
                         weights + ptrdiff_t(tap) * s_.inner.weight_stride, lanes);
        }
      };
      if constexpr (kRows > 1) {
        add_taps.template operator()<5>(overlapping);
        add_taps.template operator()<3>(overlapping);
      }
      add_taps.template operator()<1>(s_.inner.count);
    }
    ApplyEpilogue(s_.epilogue, [&](auto apply) __attribute__((always_inline)) {
      ORT_RECURRENT_UNROLL
      for (size_t r = 0; r < kRows; ++r) sums[r] = apply(sums[r]);
    });
    ORT_RECURRENT_UNROLL
    for (size_t r = 0; r < kRows; ++r)
      lanes.Store(sums[r], out_ + (row + ptrdiff_t(r)) * s_.out_stride + column);
  }

  const Stencil s_;  // a copy, which the stores cannot alias
  float* const out_;
  const float *const x_, *const weights_, *const bias_;
};

void Depthwise(const Stencil& stencil, Operands operands) {
  DepthwiseWalk(stencil, operands).Run();
}

}  // namespace
}  // namespace ort_recurrent::kernels
