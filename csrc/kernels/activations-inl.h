// The activations, on one vector. NaN comes through, unless kClipsNan makes it count as +infinity.
#pragma once

#include <math.h>

#include "kernels/vector-inl.h"
// After highway.h, which it needs.
#include <hwy/contrib/math/math-inl.h>

namespace ort_recurrent::kernels {
namespace {

using Floats = Vec<float>;
using Doubles = Vec<double>;

// Sigmoid and tanh stop short of their division, the slowest step, so that a product of two of
// them needs only one.
template <class V>
struct Fraction {
  V above, below;

  HWY_INLINE V Value() const { return hn::Div(above, below); }
  HWY_INLINE V Times(Fraction other) const {
    return hn::Div(hn::Mul(above, other.above), hn::Mul(below, other.below));
  }
};

// e^(kFactor x) = power (even + odd) / (even - odd): a power of two, and the (3, 3) Padé
// approximant of the rest, which is within 6e-9 on [-ln 2 / 2, ln 2 / 2].
struct ExpParts {
  Floats power, even, odd;
};

constexpr double kLn2 = 0.693147180559945309;

// Adding this rounds to an integer and leaves it, with the exponent's bias, in the lowest bits.
constexpr double kRoundToExponent = 12582912.0 + 127.0;

HWY_INLINE Floats PowerOfTwo(Floats rounded) {
  return hn::BitCast(Tag<float>(), hn::ShiftLeft<23>(hn::BitCast(Tag<uint32_t>(), rounded)));
}

// e^(kFactor x) 2^kRaised = power e^(kFactor rest). The left side must lie in [e^-88, e^88].
struct ReducedExp {
  Floats power, rest;
};

template <int kFactor, int kRaised = 0>
HWY_INLINE ReducedExp ReduceExp(Floats x) {
  constexpr double k = kFactor, kRounder = kRoundToExponent + kRaised;
  const Floats rounded = hn::MulAdd(x, Splat<Floats>(k / kLn2), Splat<Floats>(kRounder));
  const Floats n = hn::Sub(rounded, Splat<Floats>(kRounder));
#if HWY_NATIVE_FMA
  const Floats r = hn::NegMulAdd(n, Splat<Floats>(kLn2 / k), x);
#else
  constexpr double kHead = 0.693359375;  // short enough for its product with n to be exact
  const Floats r = hn::NegMulAdd(n, Splat<Floats>((kLn2 - kHead) / k),
                                 hn::NegMulAdd(n, Splat<Floats>(kHead / k), x));
#endif
  return {PowerOfTwo(rounded), r};
}

template <int kFactor>
HWY_INLINE ExpParts SplitExp(Floats x) {
  constexpr double k = kFactor;
  const auto [power, r] = ReduceExp<kFactor>(x);
  const Floats square = hn::Mul(r, r);
  return {power, hn::MulAdd(square, Splat<Floats>(k * k / 10), Splat<Floats>(1)),
          hn::Mul(r, hn::MulAdd(square, Splat<Floats>(k * k * k / 120), Splat<Floats>(k / 2)))};
}

// The bounds are where the result is exactly 0 or 1.
template <bool kClipsNan = false>
HWY_INLINE Fraction<Floats> SigmoidFraction(Floats x) {
  const ExpParts e = SplitExp<1>(Within<kClipsNan>(x, -88, 20));
  const Floats above = hn::Mul(e.power, hn::Add(e.even, e.odd));
  return {above, hn::Add(above, hn::Sub(e.even, e.odd))};
}

// Grouped so that nothing cancels near zero, where power is 1.
template <bool kClipsNan = false>
HWY_INLINE Fraction<Floats> TanhFraction(Floats x) {
  const ExpParts e = SplitExp<2>(Within<kClipsNan>(x, -10, 10));
  const Floats less = hn::Sub(e.power, Splat<Floats>(1)), more = hn::Add(e.power, Splat<Floats>(1));
  return {hn::MulAdd(less, e.even, hn::Mul(more, e.odd)),
          hn::MulAdd(more, e.even, hn::Mul(less, e.odd))};
}

HWY_INLINE Floats Exp(Floats x) {
  const auto of_moderate = [](Floats moderate) {
    const ExpParts e = SplitExp<1>(moderate);
    const Floats rest = hn::Div(hn::Add(e.odd, e.odd), hn::Sub(e.even, e.odd));
    return hn::Mul(e.power, hn::Add(rest, Splat<Floats>(1)));
  };
  if (hn::AllTrue(Tag<float>(), hn::Le(hn::Abs(x), Splat<Floats>(80)))) return of_moderate(x);
  // At both ends the power leaves the normal numbers before the result does, so a factor is set
  // aside: e above 80, and e^-24 below -80, where the result may be subnormal.
  const auto large = hn::Gt(x, Splat<Floats>(80)), small = hn::Lt(x, Splat<Floats>(-80));
  const auto by_range = [&](double if_large, double if_small, double otherwise) {
    return hn::IfThenElse(large, Splat<Floats>(if_large),
                          hn::IfThenElse(small, Splat<Floats>(if_small), Splat<Floats>(otherwise)));
  };
  const Floats result = of_moderate(Within(hn::Sub(x, by_range(1, -24, 0)), -88, 88));
  return hn::Mul(result, by_range(2.718281828459045, 3.775134544279098e-11, 1));
}

// For x <= 0.
HWY_INLINE Floats ExpMinusOne(Floats x) {
  const ExpParts e = SplitExp<1>(AtLeast(x, Splat<Floats>(-88)));
  const Floats rest = hn::Div(hn::Add(e.odd, e.odd), hn::Sub(e.even, e.odd));
  return hn::MulAdd(e.power, rest, hn::Sub(e.power, Splat<Floats>(1)));
}

HWY_INLINE Doubles Exp(Doubles x) { return EachLane(x, exp); }
HWY_INLINE Doubles ExpMinusOne(Doubles x) { return EachLane(x, expm1); }

template <bool kClipsNan = false>
HWY_INLINE Fraction<Doubles> SigmoidFraction(Doubles x) {
  x = Within<kClipsNan>(x, -INFINITY, INFINITY);
  return {Splat<Doubles>(1), hn::Add(Splat<Doubles>(1), Exp(hn::Neg(x)))};
}

template <bool kClipsNan = false>
HWY_INLINE Fraction<Doubles> TanhFraction(Doubles x) {
  return {EachLane(Within<kClipsNan>(x, -INFINITY, INFINITY), tanh), Splat<Doubles>(1)};
}

template <class V>
HWY_INLINE V Activate(ActivationKind kind, V x, V alpha, V beta) {
  const V zero = Splat<V>(0), one = Splat<V>(1);
  switch (kind) {
    case ActivationKind::kSigmoid:
      return SigmoidFraction(x).Value();
    case ActivationKind::kTanh:
      return TanhFraction(x).Value();
    case ActivationKind::kRelu:
      return AtLeast(x, zero);
    case ActivationKind::kSoftsign:
      return hn::Div(x, hn::Add(one, hn::Abs(x)));
    case ActivationKind::kSoftplus:
      return hn::Add(AtLeast(x, zero), hn::Log1p(hn::DFromV<V>(), Exp(hn::Neg(hn::Abs(x)))));
    case ActivationKind::kLeakyRelu:
      return hn::IfThenElse(hn::Lt(x, zero), hn::Mul(alpha, x), x);
    case ActivationKind::kThresholdedRelu:
      return hn::IfThenZeroElse(hn::Le(x, alpha), x);
    case ActivationKind::kElu:
      return hn::IfThenElse(hn::Lt(x, zero), hn::Mul(alpha, ExpMinusOne(AtMost(x, zero))), x);
    case ActivationKind::kHardSigmoid:
      return Within(hn::Add(hn::Mul(alpha, x), beta), 0, 1);  // fused, it might miss 0
    case ActivationKind::kAffine:
      return hn::MulAdd(alpha, x, beta);
    case ActivationKind::kScaledTanh:
      return hn::Mul(alpha, TanhFraction(hn::Mul(beta, x)).Value());
  }
  HWY_UNREACHABLE;
}

}  // namespace
}  // namespace ort_recurrent::kernels
