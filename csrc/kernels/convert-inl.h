// Between float32 and the 16-bit types. Narrowing rounds to nearest, ties to even.
#pragma once

#include "kernels/vector-inl.h"

namespace ort_recurrent::kernels {
namespace {

using HalfBits = hn::Rebind<uint16_t, Tag<float>>;

template <class Half>
void Widen(const uint16_t* in, size_t count, float* out) {
  for (size_t i = 0; i < count; i += kLanes<float>) {
    const auto bits = hn::LoadN(HalfBits(), in + i, count - i);
    const auto half = hn::BitCast(hn::Rebind<Half, Tag<float>>(), bits);
    Vec<float> wide = hn::PromoteTo(Tag<float>(), half);
    if constexpr (hwy::IsSame<Half, hwy::float16_t>()) {
      // Highway's emulation leaves infinity and NaN undefined.
      const Tag<uint32_t> d;
      const auto raw = hn::PromoteTo(d, bits), exponent = hn::Set(d, 0x7C00);
      const auto special =
          hn::Or3(hn::ShiftLeft<31>(hn::ShiftRight<15>(raw)), hn::Set(d, 0x7F800000),
                  hn::ShiftRight<1>(hn::ShiftLeft<14>(raw)));
      wide = hn::BitCast(Tag<float>(), hn::IfThenElse(hn::Eq(hn::And(raw, exponent), exponent),
                                                      special, hn::BitCast(d, wide)));
    }
    hn::StoreN(wide, Tag<float>(), out + i, count - i);
  }
}

template <class Half>
void Narrow(const float* in, size_t count, uint16_t* out) {
  for (size_t i = 0; i < count; i += kLanes<float>) {
    const Vec<float> wide = hn::LoadN(Tag<float>(), in + i, count - i);
    const auto half = hn::DemoteTo(hn::Rebind<Half, Tag<float>>(), wide);
    hn::StoreN(hn::BitCast(HalfBits(), half), HalfBits(), out + i, count - i);
  }
}

}  // namespace
}  // namespace ort_recurrent::kernels
