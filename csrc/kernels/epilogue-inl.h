// The activations that a product or a stencil applies to its sums while they are in registers.
// Each rounds as the instructions that it stands for do.
#pragma once

#include "kernels/activations-inl.h"

namespace ort_recurrent::kernels {
namespace {

// Calls for_each_sum with the epilogue as a function of one vector, unless it does nothing.
template <class ForEachSum>
HWY_INLINE void ApplyEpilogue(const Epilogue& epilogue, ForEachSum for_each_sum) {
  if (epilogue.kind == Epilogue::kNone) return;
  const Tag<float> d;
  const Floats slope = hn::Set(d, epilogue.slope);
  if (epilogue.kind == Epilogue::kLeaky) {
    return for_each_sum([&](Floats x) __attribute__((always_inline)) {
      return Activate(ActivationKind::kLeakyRelu, x, slope, slope);
    });
  }
  const Floats low = hn::Set(d, epilogue.low), high = hn::Set(d, epilogue.high);
  if (epilogue.kind == Epilogue::kClip) {
    return for_each_sum(
        [&](Floats x) __attribute__((always_inline)) { return AtMost(AtLeast(x, low), high); });
  }
  const Floats shift = hn::Set(d, epilogue.shift);
  for_each_sum([&](Floats x) __attribute__((always_inline)) {
    return hn::Mul(x, AtMost(AtLeast(hn::Add(hn::Mul(slope, x), shift), low), high));
  });
}

}  // namespace
}  // namespace ort_recurrent::kernels
