// Reductions, pooling and depthwise convolution: everything that reduces many values into each
// result without sharing them between results.
#pragma once

#include "kernels/elementwise-inl.h"
#include "kernels/epilogue-inl.h"

namespace ort_recurrent::kernels {
namespace {

// A reduction starts from kNeutral, takes in a value with Take, and joins two partial results with
// Join.
struct Summing {
  static constexpr bool kCommutes = true;
  static constexpr float kNeutral = 0;
  static HWY_INLINE Floats Join(Floats a, Floats b) { return hn::Add(a, b); }
  static HWY_INLINE Floats Take(Floats total, Floats x, Floats) { return Join(total, x); }
};

struct SummingSquares : Summing {
  static HWY_INLINE Floats Take(Floats total, Floats x, Floats) { return hn::MulAdd(x, x, total); }
};

struct SummingProducts : Summing {
  static HWY_INLINE Floats Take(Floats total, Floats x, Floats weight) {
    return hn::MulAdd(x, weight, total);
  }
};

struct Multiplying {
  static constexpr bool kCommutes = true;
  static constexpr float kNeutral = 1;
  static HWY_INLINE Floats Join(Floats a, Floats b) { return hn::Mul(a, b); }
  static HWY_INLINE Floats Take(Floats total, Floats x, Floats) { return Join(total, x); }
};

struct Maximising {
  static constexpr bool kCommutes = false;  // of 0 and -0, it takes the first
  static constexpr float kNeutral = -INFINITY;
  static HWY_INLINE Floats Join(Floats a, Floats b) { return Larger(a, b); }
  static HWY_INLINE Floats Take(Floats total, Floats x, Floats) { return Join(total, x); }
};

struct Minimising {
  static constexpr bool kCommutes = false;
  static constexpr float kNeutral = INFINITY;
  static HWY_INLINE Floats Join(Floats a, Floats b) { return Smaller(a, b); }
  static HWY_INLINE Floats Take(Floats total, Floats x, Floats) { return Join(total, x); }
};

// Independent chains that hide the latency of a reduction.
constexpr size_t kChains = 4;
// A chain restarts this often, which keeps the rounding error of a long sum small.
constexpr size_t kChainLength = 128;

template <class Reduction>
HWY_INLINE Floats ReduceWholeVectors(const float* in, size_t count,
                                     ptrdiff_t stride = kLanes<float>) {
  const Floats nothing = Splat<Floats>(Reduction::kNeutral);
  const WholeVectors load;
  Floats total = nothing;
  size_t done = 0;
  while (done + kChains <= count) {
    Floats chains[kChains] = {nothing, nothing, nothing, nothing};
    const size_t end = Least(count, done + kChains * kChainLength);
    for (; done + kChains <= end; done += kChains) {
      ORT_RECURRENT_UNROLL
      for (size_t i = 0; i < kChains; ++i) {
        chains[i] = Reduction::Take(chains[i], load(in + ptrdiff_t(done + i) * stride), nothing);
      }
    }
    total = Reduction::Join(total, Reduction::Join(Reduction::Join(chains[0], chains[1]),
                                                   Reduction::Join(chains[2], chains[3])));
  }
  for (; done < count; ++done)
    total = Reduction::Take(total, load(in + ptrdiff_t(done) * stride), nothing);
  return total;
}

// Reverses each group of kWidth lanes.
template <size_t kWidth>
HWY_INLINE Floats Mirrored(Floats v) {
  const Tag<float> d;
  if constexpr (kWidth == 2)
    return hn::Reverse2(d, v);
  else if constexpr (kWidth == 4)
    return hn::Reverse4(d, v);
  else if constexpr (kWidth == 8)
    return hn::Reverse8(d, v);
  else
    return hn::Reverse(d, v);
}

template <class Reduction, size_t kWidth = kLanes<float>>
HWY_INLINE float JoinLanes(Floats total) {
  if constexpr (kWidth == 1)
    return hn::GetLane(total);
  else
    return JoinLanes<Reduction, kWidth / 2>(Reduction::Join(total, Mirrored<kWidth>(total)));
}

// Gives lane i what JoinLanes gives for totals[i], in half of the time, if joining commutes. At
// each level two vectors become one, in which each total has kWidth lanes.
template <class Reduction, size_t kWidth = 1>
HWY_INLINE Floats JoinLanesOfEach(const Floats* totals) {
  if constexpr (kWidth == kLanes<float>) {
    return *totals;
  } else {
    const hn::RebindToSigned<Tag<float>> numbers;
    const auto is_second = hn::RebindMask(
        Tag<float>(), hn::TestBit(hn::Iota(numbers, 0), hn::Set(numbers, int32_t{kWidth})));
    const Floats first = JoinLanesOfEach<Reduction, 2 * kWidth>(totals);
    const Floats second = JoinLanesOfEach<Reduction, 2 * kWidth>(totals + kWidth);
    return Reduction::Join(hn::IfThenElse(is_second, second, first),
                           Mirrored<2 * kWidth>(hn::IfThenElse(is_second, first, second)));
  }
}

// Sets results[row] to the joined lanes of total_of(row), for a vector of rows at most. There must
// be room for a vector.
template <class Reduction, class TotalOf>
HWY_INLINE void JoinRows(size_t rows, float* results, const TotalOf& total_of) {
  Floats totals[kLanes<float>];
  for (size_t row = 0; row < rows; ++row) totals[row] = total_of(row);
  if (Reduction::kCommutes && rows == kLanes<float>)
    return hn::StoreU(JoinLanesOfEach<Reduction>(totals), Tag<float>(), results);
  for (size_t row = 0; row < rows; ++row) results[row] = JoinLanes<Reduction>(totals[row]);
}

template <class Reduction>
HWY_INLINE Floats LaneTotalsOf(const float* in, size_t columns) {
  const Floats nothing = Splat<Floats>(Reduction::kNeutral);
  const Floats total = ReduceWholeVectors<Reduction>(in, columns / kLanes<float>);
  const size_t rest = columns % kLanes<float>;
  if (!rest) return total;
  return Reduction::Take(total, hn::LoadNOr(nothing, Tag<float>(), in + columns - rest, rest),
                         nothing);
}

template <class Reduction>
HWY_INLINE Floats ReducePairs(const float* in) {
  const Floats nothing = Splat<Floats>(Reduction::kNeutral);
  Floats first, second;
  hn::LoadInterleaved2(Tag<float>(), in, first, second);
  return Reduction::Join(Reduction::Take(nothing, first, nothing),
                         Reduction::Take(nothing, second, nothing));
}

template <class Reduction>
void ReduceRows(const RowReduction& given, Operands operands) {
  const RowReduction r = given;  // a copy, which the stores cannot alias
  const bool has_pairs = r.columns == 2 && r.in_stride == 2;  // as the parts of a spectrum are
  const auto divided = [&](Floats sums) {
    return r.divisor == 1 ? sums : hn::Div(sums, Splat<Floats>(r.divisor));
  };
  for (size_t first = 0; first < r.rows; first += kLanes<float>) {
    const size_t rows = Least(kLanes<float>, r.rows - first);
    const float* const in = static_cast<const float*>(operands[1]) + ptrdiff_t(first) * r.in_stride;
    float* const out = static_cast<float*>(operands[0]) + ptrdiff_t(first) * r.out_stride;
    const bool fills_vector = rows == kLanes<float> && r.out_stride == 1;
    if (fills_vector && has_pairs) {
      WholeVectors().Store(divided(ReducePairs<Reduction>(in)), out);
      continue;
    }
    float results[kLanes<float>];
    JoinRows<Reduction>(rows, results, [&](size_t row) __attribute__((always_inline)) {
      return LaneTotalsOf<Reduction>(in + ptrdiff_t(row) * r.in_stride, r.columns);
    });
    if (fills_vector) {
      WholeVectors().Store(divided(WholeVectors()(results)), out);
      continue;
    }
    for (size_t row = 0; row < rows; ++row)
      out[ptrdiff_t(row) * r.out_stride] = r.divisor == 1 ? results[row] : results[row] / r.divisor;
  }
}

// What is a lane of a total in ReduceRows is a vector here, and they are joined in the same order.
template <class Reduction>
void ReduceRowsInLanes(const RowReduction& given, Operands operands) {
  const RowReduction r = given;  // a copy, which the stores cannot alias
  constexpr size_t kL = kLanes<float>;
  const Floats nothing = Splat<Floats>(Reduction::kNeutral);
  const size_t chained = r.columns / kL / kChains * kChains;  // the rest are taken one by one
  for (ptrdiff_t row = 0; row < ptrdiff_t(r.rows); ++row) {
    const auto column = [&](size_t index) {
      return static_cast<const float*>(operands[1]) + row * r.in_stride +
             ptrdiff_t(index) * r.column_stride;
    };
    Floats totals[kL];
    ORT_RECURRENT_UNROLL
    for (size_t i = 0; i < kL; ++i) totals[i] = nothing;
    if (chained) {
      Floats chains[kL];
      for (size_t i = 0; i < kL; ++i)
        chains[i] =
            ReduceWholeVectors<Reduction>(column(i), chained, ptrdiff_t{kL} * r.column_stride);
      ORT_RECURRENT_UNROLL
      for (size_t i = 0; i < kL; ++i) totals[i] = chains[i];
    }
    for (size_t first = chained * kL; first < r.columns; first += kL) {
      ORT_RECURRENT_UNROLL
      for (size_t i = 0; i < kL; ++i) {
        if (first + i == r.columns) break;
        totals[i] = Reduction::Take(totals[i], WholeVectors()(column(first + i)), nothing);
      }
    }
    ORT_RECURRENT_UNROLL
    for (size_t width = kL; width > 1; width /= 2) {
      ORT_RECURRENT_UNROLL
      for (size_t i = 0; i < width / 2; ++i)
        totals[i] = Reduction::Join(totals[i], totals[width - 1 - i]);
    }
    if (r.divisor != 1) totals[0] = hn::Div(totals[0], Splat<Floats>(r.divisor));
    WholeVectors().Store(totals[0], static_cast<float*>(operands[0]) + row * r.out_stride);
  }
}

enum class Weights { kNone, kByColumn, kByRow };

template <class Reduction, Weights kWeights>
class StencilWalk {
 public:
  StencilWalk(const Stencil& stencil, Operands operands) : s_(stencil), operands_(operands) {}

