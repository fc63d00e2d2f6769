// From a step's products to its new state, for each kind of cell.
#pragma once

#include "kernels/activations-inl.h"

namespace ort_recurrent::kernels {
namespace {

// The two ways to apply a cell's activations. F, G and H are ONNX's f, g and h.
template <class T, bool kClipsNan>
struct UsualActivations {
  using V = Vec<T>;
  static constexpr bool kGeneral = false;

  explicit UsualActivations(const GateOptions&) {}
  HWY_INLINE V F(V x) const { return Sigmoid(x).Value(); }
  HWY_INLINE V G(V x) const { return TanhFraction<kClipsNan>(x).Value(); }
  HWY_INLINE V FTimesG(V f, V g) const { return Sigmoid(f).Times(TanhFraction<kClipsNan>(g)); }
  HWY_INLINE V FTimesH(V f, V h) const { return Sigmoid(f).Times(TanhFraction(h)); }

  static HWY_INLINE Fraction<V> Sigmoid(V x) { return SigmoidFraction<kClipsNan>(x); }
};

template <class T>
struct GeneralActivations {
  using V = Vec<T>;
  static constexpr bool kGeneral = true;

  explicit GeneralActivations(const GateOptions& given) : options(given) {}
  HWY_INLINE V F(V x) const { return Apply(options.f, Clipped(x)); }
  HWY_INLINE V G(V x) const { return Apply(options.g, Clipped(x)); }
  HWY_INLINE V FTimesG(V f, V g) const { return hn::Mul(F(f), G(g)); }
  HWY_INLINE V FTimesH(V f, V h) const { return hn::Mul(F(f), Apply(options.h, h)); }

  HWY_INLINE V Clipped(V x) const {
    return options.clips_nan ? Within<true>(x, -options.clip, options.clip)
                             : Within(x, -options.clip, options.clip);
  }
  static HWY_NOINLINE V Apply(const Activation& a, V x) {
    const V y = Activate(a.kind, x, Splat<V>(a.alpha), Splat<V>(a.beta));
    return a.zeroes_nan ? hn::IfThenZeroElse(hn::IsNaN(y), y) : y;
  }

  const GateOptions& options;
};

// One unit of one row.
template <class T>
struct Unit {
  using V = Vec<T>;

  static HWY_INLINE V At(const T* p, size_t vector = 0) {
    return hn::LoadU(Tag<T>(), p + vector * kLanes<T>);
  }
  HWY_INLINE V Sum(size_t gate) const { return hn::Add(At(projected, gate), At(recurrent, gate)); }

