// Steps of cells so small that several share a vector. Each has a group of kWidth lanes, and its
// own weights in them. It sums and rounds as a product and FinishGates do.
#pragma once

#include "kernels/gates-inl.h"
#include "kernels/product-inl.h"

namespace ort_recurrent::kernels {
namespace {

template <size_t kWidth>
struct LaneGroups {
  static constexpr size_t kCount = kLanes<float> / kWidth;

  // Fills each group from its own address. `address(group)` may be null, for zeros.
  template <class D, class Address>
  static HWY_INLINE hn::Vec<D> Load(D d, size_t count, const Address& address, size_t first = 0) {
    if constexpr (hn::MaxLanes(D()) == kWidth) {
      const float* const from = address(first);
      if (!from) return hn::Zero(d);
      return count == kWidth ? hn::LoadU(d, from) : hn::LoadN(d, from, count);
    } else {
      const hn::Half<D> half;
      return hn::Combine(d, Load(half, count, address, first + hn::MaxLanes(half) / kWidth),
                         Load(half, count, address, first));
    }
  }

  // A group whose address is null is dropped.
  template <class V, class Address>
  static HWY_INLINE void Store(V v, size_t count, const Address& address, size_t first = 0) {
    const hn::DFromV<V> d;
    if constexpr (hn::MaxLanes(d) == kWidth) {
      float* const to = address(first);
      if (to) count == kWidth ? hn::StoreU(v, d, to) : hn::StoreN(v, d, to, count);
    } else {
      const hn::Half<decltype(d)> half;
      Store(hn::LowerHalf(half, v), count, address, first);
      Store(hn::UpperHalf(half, v), count, address, first + hn::MaxLanes(half) / kWidth);
    }
  }

  // Adds to each gate's sum the first `count` values of each group of x, times their weights.
  template <size_t kGates>
  static HWY_INLINE void Multiply(Floats x, size_t count, const float* weights,
                                  Floats (&sums)[kGates]) {
    const Tag<float> d;
    const hn::RebindToSigned<Tag<float>> numbers;
    const auto starts = hn::AndNot(hn::Set(numbers, int32_t{kWidth - 1}), hn::Iota(numbers, 0));
    ORT_RECURRENT_UNROLL
    for (size_t k = 0; k < kWidth; ++k) {
      if (k == count) break;
      const Floats spread = hn::TableLookupLanes(
          x, hn::IndicesFromVec(d, hn::Add(starts, hn::Set(numbers, int32_t(k)))));
      ORT_RECURRENT_UNROLL
      for (size_t g = 0; g < kGates; ++g)
        sums[g] =
            hn::MulAdd(spread, hn::Load(d, weights + (k * kGates + g) * kLanes<float>), sums[g]);
    }
  }
};

template <GateStage kStage, bool kClipsNan, size_t kWidth>
class PackedCellSteps {
 public:
  static void Run(const PackedCells& cells, float* workspace) {
    const size_t vectors = CeilDiv(cells.rows * cells.track_count, Groups::kCount);
    PackedCellSteps steps(cells, workspace);
    if (!cells.has_weights) steps.FillPatterns(workspace);
    for (size_t first = 0, count; first < vectors; first += count) {
      count = NextPiece(vectors - first, kAtOnce);
      count == 1 ? steps.RunVectors<1>(first, 1) : steps.RunVectors<kAtOnce>(first, count);
    }
  }

 private:
  using Groups = LaneGroups<kWidth>;
  using Track = PackedCells::Track;
  static constexpr size_t kGates = GateCount(kStage), kL = kLanes<float>;
  // A step is one long chain of latencies, so several vectors take theirs side by side.
  static constexpr size_t kAtOnce = 6;

  struct Vector {
    HWY_ALIGN float h[kL], c[kL], projected[kGates * kL], recurrent[kGates * kL];
    const float* weights;
    // By group. Those past the last cell repeat it, and store nothing.
    const Track* tracks[Groups::kCount];
    ptrdiff_t rows[Groups::kCount];
    const float* x[Groups::kCount];
    float* y[Groups::kCount];
    size_t live;
  };

  PackedCellSteps(const PackedCells& cells, const float* weights)
      : all_(cells), weights_(weights) {}

  void FillPatterns(float* workspace) const {
    for (size_t pattern = 0; pattern < patterns_; ++pattern) {
      float* next = workspace + pattern * pattern_size_;
      const auto add = [&](const float* Track::* source, size_t depth, size_t gate_stride) {
        const float* from[Groups::kCount];
        for (size_t group = 0; group < Groups::kCount; ++group)
          from[group] =
              all_.tracks[(pattern * Groups::kCount + group) & (all_.track_count - 1)].*source;
        for (size_t k = 0; k < depth; ++k) {
          ORT_RECURRENT_UNROLL
          for (size_t g = 0; g < kGates; ++g, next += kL) {
            const size_t offset = g * gate_stride + k * all_.panel_lanes;
            hn::Store(Groups::Load(d, kWidth,
                                   [&](size_t i) { return from[i] ? from[i] + offset : nullptr; }),
                      d, next);
          }
        }
      };
      add(&Track::input_bias, 1, all_.panel_lanes);
      add(&Track::recurrent_bias, 1, all_.panel_lanes);
      add(&Track::recurrent_weights, all_.hidden, all_.recurrent_panel_stride);
      add(&Track::input_weights, all_.inputs, all_.input_panel_stride);
    }
  }

  static HWY_INLINE float* RowOf(const PackedCells::Rows& rows, ptrdiff_t row) {
    return rows.first ? rows.first + row * rows.stride : nullptr;
  }

