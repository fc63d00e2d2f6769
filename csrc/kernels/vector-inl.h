// Vector helpers shared by the kernels. Every *-inl.h file is compiled once for each instruction
// set, through target.cc. They keep to an unnamed namespace and use no inline function of the
// standard library, or the linker could hand AVX-512 code to a caller on any CPU.
#pragma once

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include "kernels/api.h"

namespace ort_recurrent::kernels {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

template <class T>
using Tag = hn::ScalableTag<T>;
template <class T>
using Vec = hn::Vec<Tag<T>>;
template <class T>
constexpr size_t kLanes = hn::MaxLanes(Tag<T>());

#if defined(__clang__)
#define ORT_RECURRENT_UNROLL _Pragma("unroll")
#else
#define ORT_RECURRENT_UNROLL _Pragma("GCC unroll 32")
#endif

constexpr size_t Least(size_t a, size_t b) { return a < b ? a : b; }
constexpr size_t CeilDiv(size_t a, size_t b) { return (a + b - 1) / b; }

template <class V>
HWY_INLINE V Splat(double value) {
  return hn::Set(hn::DFromV<V>(), static_cast<hn::TFromV<V>>(value));
}

// Bounds that let a NaN in `x` through. On x86, min and max return their second operand for NaN.
template <class V>
HWY_INLINE V AtMost(V x, V high) {
  return HWY_ARCH_X86 ? hn::Min(high, x) : hn::IfThenElse(hn::Gt(x, high), high, x);
}

template <class V>
HWY_INLINE V AtLeast(V x, V low) {
  return HWY_ARCH_X86 ? hn::Max(low, x) : hn::IfThenElse(hn::Lt(x, low), low, x);
}

// With kClipsNan, NaN gives `high`. That costs nothing more: x86 returns its second operand.
template <bool kClipsNan = false, class V>
HWY_INLINE V Within(V x, double low, double high) {
  const V raised = AtLeast(x, Splat<V>(low)), top = Splat<V>(high);
  if constexpr (!kClipsNan) return AtMost(raised, top);
  return HWY_ARCH_X86 ? hn::Min(raised, top) : hn::IfThenElse(hn::Lt(raised, top), raised, top);
}

// x / scale, between two bounds. NaN takes the lower one, as it does in ORT's quantisation.
template <class V>
HWY_INLINE V StepsWithin(V x, V scale, V low, V high) {
  const V steps = hn::Div(x, scale);
  return AtMost(hn::IfThenElse(hn::Gt(steps, low), steps, low), high);
}

// Stores as many of the first lanes as the low bits of `count` say: half a vector, a quarter and so
// on.
template <class V, class T>
HWY_INLINE void StoreInPieces(V v, T* to, size_t count) {
  const hn::Half<hn::DFromV<V>> half;
  auto piece = hn::LowerHalf(half, v);
  if (count & hn::MaxLanes(half)) {
    hn::StoreU(piece, half, to);
    to += hn::MaxLanes(half);
    piece = hn::UpperHalf(half, v);
  }
  if constexpr (hn::MaxLanes(half) > 1) StoreInPieces(piece, to, count);
}

// AVX2's masked store takes some twenty cycles on AMD's processors.
template <class T>
HWY_INLINE void StoreFirst(Vec<T> v, T* to, size_t count) {
  if constexpr (HWY_TARGET != HWY_AVX2) {
    hn::StoreN(v, Tag<T>(), to, count);
  } else if (count >= kLanes<T>) {
    hn::StoreU(v, Tag<T>(), to);
  } else {
    StoreInPieces(v, to, count);
  }
}

// The two ways to load and store floats, for code that is written once for both.
struct WholeVectors {
  HWY_INLINE Vec<float> operator()(const float* from) const {
    return hn::LoadU(Tag<float>(), from);
  }
  HWY_INLINE void Store(Vec<float> v, float* to) const { hn::StoreU(v, Tag<float>(), to); }
};

struct FirstLanes {
  size_t count;

  HWY_INLINE Vec<float> operator()(const float* from) const {
    return hn::LoadN(Tag<float>(), from, count);
  }
  HWY_INLINE void Store(Vec<float> v, float* to) const { StoreFirst(v, to, count); }
};

// For functions that are too rare to deserve vector code.
template <class V, class Function>
HWY_INLINE V EachLane(V a, V b, Function function) {
  using T = hn::TFromV<V>;
  T first[kLanes<T>], second[kLanes<T>];
  hn::StoreU(a, Tag<T>(), first);
  hn::StoreU(b, Tag<T>(), second);
  for (size_t i = 0; i < kLanes<T>; ++i) {
    first[i] = static_cast<T>(function(first[i], second[i]));
  }
  return hn::LoadU(Tag<T>(), first);
}

template <class V>
HWY_INLINE V EachLane(V x, double (*function)(double)) {
  return EachLane(x, x, [function](double value, double) { return function(value); });
}

}  // namespace
}  // namespace ort_recurrent::kernels
