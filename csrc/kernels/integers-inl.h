// Products of int8 or int16 weights with rows that quantize-inl.h has rounded to the same type. The
// integer sums are exact, so they are the same on every instruction set.
#pragma once

#include "kernels/product-inl.h"

namespace ort_recurrent::kernels {
namespace {

using Ints = Vec<int32_t>;

// VNNI's instructions are written out, because gcc copies the sums between registers around their
// intrinsics.
#if defined(__AVX512VNNI__)
#define ORT_RECURRENT_VNNI(name, sums, x, w) \
  asm(name " %2, %1, %0" : "+v"(sums.raw) : "v"(x.raw), "v"(w.raw))
#elif defined(__AVXVNNI__)
#define ORT_RECURRENT_VNNI(name, sums, x, w) \
  asm("%{vex%} " name " %2, %1, %0" : "+x"(sums.raw) : "x"(x.raw), "x"(w.raw))
#endif

// Written out for the same reason.
HWY_INLINE void AddInPlace(Ints& sums, Ints terms) {
#if defined(__AVX2__)
  asm("vpaddd %1, %0, %0" : "+v"(sums.raw) : "v"(terms.raw));
#else
  sums = hn::Add(sums, terms);
#endif
}

// A Dot is one vector of sums. `Add` gives each lane the products of the levels in that lane of a
// row and of the weights: four of int8, or two of int16.

struct Int8Dot {
  using Level = int8_t;
  static constexpr size_t kDepthBlock = ~size_t{0};
  // A level from 0 to 255 is stored plus this, since only VNNI wants one side unsigned.
#if defined(ORT_RECURRENT_VNNI)
  static constexpr int kOffset = 0;
#else
  static constexpr int kOffset = -128;
#endif
#if defined(ORT_RECURRENT_VNNI) || defined(__ARM_FEATURE_DOTPROD)
  static constexpr size_t kMaxRows = kManyRegisters ? 6 : 4;
  static constexpr bool kTakesLowest = true;
#else
  static constexpr size_t kMaxRows = 4;
  static constexpr bool kTakesLowest = false;  // a weight of -128 cannot change its sign
#endif

  static constexpr size_t Width(size_t rows) {
    return kManyRegisters ? (rows <= 2 ? 8 : 4) : (rows == 1 ? 8 : rows == 2 ? 4 : 2);
  }

  HWY_INLINE void Add(Ints levels, Ints weights) {
    const auto x = hn::BitCast(Tag<int8_t>(), levels), w = hn::BitCast(Tag<int8_t>(), weights);
#if defined(ORT_RECURRENT_VNNI)
    ORT_RECURRENT_VNNI("vpdpbusd", sums, x, w);
#elif defined(__ARM_FEATURE_DOTPROD)
    sums = Ints(vdotq_s32(sums.raw, x.raw, w.raw));
#elif HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
    // The sign moves to the weights. A pair then sums to at most 2 * 128 * 127: no saturation.
#if HWY_TARGET == HWY_AVX2
    const Vec<int8_t> signed_w{_mm256_sign_epi8(w.raw, x.raw)};
#else
    const auto signed_w = hn::IfNegativeThenNegOrUndefIfZero(x, w);
#endif
    const Tag<int16_t> d16;
    const auto pairs =
        hn::SatWidenMulPairwiseAdd(d16, hn::BitCast(Tag<uint8_t>(), hn::Abs(x)), signed_w);
    AddInPlace(sums, hn::WidenMulPairwiseAdd(Tag<int32_t>(), pairs, hn::Set(d16, 1)));
#else
    sums = hn::SumOfMulQuadAccumulate(Tag<int32_t>(), x, w, sums);
#endif
  }

  static HWY_INLINE Int8Dot Zero() { return {hn::Zero(Tag<int32_t>())}; }
  HWY_INLINE Ints Total() const { return sums; }

  Ints sums;
};

struct Int16Dot {
  using Level = int16_t;
  static constexpr size_t kDepthBlock = kInt16Block;
  // Without VNNI a product needs a register of its own, so with 16 there is room for 6 x 2 sums
  // but not for 4 x 3. On Arm each sum takes two registers.
  static constexpr size_t kMaxRows = HWY_ARCH_X86 ? 6 : 4;

  static constexpr size_t Width(size_t rows) {
    if (HWY_ARCH_X86 && kManyRegisters) return rows <= 2 ? 8 : rows <= 4 ? 6 : 4;
    return rows == 1 ? 8 : rows == 2 ? 4 : rows == 3 || kManyRegisters ? 3 : 2;
  }

