// Steps of a layer with one caller or frame in each lane. It sums and rounds as a product and
// FinishGates do.
#pragma once

#include "kernels/gates-inl.h"
#include "kernels/product-inl.h"

namespace ort_recurrent::kernels {
namespace {

// Sets sums[unit][gate] to the weights times the vectors of x, which lie `stride` apart.
template <size_t kGates>
HWY_INLINE void MultiplyInLanes(const CellsInLanes::Weights& weights, size_t panel_lanes,
                                size_t units, const float* x, ptrdiff_t stride, float* sums) {
  constexpr size_t kUnits = CellsInLanes::kUnitsPerBlock / (kManyRegisters || kGates < 4 ? 1 : 2);
  const Tag<float> d;
  for (size_t unit = 0, panel = 0, lane = 0; unit < units; unit += kUnits, lane += kUnits) {
    if (lane == panel_lanes) lane = 0, panel += kGates;
    Floats totals[kUnits * kGates];
    ORT_RECURRENT_UNROLL
    for (size_t i = 0; i < kUnits * kGates; ++i) totals[i] = hn::Zero(d);
    const float* const first = weights.panels + panel * weights.panel_stride + lane;
    for (size_t k = 0; k < weights.depth; ++k) {
      const Floats value = hn::LoadU(d, x + ptrdiff_t(k) * stride);
      ORT_RECURRENT_UNROLL
      for (size_t i = 0; i < kUnits * kGates; ++i) {
        const float weight =
            first[i % kGates * weights.panel_stride + k * panel_lanes + i / kGates];
        totals[i] = hn::MulAdd(value, hn::Set(d, weight), totals[i]);
      }
    }
    if (weights.bias) {
      ORT_RECURRENT_UNROLL
      for (size_t i = 0; i < kUnits * kGates; ++i) {
        const float bias = weights.bias[(panel + i % kGates) * panel_lanes + lane + i / kGates];
        totals[i] = hn::Add(totals[i], hn::Set(d, bias));
      }
    }
    ORT_RECURRENT_UNROLL
    for (size_t i = 0; i < kUnits * kGates; ++i)
      hn::Store(totals[i], d, sums + (unit * kGates + i) * kLanes<float>);
  }
}

template <GateStage kStage, bool kClipsNan>
class CellStepsInLanes {
 public:
  CellStepsInLanes(const CellsInLanes& cells, float* workspace)
      : all_(cells),
        hidden_(cells.directions[0].recurrent.depth),
        room_(CeilDiv(hidden_, CellsInLanes::kUnitsPerBlock) * CellsInLanes::kUnitsPerBlock),
        projected_(workspace),
        recurrent_(projected_ + cells.direction_count * room_ * kGates * kL),
        h_(recurrent_ + cells.direction_count * room_ * kGates * kL),
        c_(h_ + cells.direction_count * room_ * kL) {}

  HWY_INLINE void RunRow(ptrdiff_t row) const {
    Load(&Direction::first_h, row, h_);
    if constexpr (kStage == GateStage::kLstm) Load(&Direction::first_c, row, c_);
    for (ptrdiff_t step = 0; step < ptrdiff_t(all_.steps); ++step) {
      Step(row, step);
      Store(h_, &Direction::y, row, step);
    }
    Store(h_, &Direction::last_h, row, 0);
    if constexpr (kStage == GateStage::kLstm) Store(c_, &Direction::last_c, row, 0);
  }

 private:
  using Direction = CellsInLanes::Direction;
  using Role = CellsInLanes::Vectors Direction::*;
  static constexpr size_t kGates = GateCount(kStage), kL = kLanes<float>;
  static constexpr Tag<float> d{};

  // The directions go side by side, so that their chains of latencies overlap.
  HWY_INLINE void Step(ptrdiff_t row, ptrdiff_t step) const {
    for (size_t i = 0; i < all_.direction_count; ++i) {
      const Direction& direction = all_.directions[i];
      const CellsInLanes::Vectors& x = direction.x;
      const size_t sums = i * room_ * kGates * kL;
      MultiplyInLanes<kGates>(direction.input, all_.panel_lanes, hidden_,
                              x.first + row * x.row + step * x.step, x.feature, projected_ + sums);
      MultiplyInLanes<kGates>(direction.recurrent, all_.panel_lanes, hidden_, h_ + i * room_ * kL,
                              kL, recurrent_ + sums);
    }
    const UsualActivations<float, kClipsNan> activations({});
    ForEachUnit([&](const Unit<float>& unit, float*)
                    __attribute__((always_inline)) { PrepareState<kStage>(unit, activations); });
    ForEachUnit([&](const Unit<float>& unit, float* h) __attribute__((always_inline)) {
      hn::Store(NextState<kStage>(unit, activations), d, h);
    });
  }

  template <class Visit>
  HWY_INLINE void ForEachUnit(const Visit& visit) const {
    for (size_t i = 0; i < all_.direction_count; ++i) {
      for (size_t at = i * room_ * kL; at < (i * room_ + hidden_) * kL; at += kL) {
        visit({projected_ + at * kGates, recurrent_ + at * kGates, h_ + at, c_ + at, nullptr},
              h_ + at);
      }
    }
  }

  HWY_INLINE void Load(Role role, ptrdiff_t row, float* state) const {
    for (size_t i = 0; i < all_.direction_count; ++i) {
      const CellsInLanes::Vectors from = all_.directions[i].*role;
      for (size_t unit = 0; unit < hidden_; ++unit) {
        const ptrdiff_t at = row * from.row + ptrdiff_t(unit) * from.feature;
        hn::Store(from.first ? hn::LoadU(d, from.first + at) : hn::Zero(d), d,
                  state + (i * room_ + unit) * kL);
      }
    }
  }

  HWY_INLINE void Store(const float* state, Role role, ptrdiff_t row, ptrdiff_t step) const {
    for (size_t i = 0; i < all_.direction_count; ++i) {
      const CellsInLanes::Vectors to = all_.directions[i].*role;
      for (size_t unit = 0; to.first && unit < hidden_; ++unit) {
        hn::StoreU(hn::Load(d, state + (i * room_ + unit) * kL), d,
                   to.first + row * to.row + step * to.step + ptrdiff_t(unit) * to.feature);
      }
    }
  }

  const CellsInLanes all_;  // a copy, which the stores cannot alias
  const size_t hidden_, room_;
  float *const projected_, *const recurrent_, *const h_, *const c_;  // each [direction][room]
};

template <GateStage kStage, bool kClipsNan>
void StepCellsInLanes(const CellsInLanes& cells, float* workspace) {
  const CellStepsInLanes<kStage, kClipsNan> steps(cells, workspace);
  for (size_t row = 0; row < cells.rows; ++row) steps.RunRow(ptrdiff_t(row));
}

}  // namespace
}  // namespace ort_recurrent::kernels
