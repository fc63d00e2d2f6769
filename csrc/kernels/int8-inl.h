// Products with int8 weights. Each row is quantised alone, to 256 levels between its own extremes,
// and the integer sums are exact, so they are the same on every instruction set.
#pragma once

#include <math.h>

#include "kernels/product-inl.h"

namespace ort_recurrent::kernels {
namespace {

using Ints = Vec<int32_t>;

// Dot adds, to each lane of `sums`, four products of weights and a row's bytes. A level from 0 to
// 255 is stored plus kByteOffset, since only VNNI wants one side unsigned.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr int kByteOffset = 0;
constexpr bool kDotIsOneInstruction = true;

HWY_INLINE Ints Dot(Ints bytes, Ints weights, Ints sums) {
  // Written out, because gcc copies the sums between registers around the intrinsic.
#if defined(__AVX512VNNI__)
  asm("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(bytes.raw), "v"(weights.raw));
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums.raw) : "x"(bytes.raw), "x"(weights.raw));
#endif
  return sums;
}
#else
constexpr int kByteOffset = -128;
#if defined(__ARM_FEATURE_DOTPROD)
constexpr bool kDotIsOneInstruction = true;
#else
constexpr bool kDotIsOneInstruction = false;
#endif

HWY_INLINE Ints Dot(Ints bytes, Ints weights, Ints sums) {
  const auto x = hn::BitCast(Tag<int8_t>(), bytes), w = hn::BitCast(Tag<int8_t>(), weights);
#if defined(__ARM_FEATURE_DOTPROD)
  return Ints(vdotq_s32(sums.raw, x.raw, w.raw));
#elif HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  // The sign moves to the weights. A pair then sums to at most 2 * 128 * 127: no saturation.
#if HWY_TARGET == HWY_AVX2
  const Vec<int8_t> signed_w{_mm256_sign_epi8(w.raw, x.raw)};
#else
  const auto signed_w = hn::IfNegativeThenNegOrUndefIfZero(x, w);
#endif
  const auto pairs =
      hn::SatWidenMulPairwiseAdd(Tag<int16_t>(), hn::BitCast(Tag<uint8_t>(), hn::Abs(x)), signed_w);
  return hn::Add(sums, hn::WidenMulPairwiseAdd(Tag<int32_t>(), pairs, hn::Set(Tag<int16_t>(), 1)));
#else
  return hn::SumOfMulQuadAccumulate(Tag<int32_t>(), x, w, sums);
#endif
}
#endif

struct Int8Tiles {
  using Sum = float;
  static constexpr size_t kMaxRows = kManyRegisters ? (kDotIsOneInstruction ? 6 : 4) : 4;
  static constexpr size_t kDepthBlock = ~size_t{0};
  static constexpr size_t kDepthPerLoad = 4;
  static constexpr size_t kBytesPerLoad = 4 * kLanes<float>;

  static constexpr size_t Width(size_t rows) {
    return kManyRegisters ? (rows <= 2 ? 8 : 4) : (rows == 1 ? 8 : rows == 2 ? 4 : 2);
  }

