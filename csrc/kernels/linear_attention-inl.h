// The recurrence of linear attention. The columns of a head's state are independent, so a few
// vectors of them at a time go through every token, and stay in L1.
#pragma once

#include "kernels/arrays.h"
#include "kernels/product-inl.h"

namespace ort_recurrent::kernels {
namespace {

constexpr size_t kStateVectors = kManyRegisters ? LinearAttention::kMostVectors : 2;

// kVectors of a state's columns. `Lanes` loads and stores the last of them.
template <size_t kVectors, class Lanes>
class StateColumns {
  using A = LinearAttention;

 public:
  StateColumns(const A& attention, Operands operands, size_t column, float* workspace, Lanes last)
      : a_(attention), operands_(operands), column_(column), workspace_(workspace), last_(last) {}

  // A token's update and first query share one sweep with the next token's decay, if they can.
  void Run() {
    Rows state{At(A::kPast) + column_, a_.strides[A::kPast].row};
    const Rows present{At(A::kPresent) + column_, a_.strides[A::kPresent].row};
    const Rows kept = a_.tokens == 1 ? present : Rows{workspace_, kVectors * kLanes<float>};
    const bool prepares = a_.decays || a_.corrects;
    bool is_prepared = !prepares;
    for (size_t t = 0; t < a_.tokens; ++t) {
      if (!is_prepared) {
        Sweep<false, false, true>(state, kept, t, 0);
        state = kept;
      }
      const bool is_last = t + 1 == a_.tokens,
                 looks_ahead = prepares && !is_last && a_.queries == 1;
      const Rows next = is_last ? present : kept;
      FindUpdate(t);
      if (looks_ahead) {
        Sweep<true, true, true>(state, next, t, 0);
      } else {
        Sweep<true, true, false>(state, next, t, 0);
      }
      state = next;
      is_prepared = looks_ahead || !prepares;
      for (size_t query = 1; query < a_.queries; ++query)
        Sweep<false, true, false>(state, state, t, query);
    }
  }

 private:
  struct Rows {
    float* data;
    ptrdiff_t stride;
  };

  HWY_INLINE float* At(A::Operand operand, size_t token = 0, size_t row = 0) const {
    return static_cast<float*>(operands_[operand]) + ptrdiff_t(token) * a_.strides[operand].token +
           ptrdiff_t(row) * a_.strides[operand].row;
  }
  HWY_INLINE Vec<float> Load(const float* row, size_t v) const {
    return v + 1 < kVectors ? WholeVectors()(row + v * kLanes<float>)
                            : last_(row + v * kLanes<float>);
  }
  HWY_INLINE void Store(Vec<float> value, float* row, size_t v) const {
    if (v + 1 < kVectors) return WholeVectors().Store(value, row + v * kLanes<float>);
    last_.Store(value, row + v * kLanes<float>);
  }

  HWY_INLINE void FindUpdate(size_t t) {
    for (size_t v = 0; v < kVectors; ++v) {
      update_[v] = Load(At(A::kValue, t) + column_, v);
      if (a_.corrects)
        update_[v] =
            hn::Mul(hn::Set(Tag<float>(), *At(A::kRate, t)), hn::Sub(update_[v], recalled_[v]));
    }
  }

  // One pass over the rows, which may add token t's update, answer a query of it, and then prepare
  // for the next update: decay the state, and recall what it holds for that key.
  template <bool kUpdates, bool kAnswers, bool kPrepares>
  HWY_NOINLINE void Sweep(Rows from, Rows to, size_t t, size_t query) {
    const Tag<float> d;
    const size_t next = t + kUpdates, depth = a_.depth;
    const float *const q = At(A::kQuery, t, query), *const k = At(A::kKey, t);
    const float* const next_k = kPrepares ? At(A::kKey, next) : nullptr;
    const float* const decay = kPrepares ? At(A::kDecay, next) : nullptr;
    const ptrdiff_t decay_stride = a_.strides[A::kDecay].row;
    Vec<float> update[kVectors], answer[kVectors], recalled[kVectors];
    ORT_RECURRENT_UNROLL
    for (size_t v = 0; v < kVectors; ++v) {
      answer[v] = recalled[v] = hn::Zero(d);
      update[v] = kUpdates ? update_[v] : hn::Zero(d);
    }
    for (ptrdiff_t i = 0; i < ptrdiff_t(depth); ++i) {
      Vec<float> s[kVectors];
      ORT_RECURRENT_UNROLL
      for (size_t v = 0; v < kVectors; ++v) {
        s[v] = Load(from.data + i * from.stride, v);
        if constexpr (kUpdates) s[v] = hn::MulAdd(hn::Set(d, k[i]), update[v], s[v]);
        if constexpr (kAnswers) answer[v] = hn::MulAdd(hn::Set(d, q[i]), s[v], answer[v]);
        if constexpr (kPrepares) {
          s[v] = hn::Mul(hn::Set(d, decay[i * decay_stride]), s[v]);
          recalled[v] = hn::MulAdd(hn::Set(d, next_k[i]), s[v], recalled[v]);
        }
      }
      if constexpr (kUpdates || kPrepares) {
        ORT_RECURRENT_UNROLL
        for (size_t v = 0; v < kVectors; ++v) Store(s[v], to.data + i * to.stride, v);
      }
    }
    ORT_RECURRENT_UNROLL
    for (size_t v = 0; v < kVectors; ++v) {
      if constexpr (kPrepares) recalled_[v] = recalled[v];
      if constexpr (kAnswers)
        Store(hn::Mul(answer[v], hn::Set(d, a_.scale)), At(A::kOutput, t, query) + column_, v);
    }
  }

  Vec<float> update_[kVectors], recalled_[kVectors];
  const A& a_;
  const Operands operands_;
  const size_t column_;
  float* const workspace_;
  const Lanes last_;
};

void AttendLinearly(const LinearAttention& attention, Operands operands, float* workspace) {
  constexpr size_t kL = kLanes<float>;
  size_t column = 0;
  const auto run = [&]<size_t kVectors>() {
    for (; column + kVectors * kL <= attention.width; column += kVectors * kL)
      StateColumns<kVectors, WholeVectors>(attention, operands, column, workspace, {}).Run();
  };
  // With one token the time goes to moving the state, which is quickest in whole rows.
  if (attention.tokens == 1) run.template operator()<2 * kStateVectors>();
  run.template operator()<kStateVectors>();
  run.template operator()<2>();
  run.template operator()<1>();
  if (const size_t rest = attention.width - column)
    StateColumns<1, FirstLanes>(attention, operands, column, workspace, {rest}).Run();
}

}  // namespace
}  // namespace ort_recurrent::kernels