  HWY_INLINE void Add(Ints levels, Ints weights) {
    const auto x = hn::BitCast(Tag<int16_t>(), levels), w = hn::BitCast(Tag<int16_t>(), weights);
#if defined(ORT_RECURRENT_VNNI)
    ORT_RECURRENT_VNNI("vpdpwssd", sums, x, w);
#elif HWY_ARCH_X86
    AddInPlace(sums, hn::WidenMulPairwiseAdd(Tag<int32_t>(), x, w));
#else
    sums = hn::ReorderWidenMulAccumulate(Tag<int32_t>(), x, w, sums, upper_sums);
#endif
  }

  static HWY_INLINE Int16Dot Zero() { return {hn::Zero(Tag<int32_t>()), hn::Zero(Tag<int32_t>())}; }
  HWY_INLINE Ints Total() const { return hn::RearrangeToOddPlusEven(sums, upper_sums); }

  Ints sums;
  Ints upper_sums;  // used only on Arm
};

template <class Dot>
struct IntegerTiles {
  using Sum = float;
  using Level = typename Dot::Level;
  static constexpr size_t kMaxRows = Dot::kMaxRows;
  static constexpr size_t kDepthBlock = Dot::kDepthBlock;
  static constexpr size_t kDepthPerLoad = 4 / sizeof(Level);
  static constexpr size_t kBytesPerLoad = 4 * kLanes<float>;

  static constexpr size_t Width(size_t rows) { return Dot::Width(rows); }

  template <size_t kRows, size_t kPanels>
  static void Run(const Tile<float>& tile) {
    constexpr size_t kL = kLanes<float>;
    Dot dots[kRows][kPanels];
    const QuantizedRow* rows[kRows];
    ORT_RECURRENT_UNROLL
    for (size_t r = 0; r < kRows; ++r) {
      rows[r] = static_cast<const QuantizedRow*>(tile.rows[r]);
      ORT_RECURRENT_UNROLL
      for (size_t s = 0; s < kPanels; ++s) dots[r][s] = Dot::Zero();
    }
    const size_t stride = tile.panel_bytes / 4, end = tile.end;
    const int32_t* weights = reinterpret_cast<const int32_t*>(tile.panels) + kHeaderVectors * kL;
    uintptr_t prefetch = tile.prefetch;
    for (size_t k = tile.begin; k < end; k += kDepthPerLoad, weights += kL) {
      PrefetchToL2<kPanels>(prefetch, tile.prefetch_step);
      Ints w[kPanels];
      ORT_RECURRENT_UNROLL
      for (size_t s = 0; s < kPanels; ++s) {
        w[s] = hn::Load(Tag<int32_t>(), weights + s * stride);
        if constexpr (kRows > 1) KeepInRegister(w[s]);
      }
      ORT_RECURRENT_UNROLL
      for (size_t r = 0; r < kRows; ++r) {
        int32_t levels;
        hwy::CopyBytes<4>(reinterpret_cast<const Level*>(rows[r] + 1) + k, &levels);
        const Ints x = hn::Set(Tag<int32_t>(), levels);
        ORT_RECURRENT_UNROLL
        for (size_t s = 0; s < kPanels; ++s) dots[r][s].Add(x, w[s]);
      }
    }
    const Tile<float> local = tile;  // a copy, which the stores cannot alias
    const std::byte* start = local.panels - local.begin / kDepthPerLoad * kBytesPerLoad;
    const auto header = [&](LevelHeader vector, size_t s) __attribute__((always_inline)) {
      return hn::Load(Tag<int32_t>(),
                      reinterpret_cast<const int32_t*>(start) + vector * kL + s * stride);
    };
    ORT_RECURRENT_UNROLL
    for (size_t r = 0; r < kRows; ++r) {
      const Ints zero_point = hn::Set(Tag<int32_t>(), rows[r]->zero_point);
      const int32_t steps = rows[r]->steps;
      const Vec<float> row_scale = hn::Set(Tag<float>(), rows[r]->scale);
      ORT_RECURRENT_UNROLL
      for (size_t s = 0; s < kPanels; ++s) {
        Ints sum = dots[r][s].Total();
        if constexpr (sizeof(Level) == 1) {
          sum = hn::Sub(sum, hn::Mul(zero_point, header(kColumnSums, s)));
          if (steps)
            sum = hn::Sub(sum, hn::Mul(hn::Set(Tag<int32_t>(), steps), header(kZeroPoints, s)));
        }
        const Vec<float> scale = hn::BitCast(Tag<float>(), header(kScales, s));
        const Vec<float> whole = hn::ConvertTo(Tag<float>(), sum);
        // For int8, ORT's order decides the last bit. The two scales of int16 could underflow.
        StoreSum(sizeof(Level) == 1 ? hn::Mul(whole, hn::Mul(row_scale, scale))
                                    : hn::Mul(hn::Mul(whole, scale), row_scale),
                 local, r, s);
      }
    }
  }
};

}  // namespace
}  // namespace ort_recurrent::kernels
