// The element-wise functions of programs. A new element-wise instruction on floats is one entry in
// kElementwise. Booleans are 0 and 1.
#pragma once

#include <utility>

#include "kernels/activations-inl.h"
#include "kernels/arrays.h"
#include "kernels/functions-inl.h"

namespace ort_recurrent::kernels {
namespace {

// An element of each operand, and the instruction's two parameters.
struct Elements {
  Floats a, b, c, alpha, beta;
};

// Bit i of kRepeated says that operand i has one value for a row, which then stays in a register.
template <size_t kArity, class Function, size_t kRepeated>
void RunMapRows(const Map& given, Operands operands) {
  const Map map = given;  // a copy, which the stores cannot alias
  const Tag<float> d;
  const Floats alpha = hn::Set(d, map.alpha), beta = hn::Set(d, map.beta);
  const size_t rest = map.columns % kLanes<float>, whole = map.columns - rest;
  float* out = static_cast<float*>(operands[0]);
  const float* in[kArity];
  ORT_RECURRENT_UNROLL
  for (size_t i = 0; i < kArity; ++i) in[i] = static_cast<const float*>(operands[1 + i]);
  for (size_t row = 0; row < map.rows; ++row) {
    Floats values[3] = {hn::Zero(d), hn::Zero(d), hn::Zero(d)};
    ORT_RECURRENT_UNROLL
    for (size_t i = 0; i < kArity; ++i) {
      if (kRepeated >> i & 1) values[i] = hn::Set(d, *in[i]);
    }
    const auto result_at = [&](size_t column, auto load) __attribute__((always_inline)) {
      ORT_RECURRENT_UNROLL
      for (size_t i = 0; i < kArity; ++i) {
        if (!(kRepeated >> i & 1)) values[i] = load(in[i] + column);
      }
      return Function()(Elements{values[0], values[1], values[2], alpha, beta});
    };
    for (size_t column = 0; column < whole; column += kLanes<float>) {
      hn::StoreU(result_at(column, WholeVectors()), d, out + column);
    }
    if (rest) StoreFirst(result_at(whole, FirstLanes{rest}), out + whole, rest);
    if (row + 1 == map.rows) return;  // a step further could leave the arrays
    out += map.out_stride;
    ORT_RECURRENT_UNROLL
    for (size_t i = 0; i < kArity; ++i) in[i] += map.in[i].row_stride;
  }
}

template <size_t kArity, class Function>
void RunMap(const Map& map, Operands operands) {
  size_t repeated = 0;
  ORT_RECURRENT_UNROLL
  for (size_t i = 0; i < kArity; ++i) repeated |= size_t{map.in[i].one_per_row} << i;
  [&]<size_t... kRepeated>(std::index_sequence<kRepeated...>) {
    static constexpr void (*kRun[])(const Map&,
                                    Operands) = {&RunMapRows<kArity, Function, kRepeated>...};
    kRun[repeated](map, operands);
  }(std::make_index_sequence<size_t{1} << kArity>());
}

template <size_t kArity, class Function>
constexpr ElementwiseKernel MapOf(const char* name, Function) {
  return {name, kArity, RunMap<kArity, Function>};
}

template <ActivationKind kKind>
struct Activating {
  HWY_INLINE Floats operator()(const Elements& e) const {
    return Activate(kKind, e.a, e.alpha, e.beta);
  }
};

template <ActivationKind kKind>
constexpr ElementwiseKernel ActivationMap(const char* name) {
  return MapOf<1>(name, Activating<kKind>());
}

// `Second` takes the result of `First`, which has kArity operands, and one more operand.
template <size_t kArity, class First, class Second>
constexpr ElementwiseKernel ChainOf(const char* name, First, Second) {
  return MapOf<kArity + 1>(name, [](const Elements& e) {
    return Second()(Elements{First()(e), kArity == 1 ? e.b : e.c, e.c, e.alpha, e.beta});
  });
}

HWY_INLINE Floats Truth(hn::Mask<Tag<float>> mask) {
  return hn::IfThenElseZero(mask, Splat<Floats>(1));
}

HWY_INLINE auto IsTrue(Floats x) { return hn::Not(hn::Eq(x, Splat<Floats>(0))); }

// NaN if either is.
HWY_INLINE Floats Smaller(Floats a, Floats b) {
  return hn::IfThenElse(hn::IsNaN(b), b, AtMost(a, b));
}
HWY_INLINE Floats Larger(Floats a, Floats b) {
  return hn::IfThenElse(hn::IsNaN(b), b, AtLeast(a, b));
}

// Zero and NaN stay as they are.
HWY_INLINE Floats Sign(Floats x) {
  return hn::IfThenElse(hn::Gt(hn::Abs(x), Splat<Floats>(0)), hn::CopySign(Splat<Floats>(1), x), x);
}

HWY_INLINE Floats Log(Floats x) {
  const Tag<float> d;
  const Floats edge = hn::IfThenElse(hn::Eq(x, hn::Zero(d)), hn::Neg(hn::Inf(d)),
                                     hn::IfThenElse(hn::Lt(x, hn::Zero(d)), hn::NaN(d), x));
  return hn::IfThenElse(hn::And(hn::Gt(x, hn::Zero(d)), hn::IsFinite(x)), hn::Log(d, x), edge);
}

// max(a, b) + log(1 + exp(-|a - b|)). The sum with 1 rounds, as it does where a model spells it
// out.
HWY_INLINE Floats LogAddExp(Floats a, Floats b) {
  const Floats one = Splat<Floats>(1), distance = hn::Abs(hn::Sub(a, b));
  // Further off, the sum is 1, and a subnormal power would only be slow.
  const Floats power = ExpOfNegative(hn::Neg(AtMost(distance, Splat<Floats>(20))));
  return hn::Add(hn::Max(a, b), LogOfOneMore(hn::Sub(hn::Add(one, power), one)));
}

// Abramowitz and Stegun 7.1.26, and near zero the Taylor series, which keeps relative accuracy.
HWY_INLINE Floats Erf(Floats x) {
  const Floats one = Splat<Floats>(1), size = hn::Abs(x), square = hn::Mul(x, x);
  const Floats t = hn::Div(one, hn::MulAdd(size, Splat<Floats>(0.3275911), one));
  const Floats tail =
      Polynomial(t, 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0);
  const Floats far = hn::CopySign(hn::NegMulAdd(tail, Exp(hn::Neg(square)), one), x);
  const Floats series =
      Polynomial(square, 1.0 / 9360, -1.0 / 1320, 1.0 / 216, -1.0 / 42, 0.1, -1.0 / 3, 1.0);
  const Floats near = hn::Mul(hn::Mul(x, Splat<Floats>(1.1283791670955126)), series);
  return hn::IfThenElse(hn::Lt(size, Splat<Floats>(0.6)), near, far);
}

// The level of x, less the zero point. Levels run from alpha to beta.
HWY_INLINE Floats Quantize(const Elements& e) {
  const Floats within = StepsWithin(e.a, e.b, hn::Sub(e.alpha, e.c), hn::Sub(e.beta, e.c));
  return hn::Add(hn::Round(within), Splat<Floats>(0));  // an integer is never -0
}

// The scale at which alpha steps reach from a to b, and over zero; 1 if that is no distance.
HWY_INLINE Floats QuantizationScale(const Elements& e) {
  const Floats zero = Splat<Floats>(0), range = hn::Sub(Larger(e.b, zero), Smaller(e.a, zero));
  return hn::IfThenElse(hn::Eq(range, zero), Splat<Floats>(1), hn::Div(range, e.alpha));
}

using E = const Elements&;

constexpr auto kAdd = [](E e) { return hn::Add(e.a, e.b); };
constexpr auto kSub = [](E e) { return hn::Sub(e.a, e.b); };
constexpr auto kMul = [](E e) { return hn::Mul(e.a, e.b); };
constexpr auto kPRelu = [](E e) { return Activate(ActivationKind::kLeakyRelu, e.a, e.b, e.b); };

constexpr ElementwiseKernel kElementwise[] = {
    MapOf<2>("Add", kAdd),
    MapOf<2>("Sub", kSub),
    MapOf<2>("Mul", kMul),
    MapOf<2>("Div", [](E e) { return hn::Div(e.a, e.b); }),
    MapOf<2>("Min", [](E e) { return Smaller(e.a, e.b); }),
    MapOf<2>("Max", [](E e) { return Larger(e.a, e.b); }),
    MapOf<2>("Pow", [](E e) { return Pow(e.a, e.b); }),
    MapOf<2>("FMod",
             [](E e) { return EachLane(e.a, e.b, [](double a, double b) { return fmod(a, b); }); }),
    MapOf<2>("LogAddExp", [](E e) { return LogAddExp(e.a, e.b); }),
    MapOf<2>("PRelu", kPRelu),
    // It rounds twice, as the Mul and the Add that it stands for do: a * a - a * a must be 0.
    MapOf<3>("MulAdd", [](E e) { return hn::Add(hn::Mul(e.a, e.b), e.c); }),
    MapOf<3>("Clip", [](E e) { return AtMost(AtLeast(e.a, e.b), e.c); }),
    MapOf<3>("Quantize", [](E e) { return Quantize(e); }),
    MapOf<2>("QuantizationScale", [](E e) { return QuantizationScale(e); }),
    MapOf<3>("Where", [](E e) { return hn::IfThenElse(IsTrue(e.a), e.b, e.c); }),
    MapOf<2>("Less", [](E e) { return Truth(hn::Lt(e.a, e.b)); }),
    MapOf<2>("LessOrEqual", [](E e) { return Truth(hn::Le(e.a, e.b)); }),
    MapOf<2>("Greater", [](E e) { return Truth(hn::Gt(e.a, e.b)); }),
    MapOf<2>("GreaterOrEqual", [](E e) { return Truth(hn::Ge(e.a, e.b)); }),
    MapOf<2>("Equal", [](E e) { return Truth(hn::Eq(e.a, e.b)); }),
    MapOf<2>("And", [](E e) { return Truth(hn::And(IsTrue(e.a), IsTrue(e.b))); }),
    MapOf<2>("Or", [](E e) { return Truth(hn::Or(IsTrue(e.a), IsTrue(e.b))); }),
    MapOf<2>("Xor", [](E e) { return Truth(hn::Xor(IsTrue(e.a), IsTrue(e.b))); }),
    MapOf<1>("Not", [](E e) { return Truth(hn::Not(IsTrue(e.a))); }),
    MapOf<1>("IsNonzero", [](E e) { return Truth(IsTrue(e.a)); }),
    MapOf<1>("IsNaN", [](E e) { return Truth(hn::IsNaN(e.a)); }),
    MapOf<1>("Neg", [](E e) { return hn::Neg(e.a); }),
    MapOf<1>("Abs", [](E e) { return hn::Abs(e.a); }),
    MapOf<1>("Sign", [](E e) { return Sign(e.a); }),
    MapOf<1>("Floor", [](E e) { return hn::Floor(e.a); }),
    MapOf<1>("Ceil", [](E e) { return hn::Ceil(e.a); }),
    MapOf<1>("Round", [](E e) { return hn::Round(e.a); }),
    MapOf<1>("Reciprocal", [](E e) { return hn::Div(Splat<Floats>(1), e.a); }),
    MapOf<1>("Sqrt", [](E e) { return hn::Sqrt(e.a); }),
    MapOf<1>("Exp", [](E e) { return Exp(e.a); }),
    MapOf<1>("Log", [](E e) { return Log(e.a); }),
    MapOf<1>("Erf", [](E e) { return Erf(e.a); }),
    MapOf<1>("Sin", [](E e) { return Sine<false>(e.a); }),
    MapOf<1>("Cos", [](E e) { return Sine<true>(e.a); }),
    MapOf<1>("Atan", [](E e) { return hn::Atan(Tag<float>(), e.a); }),
    MapOf<1>("Silu", [](E e) { return hn::Mul(e.a, SigmoidFraction(e.a).Value()); }),
    ActivationMap<ActivationKind::kSigmoid>("Sigmoid"),
    ActivationMap<ActivationKind::kTanh>("Tanh"),
    ActivationMap<ActivationKind::kRelu>("Relu"),
    ActivationMap<ActivationKind::kSoftsign>("Softsign"),
    ActivationMap<ActivationKind::kSoftplus>("Softplus"),
    ActivationMap<ActivationKind::kLeakyRelu>("LeakyRelu"),
    ActivationMap<ActivationKind::kElu>("Elu"),
    ActivationMap<ActivationKind::kHardSigmoid>("HardSigmoid"),
    ActivationMap<ActivationKind::kAffine>("Affine"),
    {nullptr, 0, nullptr},
};

// Sums of three, gates, norms and residuals. The second function of each commutes.
constexpr ElementwiseKernel kChained[] = {
    ChainOf<2>("Add+Add", kAdd, kAdd),
    ChainOf<2>("Add+Mul", kAdd, kMul),
    ChainOf<2>("Sub+Mul", kSub, kMul),
    ChainOf<2>("Mul+Mul", kMul, kMul),
    ChainOf<2>("PRelu+Add", kPRelu, kAdd),
    ChainOf<1>("Sigmoid+Mul", Activating<ActivationKind::kSigmoid>(), kMul),
    ChainOf<1>("Tanh+Mul", Activating<ActivationKind::kTanh>(), kMul),
    {nullptr, 0, nullptr},
};

constexpr ElementwiseKernel kIdentity = MapOf<1>("Identity", [](E e) { return e.a; });
constexpr ElementwiseKernel kInverseDeviation = MapOf<1>("InverseDeviation", [](E e) {
  return hn::Div(Splat<Floats>(1), hn::Sqrt(hn::Add(e.a, e.alpha)));
});

}  // namespace
}  // namespace ort_recurrent::kernels