  HWY_INLINE void Run() const {
    constexpr ptrdiff_t kL = kLanes<float>, kSide = kChains;
    const ptrdiff_t rows = ptrdiff_t(s_.rows), columns = ptrdiff_t(s_.columns);
    const ptrdiff_t whole = columns / kL * kL;
    const FirstLanes rest{size_t(columns - whole)};
    ptrdiff_t row = 0;
    for (; row + kSide <= rows; row += kSide) {
      for (ptrdiff_t c = 0; c < whole; c += kL) Vectors<kChains>(row, c, {1, 0}, WholeVectors());
      if (rest.count) Vectors<kChains>(row, whole, {1, 0}, rest);
    }
    for (; row < rows; ++row) {
      ptrdiff_t c = 0;
      for (; c + kSide * kL <= whole; c += kSide * kL) {
        Vectors<kChains>(row, c, {0, kL}, WholeVectors());
      }
      for (; c < whole; c += kL) Vectors<1>(row, c, {0, 0}, WholeVectors());
      if (rest.count) Vectors<1>(row, whole, {0, 0}, rest);
    }
  }

 private:
  struct Apart {
    ptrdiff_t rows, columns;
  };

  HWY_INLINE Floats Weight(size_t operand, ptrdiff_t at) const {
    if constexpr (kWeights == Weights::kNone) return Splat<Floats>(0);
    const float* weight = static_cast<const float*>(operands_[operand]) + at;
    return kWeights == Weights::kByRow ? hn::Set(Tag<float>(), *weight) : WholeVectors()(weight);
  }

