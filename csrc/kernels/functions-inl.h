// Sine, cosine, powers and the like, on one vector. Unusual lanes go to the C library, and only
// those do, so that no result depends on its neighbours.
#pragma once

#include "kernels/activations-inl.h"

namespace ort_recurrent::kernels {
namespace {

// The highest power's coefficient comes first.
template <class V, class... Rest>
HWY_INLINE V Polynomial(V x, double highest, Rest... rest) {
  V sum = Splat<V>(highest);
  ((sum = hn::MulAdd(sum, x, Splat<V>(rest))), ...);
  return sum;
}

// For x <= 0, by the Taylor series, which spares a division.
HWY_INLINE Floats ExpOfNegative(Floats x) {
  // The power is raised, so that only the last product can be subnormal. At the bound it is 0.
  constexpr int kRaised = 24;
  constexpr double k = 1.0 / (1 << kRaised);
  const auto [power, rest] = ReduceExp<1, kRaised>(AtLeast(x, Splat<Floats>(-104.6)));
  return hn::Mul(power, Polynomial(rest, k / 720, k / 120, k / 24, k / 6, k / 2, k, k));
}

// log(1 + x) for x from 0 to 1, within 1e-8, and with relative accuracy near 0.
HWY_INLINE Floats LogOfOneMore(Floats x) {
  const Floats rest = Polynomial(x, 0.00434048948, -0.0257462302, 0.0717318889, -0.130721213,
                                 0.188034643, -0.247574079, 0.333070522, -0.499988833);
  return hn::MulAdd(hn::Mul(x, x), rest, x);
}

// For whole numbers of any size.
HWY_INLINE auto IsOdd(Floats whole) {
  const Floats half = hn::Mul(whole, Splat<Floats>(0.5));
  return hn::Lt(hn::Floor(half), half);
}

HWY_INLINE Doubles LowerDoubles(Floats x) { return hn::PromoteLowerTo(Tag<double>(), x); }
HWY_INLINE Doubles UpperDoubles(Floats x) { return hn::PromoteUpperTo(Tag<double>(), x); }

HWY_INLINE Floats JoinedFloats(Doubles lower, Doubles upper) {
  const hn::Half<Tag<float>> half;
  return hn::Combine(Tag<float>(), hn::DemoteTo(half, upper), hn::DemoteTo(half, lower));
}

// x = quarters pi / 2 + rest. Doubles keep the rest accurate where it nearly cancels.
struct QuarterTurns {
  static constexpr double kLargest = 0x1p23;

  HWY_INLINE explicit QuarterTurns(Doubles x) {
    // The head is short enough for its product with the quarters to be exact.
    constexpr double kHead = 0x1.921fb54p0, kTail = 0x1.10b4611a62633p-30;
    const Doubles rounder = Splat<Doubles>(0x1.8p52);
    quarters = hn::Sub(hn::MulAdd(x, Splat<Doubles>(1 / (kHead + kTail)), rounder), rounder);
    rest = hn::NegMulAdd(quarters, Splat<Doubles>(kTail),
                         hn::NegMulAdd(quarters, Splat<Doubles>(kHead), x));
  }

  Doubles quarters, rest;
};

// The sine of x, or that of a quarter turn more, from the Taylor series on [-pi / 4, pi / 4].
template <bool kCosine>
HWY_INLINE Floats Sine(Floats x) {
  const Tag<float> d;
  const Tag<int32_t> integers;
  const Floats size = hn::Abs(x);
  const QuarterTurns lower(LowerDoubles(size)), upper(UpperDoubles(size));
  const Floats rest = JoinedFloats(lower.rest, upper.rest), square = hn::Mul(rest, rest);
  const auto quarters =
      hn::Add(hn::ConvertTo(integers, JoinedFloats(lower.quarters, upper.quarters)),
              hn::Set(integers, kCosine));
  const Floats odd = Polynomial(square, 1.0 / 362880, -1.0 / 5040, 1.0 / 120, -1.0 / 6);
  const Floats sine = hn::MulAdd(hn::Mul(rest, square), odd, rest);
  const Floats cosine =
      Polynomial(square, -1.0 / 3628800, 1.0 / 40320, -1.0 / 720, 1.0 / 24, -0.5, 1.0);
  const auto is_cosine = hn::RebindMask(d, hn::TestBit(quarters, hn::Set(integers, 1)));
  Floats sign = hn::BitCast(d, hn::ShiftLeft<30>(quarters));
  if constexpr (!kCosine) sign = hn::Xor(sign, x);
  const Floats result =
      hn::Xor(hn::IfThenElse(is_cosine, cosine, sine), hn::And(sign, hn::SignBit(d)));
  const auto is_usual = hn::Lt(size, Splat<Floats>(QuarterTurns::kLargest));
  if (HWY_LIKELY(hn::AllTrue(d, is_usual))) return result;
  const auto exact = [](float each, float) { return kCosine ? cosf(each) : sinf(each); };
  return hn::IfThenElse(is_usual, result, EachLane(x, x, exact));
}

// For a finite base above 0. Doubles leave it exact wherever a float can hold the result.
HWY_INLINE Doubles PositivePower(Doubles base, Doubles exponent) {
  const Tag<double> d;
  return hn::Exp(d, Within<true>(hn::Mul(exponent, hn::Log(d, base)), -200, 200));
}

HWY_NOINLINE Floats Pow(Floats base, Floats exponent) {
  const Tag<float> d;
  const Floats zero = hn::Zero(d), size = hn::Abs(base);
  const auto is_zero = hn::Eq(base, zero), is_whole = hn::Eq(hn::Floor(exponent), exponent);
  const auto is_real = hn::Or(hn::Ge(base, zero), is_whole);
  const auto is_finite = hn::And(hn::IsFinite(base), hn::IsFinite(exponent));
  const auto is_usual =
      hn::AndNot(hn::And(is_zero, hn::Le(exponent, zero)), hn::And(is_real, is_finite));
  const Floats power = hn::IfThenZeroElse(
      is_zero, JoinedFloats(PositivePower(LowerDoubles(size), LowerDoubles(exponent)),
                            PositivePower(UpperDoubles(size), UpperDoubles(exponent))));
  const Floats result =
      hn::IfThenElse(hn::And(is_whole, IsOdd(exponent)), hn::CopySignToAbs(power, base), power);
  if (HWY_LIKELY(hn::AllTrue(d, is_usual))) return result;
  const auto exact = [](float a, float b) { return powf(a, b); };
  return hn::IfThenElse(is_usual, result, EachLane(base, exponent, exact));
}

}  // namespace
}  // namespace ort_recurrent::kernels