  template <size_t kRows, size_t kStrips>
  static void Run(const Tile<float>& given) {
    const Tile<float> tile = given;  // a copy, which the stores cannot alias
    constexpr size_t kL = kLanes<float>;
    Ints sums[kRows][kStrips];
    const QuantizedRow* rows[kRows];
    ORT_RECURRENT_UNROLL
    for (size_t r = 0; r < kRows; ++r) {
      rows[r] = static_cast<const QuantizedRow*>(tile.rows[r]);
      ORT_RECURRENT_UNROLL
      for (size_t s = 0; s < kStrips; ++s) sums[r][s] = hn::Zero(Tag<int32_t>());
    }
    const size_t stride = tile.strip_bytes / 4;
    const int32_t* column_sums = reinterpret_cast<const int32_t*>(tile.strips) + kL;
    const int32_t* weights = column_sums + kL;
    uintptr_t prefetch = tile.prefetch;
    for (size_t k = 0; k < tile.end; k += 4, weights += kL) {
      if constexpr (kRows > 1) PrefetchToL2(prefetch, tile.prefetch_step);
      Ints w[kStrips];
      ORT_RECURRENT_UNROLL
      for (size_t s = 0; s < kStrips; ++s) {
        w[s] = hn::Load(Tag<int32_t>(), weights + s * stride);
        if constexpr (kRows > 1) KeepInRegister(w[s]);
      }
      ORT_RECURRENT_UNROLL
      for (size_t r = 0; r < kRows; ++r) {
        int32_t quad;
        hwy::CopyBytes<4>(reinterpret_cast<const uint8_t*>(rows[r] + 1) + k, &quad);
        const Ints x = hn::Set(Tag<int32_t>(), quad);
        ORT_RECURRENT_UNROLL
        for (size_t s = 0; s < kStrips; ++s) sums[r][s] = Dot(x, w[s], sums[r][s]);
      }
    }
    ORT_RECURRENT_UNROLL
    for (size_t r = 0; r < kRows; ++r) {
      const Ints zero_point = hn::Set(Tag<int32_t>(), rows[r]->zero_point);
      const Vec<float> row_scale = hn::Set(Tag<float>(), rows[r]->scale);
      ORT_RECURRENT_UNROLL
      for (size_t s = 0; s < kStrips; ++s) {
        const Ints offset = hn::Mul(zero_point, hn::Load(Tag<int32_t>(), column_sums + s * stride));
        const Vec<float> sum = hn::ConvertTo(Tag<float>(), hn::Sub(sums[r][s], offset));
        const float* scales = reinterpret_cast<const float*>(tile.strips) + s * stride;
        StoreSum(hn::Mul(hn::Mul(sum, hn::Load(Tag<float>(), scales)), row_scale), tile, r, s);
      }
    }
  }
};

// Writes whole vectors of bytes. A row with a NaN or an infinity gets a NaN scale, so all of its
// products are NaN.
void QuantizeRow(const float* row, size_t depth, QuantizedRow* out) {
  const Tag<float> d;
  const auto load = [&](size_t k) {
    return k + kLanes<float> <= depth ? hn::LoadU(d, row + k) : hn::LoadN(d, row + k, depth - k);
  };
  Vec<float> low = hn::Zero(d), high = low, poison = low;
  for (size_t k = 0; k < depth; k += kLanes<float>) {
    const Vec<float> x = load(k);
    low = hn::Min(low, x);
    high = hn::Max(high, x);
    poison = hn::Or(poison, hn::Sub(x, x));
  }
  const float lowest = hn::ReduceMin(d, low);
  const float scale = hn::ReduceMax(d, high) * (1.0f / 255) - lowest * (1.0f / 255);
  const bool finite = hn::AllFalse(d, hn::IsNaN(poison));
  const float inverse = finite && scale > 1e-37f ? 1 / scale : 0;
  const int32_t zero_level = inverse > 0 ? static_cast<int32_t>(0.5f - lowest * inverse) : 0;
  out->scale = finite ? scale : NAN;
  out->zero_point = zero_level + kByteOffset;
  uint8_t* bytes = reinterpret_cast<uint8_t*>(out + 1);
  const hn::Rebind<uint8_t, Tag<float>> d8;
  for (size_t k = 0; k < depth; k += kLanes<float>) {
    const Ints level = hn::Add(hn::NearestInt(hn::Mul(load(k), hn::Set(d, inverse))),
                               hn::Set(Tag<int32_t>(), zero_level));
    const auto offset = hn::Set(d8, static_cast<uint8_t>(kByteOffset));
    hn::StoreU(hn::Xor(hn::DemoteTo(d8, level), offset), d8, bytes + k);
  }
}

}  // namespace
}  // namespace ort_recurrent::kernels