  // kCount vectors of results, side by side.
  template <size_t kCount, class Lanes>
  HWY_INLINE void Vectors(ptrdiff_t row, ptrdiff_t column, Apart apart, Lanes lanes) const {
    const auto offset = [&](size_t i, ptrdiff_t row_stride, bool one_per_row) {
      return (row + ptrdiff_t(i) * apart.rows) * row_stride +
             (one_per_row ? 0 : column + ptrdiff_t(i) * apart.columns);
    };
    // A weighted sum must give the bits that the kernel in depthwise-inl.h does.
    constexpr bool kIsOneChain = kWeights != Weights::kNone;
    constexpr bool kByRow = kWeights == Weights::kByRow;
    const float* const x = static_cast<const float*>(operands_[1]);
    Floats totals[kCount], chains[kCount];
    ORT_RECURRENT_UNROLL
    for (size_t i = 0; i < kCount; ++i) {
      totals[i] = kWeights == Weights::kNone ? Splat<Floats>(Reduction::kNeutral)
                                             : Weight(3, offset(i, s_.bias.row_stride, kByRow));
    }
    for (ptrdiff_t outer = 0; outer < ptrdiff_t(s_.outer.count); ++outer) {
      for (ptrdiff_t inner = 0; inner < ptrdiff_t(s_.inner.count);) {
        ORT_RECURRENT_UNROLL
        for (size_t i = 0; i < kCount; ++i)
          chains[i] = kIsOneChain ? totals[i] : Splat<Floats>(Reduction::kNeutral);
        const ptrdiff_t end = ptrdiff_t(Least(s_.inner.count, size_t(inner) + kChainLength));
        for (; inner < end; ++inner) {
          const float* tap = x + outer * s_.outer.x_stride + inner * s_.inner.x_stride;
          const ptrdiff_t weight = outer * s_.outer.weight_stride + inner * s_.inner.weight_stride;
          ORT_RECURRENT_UNROLL
          for (size_t i = 0; i < kCount; ++i) {
            chains[i] =
                Reduction::Take(chains[i], lanes(tap + offset(i, s_.x_stride, false)),
                                Weight(2, weight + offset(i, s_.weights.row_stride, kByRow)));
          }
        }
        ORT_RECURRENT_UNROLL
        for (size_t i = 0; i < kCount; ++i)
          totals[i] = kIsOneChain ? chains[i] : Reduction::Join(totals[i], chains[i]);
      }
    }
    ORT_RECURRENT_UNROLL
    for (size_t i = 0; i < kCount; ++i) {
      if (s_.divisor != 1) totals[i] = hn::Div(totals[i], Splat<Floats>(s_.divisor));
      ApplyEpilogue(s_.epilogue, [&](auto apply) __attribute__((always_inline)) {
        totals[i] = apply(totals[i]);
      });
      lanes.Store(totals[i], static_cast<float*>(operands_[0]) + offset(i, s_.out_stride, false));
    }
  }

  const Stencil s_;  // a copy, which the stores cannot alias
  const Operands operands_;
};

template <class Reduction, Weights kWeights = Weights::kNone>
void ReduceTaps(const Stencil& stencil, Operands operands) {
  StencilWalk<Reduction, kWeights>(stencil, operands).Run();
}

void WeightedSum(const Stencil& stencil, Operands operands) {
  if (stencil.weights.one_per_row)
    return ReduceTaps<SummingProducts, Weights::kByRow>(stencil, operands);
  ReduceTaps<SummingProducts, Weights::kByColumn>(stencil, operands);
}

template <class Reduction>
constexpr ReductionKernel ReductionOf(const char* name) {
  return {name, ReduceRows<Reduction>, ReduceRowsInLanes<Reduction>, ReduceTaps<Reduction>};
}

constexpr ReductionKernel kReductions[] = {
    ReductionOf<Summing>("ReduceSum"),      ReductionOf<SummingSquares>("ReduceSumSquare"),
    ReductionOf<Multiplying>("ReduceProd"), ReductionOf<Maximising>("ReduceMax"),
    ReductionOf<Minimising>("ReduceMin"),   {},
};

}  // namespace
}  // namespace ort_recurrent::kernels
