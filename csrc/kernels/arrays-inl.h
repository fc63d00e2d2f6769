// The element-wise functions and reductions of iterator programs. A new element-wise instruction is
// one entry in kMaps. Booleans are 0 and 1.
#pragma once

#include "kernels/activations-inl.h"

namespace ort_recurrent::kernels {
namespace {

// An element of each operand, and the instruction's two parameters.
struct Elements {
  Floats a, b, c, alpha, beta;
};

template <size_t kArity, class Function>
void RunMap(const Map& given) {
  const Map map = given;  // a copy, which the stores cannot alias
  const Tag<float> d;
  const Floats alpha = hn::Set(d, map.alpha), beta = hn::Set(d, map.beta);
  for (size_t row = 0; row < map.rows; ++row) {
    for (size_t column = 0; column < map.columns; column += kLanes<float>) {
      const auto load = [&](size_t i) __attribute__((always_inline)) {
        if (i >= kArity) return hn::Zero(d);
        const float* in = map.in[i].data + static_cast<ptrdiff_t>(row) * map.in[i].row_stride;
        return map.in[i].one_per_row ? hn::Set(d, *in) : hn::LoadU(d, in + column);
      };
      hn::StoreU(Function()(Elements{load(0), load(1), load(2), alpha, beta}), d,
                 map.out + row * map.columns + column);
    }
  }
}

template <size_t kArity, class Function>
constexpr MapKernel MapOf(const char* name, Function) {
  return {name, kArity, RunMap<kArity, Function>};
}

template <ActivationKind kKind>
constexpr MapKernel ActivationMap(const char* name) {
  return MapOf<1>(name, [](const Elements& e) { return Activate(kKind, e.a, e.alpha, e.beta); });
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

HWY_INLINE Floats Log(Floats x) {
  const Tag<float> d;
  const Floats edge = hn::IfThenElse(hn::Eq(x, hn::Zero(d)), hn::Neg(hn::Inf(d)),
                                     hn::IfThenElse(hn::Lt(x, hn::Zero(d)), hn::NaN(d), x));
  return hn::IfThenElse(hn::And(hn::Gt(x, hn::Zero(d)), hn::IsFinite(x)), hn::Log(d, x), edge);
}

// Abramowitz and Stegun 7.1.26, and near zero the Taylor series, which keeps relative accuracy.
HWY_INLINE Floats Erf(Floats x) {
  const auto polynomial = [](Floats t, auto... coefficients) {
    Floats sum = Splat<Floats>(0);
    ((sum = hn::MulAdd(sum, t, Splat<Floats>(coefficients))), ...);
    return sum;
  };
  const Floats one = Splat<Floats>(1), size = hn::Abs(x), square = hn::Mul(x, x);
  const Floats t = hn::Div(one, hn::MulAdd(size, Splat<Floats>(0.3275911), one));
  const Floats tail =
      polynomial(t, 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0);
  const Floats far = hn::CopySign(hn::NegMulAdd(tail, Exp(hn::Neg(square)), one), x);
  const Floats series =
      polynomial(square, 1.0 / 9360, -1.0 / 1320, 1.0 / 216, -1.0 / 42, 0.1, -1.0 / 3, 1.0);
  const Floats near = hn::Mul(hn::Mul(x, Splat<Floats>(1.1283791670955126)), series);
  return hn::IfThenElse(hn::Lt(size, Splat<Floats>(0.6)), near, far);
}

using E = const Elements&;

constexpr MapKernel kMaps[] = {
    MapOf<2>("Add", [](E e) { return hn::Add(e.a, e.b); }),
    MapOf<2>("Sub", [](E e) { return hn::Sub(e.a, e.b); }),
    MapOf<2>("Mul", [](E e) { return hn::Mul(e.a, e.b); }),
    MapOf<2>("Div", [](E e) { return hn::Div(e.a, e.b); }),
    MapOf<2>("Min", [](E e) { return Smaller(e.a, e.b); }),
    MapOf<2>("Max", [](E e) { return Larger(e.a, e.b); }),
    MapOf<2>("Pow",
             [](E e) { return EachLane(e.a, e.b, [](double a, double b) { return pow(a, b); }); }),
    MapOf<2>("PRelu", [](E e) { return Activate(ActivationKind::kLeakyRelu, e.a, e.b, e.b); }),
    MapOf<3>("MulAdd", [](E e) { return hn::MulAdd(e.a, e.b, e.c); }),
    MapOf<3>("Clip", [](E e) { return AtMost(AtLeast(e.a, e.b), e.c); }),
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
    MapOf<1>("Floor", [](E e) { return hn::Floor(e.a); }),
    MapOf<1>("Ceil", [](E e) { return hn::Ceil(e.a); }),
    MapOf<1>("Round", [](E e) { return hn::Round(e.a); }),
    MapOf<1>("Reciprocal", [](E e) { return hn::Div(Splat<Floats>(1), e.a); }),
    MapOf<1>("DivideBy", [](E e) { return hn::Div(e.a, e.alpha); }),
    MapOf<1>("Sqrt", [](E e) { return hn::Sqrt(e.a); }),
    MapOf<1>("Exp", [](E e) { return Exp(e.a); }),
    MapOf<1>("Log", [](E e) { return Log(e.a); }),
    MapOf<1>("Erf", [](E e) { return Erf(e.a); }),
    MapOf<1>("Sin", [](E e) { return EachLane(e.a, sin); }),
    MapOf<1>("Cos", [](E e) { return EachLane(e.a, cos); }),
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

template <class Combine>
HWY_INLINE void Reduce(const float* in, size_t rows, size_t columns, float* out, float neutral,
                       Combine combine) {
  const Tag<float> d;
  constexpr size_t kL = kLanes<float>;
  const Floats nothing = hn::Set(d, neutral);
  for (size_t row = 0; row < rows; ++row, in += columns) {
    Floats total = nothing;
    size_t column = 0;
    for (; column + kL <= columns; column += kL) total = combine(total, hn::LoadU(d, in + column));
    if (column < columns) {
      const auto inside = hn::FirstN(d, columns - column);
      total = combine(total, hn::IfThenElse(inside, hn::LoadU(d, in + column), nothing));
    }
    if constexpr (kL >= 16) total = combine(total, hn::Reverse(d, total));
    if constexpr (kL >= 8) total = combine(total, hn::Reverse8(d, total));
    total = combine(total, hn::Reverse4(d, total));
    out[row] = hn::GetLane(combine(total, hn::Reverse2(d, total)));
  }
}

constexpr ReduceKernel kReductions[] = {
    {"ReduceSum",
     [](const float* in, size_t rows, size_t columns, float* out) {
       Reduce(in, rows, columns, out, 0, [](Floats a, Floats b) { return hn::Add(a, b); });
     }},
    {"ReduceProd",
     [](const float* in, size_t rows, size_t columns, float* out) {
       Reduce(in, rows, columns, out, 1, [](Floats a, Floats b) { return hn::Mul(a, b); });
     }},
    {"ReduceMax", [](const float* in, size_t rows, size_t columns,
                     float* out) { Reduce(in, rows, columns, out, -INFINITY, Larger); }},
    {"ReduceMin", [](const float* in, size_t rows, size_t columns,
                     float* out) { Reduce(in, rows, columns, out, INFINITY, Smaller); }},
    {nullptr, nullptr},
};

}  // namespace
}  // namespace ort_recurrent::kernels
