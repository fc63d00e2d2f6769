// Softmax and LogSoftmax along contiguous rows.
#pragma once

#include "kernels/functions-inl.h"
#include "kernels/reductions-inl.h"

namespace ort_recurrent::kernels {
namespace {

// A NaN need not win, since it reaches every result through the sum.
struct Peaking {
  static constexpr bool kCommutes = true;  // but for the sign of a zero, which no result keeps
  static constexpr float kNeutral = -INFINITY;
  static HWY_INLINE Floats Join(Floats a, Floats b) { return hn::Max(a, b); }
  static HWY_INLINE Floats Take(Floats total, Floats x, Floats) { return Join(total, x); }
};

// Returns each lane's sum of e^(x - peak) over a row, and stores the terms unless `out` is null.
HWY_INLINE Floats SumOfPowers(const float* in, size_t columns, float peak, float* out) {
  const Tag<float> d;
  const Floats top = hn::Set(d, peak);
  const size_t whole = columns / kLanes<float> * kLanes<float>;
  Floats total = hn::Zero(d);
  for (size_t column = 0; column < whole;) {
    Floats chain = hn::Zero(d);
    for (const size_t end = Least(whole, column + kChainLength * kLanes<float>); column < end;
         column += kLanes<float>) {
      const Floats power = ExpOfNegative(hn::Sub(hn::LoadU(d, in + column), top));
      if (out) hn::StoreU(power, d, out + column);
      chain = hn::Add(chain, power);
    }
    total = hn::Add(total, chain);
  }
  if (const FirstLanes rest{columns - whole}; rest.count) {
    const Floats x = hn::LoadNOr(top, d, in + whole, rest.count);
    const Floats power = ExpOfNegative(hn::Sub(x, top));
    if (out) rest.Store(power, out + whole);
    total = hn::Add(total, hn::IfThenElseZero(hn::FirstN(d, rest.count), power));
  }
  return total;
}

template <class Function>
HWY_INLINE void MapRow(const float* in, size_t columns, float* out, Function function) {
  size_t column = 0;
  for (const WholeVectors all; column + kLanes<float> <= columns; column += kLanes<float>)
    all.Store(function(all(in + column)), out + column);
  if (const FirstLanes rest{columns - column}; rest.count)
    rest.Store(function(rest(in + column)), out + column);
}

// If kMostColumns is not 0, the powers wait on the stack. Short rows would overlap in the result's
// vectors, and each load would wait for the store before it.
template <bool kLogarithm, size_t kMostColumns = 0>
HWY_INLINE void SoftmaxOfEach(const RowReduction s, Operands operands) {
  const Tag<float> d;
  // Short rows take each pass together, since one alone would mostly wait.
  constexpr size_t kFloatsAtOnce = 2048;
  const size_t at_once = Least(kLanes<float>, CeilDiv(kFloatsAtOnce, s.columns));
  HWY_ALIGN float peaks[kLanes<float>], totals[kLanes<float>];
  HWY_ALIGN float short_rows[kLanes<float> * kMostColumns + 1];
  hn::Store(Splat<Floats>(1), d, totals);
  for (size_t first = 0; first < s.rows; first += at_once) {
    const size_t rows = Least(at_once, s.rows - first);
    const auto in = [&](size_t row) {
      return static_cast<const float*>(operands[1]) + ptrdiff_t(first + row) * s.in_stride;
    };
    const auto out = [&](size_t row) {
      return static_cast<float*>(operands[0]) + ptrdiff_t(first + row) * s.out_stride;
    };
    const auto powers = [&](size_t row) {
      return kMostColumns ? short_rows + row * kMostColumns : out(row);
    };
    JoinRows<Peaking>(rows, peaks, [&](size_t row) __attribute__((always_inline)) {
      return LaneTotalsOf<Peaking>(in(row), s.columns);
    });
    JoinRows<Summing>(rows, totals, [&](size_t row) __attribute__((always_inline)) {
      return SumOfPowers(in(row), s.columns, peaks[row], kLogarithm ? nullptr : powers(row));
    });
    const Floats sums = hn::Load(d, totals);
    hn::Store(kLogarithm ? Log(sums) : hn::Div(Splat<Floats>(1), sums), d, totals);
    for (size_t row = 0; row < rows; ++row) {
      if constexpr (kLogarithm) {
        const Floats peak = hn::Set(d, peaks[row]), total = hn::Set(d, totals[row]);
        MapRow(in(row), s.columns, out(row),
               [&](Floats x) { return hn::Sub(hn::Sub(x, peak), total); });
      } else {
        const Floats share = hn::Set(d, totals[row]);
        MapRow(powers(row), s.columns, out(row), [&](Floats x) { return hn::Mul(x, share); });
      }
    }
  }
}

template <bool kLogarithm>
void SoftmaxRows(const RowReduction& given, Operands operands) {
  const RowReduction s = given;  // a copy, which the stores cannot alias
  // The compiler drops the loops of a row whose count of whole vectors it knows.
  if constexpr (!kLogarithm) {
    constexpr size_t kL = kLanes<float>;
    if (s.columns < kL) return SoftmaxOfEach<false, kL>(s, operands);
    if (s.columns < 2 * kL) return SoftmaxOfEach<false, 2 * kL>(s, operands);
  }
  SoftmaxOfEach<kLogarithm>(s, operands);
}

}  // namespace
}  // namespace ort_recurrent::kernels