  HWY_INLINE void Begin(Vector& v, size_t index) const {
    const size_t cells = all_.rows * all_.track_count, first = index * Groups::kCount;
    const int shift = __builtin_ctz(unsigned(all_.track_count));
    v.weights = weights_ + (index & (patterns_ - 1)) * pattern_size_;
    v.live = Least(Groups::kCount, cells - first);
    ORT_RECURRENT_UNROLL
    for (size_t group = 0; group < Groups::kCount; ++group) {
      const size_t cell = Least(first + group, cells - 1);
      const Track& track = *(v.tracks[group] = &all_.tracks[cell & (all_.track_count - 1)]);
      const ptrdiff_t row = v.rows[group] = ptrdiff_t(cell >> shift);
      v.x[group] = RowOf(track.x, row);
      v.y[group] = group < v.live ? RowOf(track.y, row) : nullptr;
    }
    const auto load = [&](PackedCells::Rows Track::* state) __attribute__((always_inline)) {
      return Groups::Load(d, all_.hidden,
                          [&](size_t i) { return RowOf(v.tracks[i]->*state, v.rows[i]); });
    };
    hn::Store(load(&Track::first_h), d, v.h);
    if constexpr (kStage == GateStage::kLstm) hn::Store(load(&Track::first_c), d, v.c);
  }

  HWY_INLINE void End(const Vector& v) const {
    const auto store = [&](const float* values, PackedCells::Rows Track::* state)
                           __attribute__((always_inline)) {
                             Groups::Store(hn::Load(d, values), all_.hidden, [&](size_t i) {
                               return i < v.live ? RowOf(v.tracks[i]->*state, v.rows[i]) : nullptr;
                             });
                           };
    store(v.h, &Track::last_h);
    if constexpr (kStage == GateStage::kLstm) store(v.c, &Track::last_c);
  }

  static HWY_INLINE void StoreSums(const Floats (&sums)[kGates], const float* bias, float* to) {
    ORT_RECURRENT_UNROLL
    for (size_t g = 0; g < kGates; ++g)
      hn::Store(hn::Add(sums[g], hn::Load(d, bias + g * kL)), d, to + g * kL);
  }

  HWY_INLINE void Project(Vector& v, ptrdiff_t step) const {
    const auto x_at = [&](size_t offset, size_t count) __attribute__((always_inline)) {
      return Groups::Load(d, count, [&](size_t i) {
        const float* const x = v.x[i] + step * v.tracks[i]->x_step + offset;
        if (!x) HWY_UNREACHABLE;
        return x;
      });
    };
    if (all_.inputs == 0) {
      ORT_RECURRENT_UNROLL
      for (size_t g = 0; g < kGates; ++g)
        hn::Store(x_at(g * all_.panel_lanes, kWidth), d, v.projected + g * kL);
      return;
    }
    Floats sums[kGates];
    ORT_RECURRENT_UNROLL
    for (size_t g = 0; g < kGates; ++g) sums[g] = hn::Zero(d);
    for (size_t k = 0; k < all_.inputs; k += kWidth) {
      const size_t count = Least(kWidth, all_.inputs - k);
      Groups::Multiply(x_at(k, count), count,
                       v.weights + (PackedCells::kFirstRow + all_.hidden + k) * kGates * kL, sums);
    }
    StoreSums(sums, v.weights + PackedCells::kInputBias * kGates * kL, v.projected);
  }

  // A vector that is alone stays in registers.
  template <size_t kMost>
  HWY_INLINE void RunVectors(size_t first, size_t count) const {
    const UsualActivations<float, kClipsNan> activations({});
    const auto unit = [](Vector& v) {
      return Unit<float>{v.projected, v.recurrent, v.h, v.c, nullptr};
    };
    if constexpr (kMost == 1) count = 1;
    Vector vectors[kMost];
    for (size_t i = 0; i < count; ++i) Begin(vectors[i], first + i);
    for (ptrdiff_t step = 0; step < ptrdiff_t(all_.steps); ++step) {
      for (size_t i = 0; i < count; ++i) {
        Vector& v = vectors[i];
        Project(v, step);
        Floats sums[kGates];
        ORT_RECURRENT_UNROLL
        for (size_t g = 0; g < kGates; ++g) sums[g] = hn::Zero(d);
        Groups::Multiply(hn::Load(d, v.h), all_.hidden,
                         v.weights + PackedCells::kFirstRow * kGates * kL, sums);
        StoreSums(sums, v.weights + PackedCells::kRecurrentBias * kGates * kL, v.recurrent);
        PrepareState<kStage>(unit(v), activations);
      }
      for (size_t i = 0; i < count; ++i) {
        Vector& v = vectors[i];
        const Floats next = NextState<kStage>(unit(v), activations);
        hn::Store(next, d, v.h);
        Groups::Store(next, all_.hidden, [&](size_t group) {
          return v.y[group] ? v.y[group] + step * v.tracks[group]->y_step : nullptr;
        });
      }
    }
    for (size_t i = 0; i < count; ++i) End(vectors[i]);
  }

  static constexpr Tag<float> d{};
  const PackedCells all_;  // a copy, which the stores cannot alias
  const float* const weights_;
  const size_t pattern_size_ = (PackedCells::kFirstRow + all_.hidden + all_.inputs) * kGates * kL;
  // With more tracks than groups, the vectors take turns at them.
  const size_t patterns_ = CeilDiv(all_.track_count, Groups::kCount);
};

template <GateStage kStage, bool kClipsNan>
void StepPackedCells(const PackedCells& cells, float* workspace) {
  if constexpr (kLanes<float> > 8) {
    if (cells.hidden > 4) return PackedCellSteps<kStage, kClipsNan, 8>::Run(cells, workspace);
  }
  if constexpr (kLanes<float> > 4) PackedCellSteps<kStage, kClipsNan, 4>::Run(cells, workspace);
}

}  // namespace
}  // namespace ort_recurrent::kernels
