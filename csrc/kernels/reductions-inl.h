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
  static constexpr float kNeutral = 1;
  static HWY_INLINE Floats Join(Floats a, Floats b) { return hn::Mul(a, b); }
  static HWY_INLINE Floats Take(Floats total, Floats x, Floats) { return Join(total, x); }
};

struct Maximising {
  static constexpr float kNeutral = -INFINITY;
  static HWY_INLINE Floats Join(Floats a, Floats b) { return Larger(a, b); }
  static HWY_INLINE Floats Take(Floats total, Floats x, Floats) { return Join(total, x); }
};

struct Minimising {
  static constexpr float kNeutral = INFINITY;
  static HWY_INLINE Floats Join(Floats a, Floats b) { return Smaller(a, b); }
  static HWY_INLINE Floats Take(Floats total, Floats x, Floats) { return Join(total, x); }
};

// Independent chains that hide the latency of a reduction.
constexpr size_t kChains = 4;
// A chain restarts this often, which keeps the rounding error of a long sum small.
constexpr size_t kChainLength = 128;

template <class Reduction>
HWY_INLINE Floats ReduceWholeVectors(const float* in, size_t count) {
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
        chains[i] = Reduction::Take(chains[i], load(in + (done + i) * kLanes<float>), nothing);
      }
    }
    total = Reduction::Join(total, Reduction::Join(Reduction::Join(chains[0], chains[1]),
                                                   Reduction::Join(chains[2], chains[3])));
  }
  for (; done < count; ++done)
    total = Reduction::Take(total, load(in + done * kLanes<float>), nothing);
  return total;
}

template <class Reduction>
HWY_INLINE float JoinLanes(Floats total) {
  const Tag<float> d;
  if constexpr (kLanes<float> >= 16) total = Reduction::Join(total, hn::Reverse(d, total));
  if constexpr (kLanes<float> >= 8) total = Reduction::Join(total, hn::Reverse8(d, total));
  total = Reduction::Join(total, hn::Reverse4(d, total));
  return hn::GetLane(Reduction::Join(total, hn::Reverse2(d, total)));
}

template <class Reduction>
HWY_INLINE float ReduceRow(const float* in, size_t columns) {
  const Floats nothing = Splat<Floats>(Reduction::kNeutral);
  Floats total = ReduceWholeVectors<Reduction>(in, columns / kLanes<float>);
  if (const size_t rest = columns % kLanes<float>) {
    const Floats last = hn::LoadNOr(nothing, Tag<float>(), in + columns - rest, rest);
    total = Reduction::Take(total, last, nothing);
  }
  return JoinLanes<Reduction>(total);
}

template <class Reduction>
void ReduceRows(const RowReduction& given, Operands operands) {
  const RowReduction reduction = given;  // a copy, which the stores cannot alias
  for (ptrdiff_t row = 0; row < ptrdiff_t(reduction.rows); ++row) {
    const float* in = static_cast<const float*>(operands[1]) + row * reduction.in_stride;
    const float result = ReduceRow<Reduction>(in, reduction.columns);
    static_cast<float*>(operands[0])[row * reduction.out_stride] =
        reduction.divisor == 1 ? result : result / reduction.divisor;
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
  return {name, ReduceRows<Reduction>, ReduceTaps<Reduction>};
}

constexpr ReductionKernel kReductions[] = {
    ReductionOf<Summing>("ReduceSum"),      ReductionOf<SummingSquares>("ReduceSumSquare"),
    ReductionOf<Multiplying>("ReduceProd"), ReductionOf<Maximising>("ReduceMax"),
    ReductionOf<Minimising>("ReduceMin"),   {nullptr, nullptr, nullptr},
};

}  // namespace
}  // namespace ort_recurrent::kernels