  const T* projected;
  const T* recurrent;
  const T* h;
  T* cell;
  const T* peepholes;
};

template <class T, class A>
HWY_INLINE void UpdateLstmCell(const Unit<T>& unit, const A& a) {
  const Vec<T> c = unit.At(unit.cell);
  Vec<T> forget = unit.Sum(0), input = unit.Sum(1);
  if constexpr (A::kGeneral) {
    if (unit.peepholes) {
      input = hn::MulAdd(unit.At(unit.peepholes, 0), c, input);
      forget = hn::MulAdd(unit.At(unit.peepholes, 2), c, forget);
    }
    forget = a.options.input_forget ? hn::Sub(Splat<Vec<T>>(1), a.F(input)) : a.F(forget);
  } else {
    forget = a.F(forget);
  }
  hn::StoreU(hn::MulAdd(forget, c, a.FTimesG(input, unit.Sum(2))), Tag<T>(), unit.cell);
}

template <class V>
HWY_INLINE V Blend(V z, V h, V candidate) {
  return hn::MulAdd(hn::Sub(Splat<V>(1), z), candidate, hn::Mul(z, h));
}

template <GateStage kStage, class T, class A>
HWY_INLINE Vec<T> NextState(const Unit<T>& unit, const A& a) {
  if constexpr (kStage == GateStage::kLstm) {
    const Vec<T> c = unit.At(unit.cell);
    Vec<T> output = unit.Sum(3);
    if (A::kGeneral && unit.peepholes) output = hn::MulAdd(unit.At(unit.peepholes, 1), c, output);
    return a.FTimesH(output, c);
  } else if constexpr (kStage == GateStage::kGruLinearBeforeReset) {
    const Vec<T> n =
        hn::MulAdd(unit.At(unit.cell), unit.At(unit.recurrent, 2), unit.At(unit.projected, 2));
    return Blend(a.F(unit.Sum(0)), unit.At(unit.h), a.G(n));
  } else if constexpr (kStage == GateStage::kGruReset) {
    hn::StoreU(a.F(unit.Sum(0)), Tag<T>(), unit.cell);
    return hn::Mul(a.F(unit.Sum(1)), unit.At(unit.h));
  } else if constexpr (kStage == GateStage::kGruCandidate) {
    const Vec<T> n = hn::Add(unit.At(unit.projected, 2), unit.At(unit.recurrent));
    return Blend(unit.At(unit.cell), unit.At(unit.h), a.G(n));
  } else {
    return A::kGeneral ? a.F(unit.Sum(0)) : a.G(unit.Sum(0));
  }
}

// An activation that feeds another comes first, and leaves its result in the unit's cell.
template <GateStage kStage, class T, class A>
HWY_INLINE void PrepareState(const Unit<T>& unit, const A& a) {
  if constexpr (kStage == GateStage::kLstm) UpdateLstmCell(unit, a);
  if constexpr (kStage == GateStage::kGruLinearBeforeReset)
    hn::StoreU(a.F(unit.Sum(1)), Tag<T>(), unit.cell);
}

constexpr size_t GateCount(GateStage stage) {
  return stage == GateStage::kLstm ? 4 : stage == GateStage::kRnn ? 1 : 3;
}

template <GateStage kStage, class T, class A>
void FinishGates(const Gates<T>& given) {
  const Gates<T> g = given;  // a copy, which the stores below cannot alias
  constexpr size_t kProjected = GateCount(kStage);
  constexpr size_t kRecurrent = kStage == GateStage::kGruReset       ? 2
                                : kStage == GateStage::kGruCandidate ? 1
                                                                     : kProjected;
  const A activations(*g.options);
  const auto for_each_unit = [&](auto visit) __attribute__((always_inline)) {
    for (size_t row = 0; row < g.rows; ++row) {
      if (g.live && !g.live[row]) continue;
      for (size_t u = 0; u < g.units; ++u) {
        const size_t column = (g.first_unit + u) * kLanes<T>, at = row * g.state_stride + column;
        visit(Unit<T>{g.projected + row * g.projected_stride + u * kProjected * kLanes<T>,
                      g.recurrent + row * g.recurrent_stride + u * kRecurrent * kLanes<T>, g.h + at,
                      g.cell + at, g.peepholes ? g.peepholes + 3 * column : nullptr},
              row, column);
      }
    }
  };

  // Two loops: the CPU overlaps short chains of different units better than long ones.
  for_each_unit(
      [&](const Unit<T>& unit, size_t, size_t) { PrepareState<kStage>(unit, activations); });
  for_each_unit([&](const Unit<T>& unit, size_t row, size_t column) {
    const Vec<T> next = NextState<kStage>(unit, activations);
    hn::StoreU(next, Tag<T>(), g.h_next + row * g.state_stride + column);
    if (!g.y) return;
    T* y = g.y[row] + g.y_offset + column;
    if (column + kLanes<T> <= g.hidden) {
      hn::StoreU(next, Tag<T>(), y);
    } else {
      StoreFirst(next, y, g.hidden - column);
    }
  });
}

// It sums and rounds as a product and FinishGates do.
template <GateStage kStage, bool kClipsNan>
void StepSmallCells(const SmallCells<float>& given) {
  const SmallCells<float> all = given;  // a copy, which the stores below cannot alias
  constexpr size_t kGates = GateCount(kStage), kL = kLanes<float>;
  const Tag<float> d;
  const FirstLanes state{all.hidden};
  const UsualActivations<float, kClipsNan> activations({});
  HWY_ALIGN float h[all.kMost][kL], c[all.kMost][kL], recurrent[all.kMost][kGates * kL];
  for (size_t i = 0; i < all.count; ++i) {
    hn::Store(all.cells[i].first_h ? state(all.cells[i].first_h) : hn::Zero(d), d, h[i]);
    hn::Store(all.cells[i].first_c ? state(all.cells[i].first_c) : hn::Zero(d), d, c[i]);
  }
  for (ptrdiff_t step = 0; step < ptrdiff_t(all.steps); ++step) {
    const auto unit = [&](size_t i) {
      const float* projected = all.cells[i].projected + step * all.cells[i].projected_step;
      return Unit<float>{projected, recurrent[i], h[i], c[i], nullptr};
    };
    for (size_t i = 0; i < all.count; ++i) {
      const SmallCell<float>& cell = all.cells[i];
      Floats sums[kGates];
      ORT_RECURRENT_UNROLL
      for (size_t g = 0; g < kGates; ++g) sums[g] = hn::Zero(d);
      for (size_t k = 0; k < all.hidden; ++k) {
        const Floats x = hn::Set(d, h[i][k]);
        ORT_RECURRENT_UNROLL
        for (size_t g = 0; g < kGates; ++g) {
          sums[g] =
              hn::MulAdd(x, hn::Load(d, cell.weights + g * all.panel_stride + k * kL), sums[g]);
        }
      }
      ORT_RECURRENT_UNROLL
      for (size_t g = 0; g < kGates; ++g) {
        if (cell.bias) sums[g] = hn::Add(sums[g], hn::LoadU(d, cell.bias + g * kL));
        hn::Store(sums[g], d, recurrent[i] + g * kL);
      }
      PrepareState<kStage>(unit(i), activations);
    }
    for (size_t i = 0; i < all.count; ++i) {
      const Floats next = NextState<kStage>(unit(i), activations);
      hn::Store(next, d, h[i]);
      if (all.cells[i].y) state.Store(next, all.cells[i].y + step * all.cells[i].y_step);
    }
  }
  for (size_t i = 0; i < all.count; ++i) {
    if (all.cells[i].last_h) state.Store(hn::Load(d, h[i]), all.cells[i].last_h);
    if (all.cells[i].last_c) state.Store(hn::Load(d, c[i]), all.cells[i].last_c);
  }
}

}  // namespace
}  // namespace ort_recurrent::kernels
