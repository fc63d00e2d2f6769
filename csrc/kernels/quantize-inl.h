// Rounding a row of activations to integers. Each row is rounded alone, so none affects another.
// One with a NaN or an infinity gets a NaN scale, so all of its products are NaN. Whole vectors of
// levels are written.
#pragma once

#include <float.h>
#include <math.h>

#include "kernels/integers-inl.h"

namespace ort_recurrent::kernels {
namespace {

// The vector at `k`, with zeros from `end` on.
HWY_INLINE Vec<float> LoadUpTo(const float* row, size_t k, size_t end) {
  const Tag<float> d;
  return k + kLanes<float> <= end ? hn::LoadU(d, row + k) : hn::LoadN(d, row + k, end - k);
}

// Writes the levels that steps_of(x) puts above the zero point. It must give 0 for 0.
template <class StepsOf>
HWY_INLINE void WriteInt8Levels(const float* row, size_t depth, int32_t zero_level,
                                QuantizedRow* out, StepsOf steps_of) {
  const Tag<int32_t> d32;
  const hn::Rebind<uint8_t, Tag<float>> d8;
  uint8_t* bytes = reinterpret_cast<uint8_t*>(out + 1);
  Ints total = hn::Zero(d32);
  for (size_t k = 0; k < depth; k += kLanes<float>) {
    const Ints steps = hn::NearestInt(steps_of(LoadUpTo(row, k, depth)));
    const auto offset = hn::Set(d8, static_cast<uint8_t>(Int8Dot::kOffset));
    const auto levels = hn::DemoteTo(d8, hn::Add(steps, hn::Set(d32, zero_level)));
    hn::StoreU(hn::Xor(levels, offset), d8, bytes + k);
    total = hn::Add(total, steps);
  }
  out->zero_point = zero_level + Int8Dot::kOffset;
  out->steps = hn::ReduceSum(d32, total);
}

// 256 levels that span the row's own values, and zero.
void ToInt8Row(const float* row, size_t depth, QuantizedRow* out) {
  const Tag<float> d;
  Vec<float> low = hn::Zero(d), high = low, poison = low;
  for (size_t k = 0; k < depth; k += kLanes<float>) {
    const Vec<float> x = LoadUpTo(row, k, depth);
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
  WriteInt8Levels(row, depth, zero_level, out,
                  [&](Vec<float> x) { return hn::Mul(x, hn::Set(d, inverse)); });
  out->steps = 0;
}

// Rounds as the instruction Quantize does, given a zero point that is a level.
void ToGivenInt8Row(const float* row, size_t depth, Quantization given, QuantizedRow* out) {
  const Tag<float> d;
  const int32_t zero = given.zero_point > 0 ? int32_t(fminf(given.zero_point, 255)) : 0;
  const Vec<float> scale = hn::Set(d, given.scale);
  const Vec<float> low = hn::Set(d, float(-zero)), high = hn::Set(d, float(255 - zero));
  out->scale = given.scale;
  WriteInt8Levels(row, depth, zero, out,
                  [&](Vec<float> x) { return StepsWithin(x, scale, low, high); });
}

// The greatest sum of squares of a block, or NaN. `factor` first multiplies each value.
HWY_INLINE float GreatestSquares(const float* row, size_t depth, float factor) {
  const Tag<float> d;
  constexpr size_t kL = kLanes<float>;
  const auto add_square = [factor, d](Vec<float> x, Vec<float> sum) {
    if (factor != 1) x = hn::Mul(x, hn::Set(d, factor));
    return hn::MulAdd(x, x, sum);
  };
  float greatest = 0;
  for (size_t k = 0; k < depth;) {
    const size_t end = Least(depth, k + kInt16Block);
    Vec<float> sums[4] = {hn::Zero(d), hn::Zero(d), hn::Zero(d), hn::Zero(d)};
    for (; k + 4 * kL <= end; k += 4 * kL) {
      ORT_RECURRENT_UNROLL
      for (size_t i = 0; i < 4; ++i) sums[i] = add_square(hn::LoadU(d, row + k + i * kL), sums[i]);
    }
    for (; k < end; k += kL) sums[0] = add_square(LoadUpTo(row, k, end), sums[0]);
    const float sum =
        hn::ReduceSum(d, hn::Add(hn::Add(sums[0], sums[1]), hn::Add(sums[2], sums[3])));
    if (sum != sum) return sum;
    if (sum > greatest) greatest = sum;
  }
  return greatest;
}

// The scale that gives the row's longest block the length kLongestInt16Row, less a margin: rounding
// lengthens a block by sqrt(kInt16Block) / 2 at most, and the floats err by less than 1.
HWY_INLINE float Int16Scale(const float* row, size_t depth) {
  constexpr float kPerLevel = 1.0f / (kLongestInt16Row - 16);
  const float squares = GreatestSquares(row, depth, 1);
  if (HWY_LIKELY(squares > 1e-24f && squares < 1e30f)) return sqrtf(squares) * kPerLevel;
  // Some squares may have left the range of floats.
  const float factor = squares < 1 ? 0x1p80f : 0x1p-80f;
  return sqrtf(GreatestSquares(row, depth, factor)) * kPerLevel / factor;
}

void ToInt16Row(const float* row, size_t depth, QuantizedRow* out) {
  constexpr size_t kL = kLanes<float>;
  const float scale = Int16Scale(row, depth);
  const bool finite = scale <= FLT_MAX;
  const Vec<float> inverse = hn::Set(Tag<float>(), finite && scale > 1e-37f ? 1 / scale : 0);
  *out = {finite ? scale : NAN, 0, 0};
  int16_t* levels = reinterpret_cast<int16_t*>(out + 1);
  const auto write = [&](size_t k, Vec<float> first, Vec<float> second) {
    // Adding 1.5 * 2^23 rounds to an integer, whose low 16 bits are then those of the float.
    const auto round = [&](Vec<float> x) {
      return hn::BitCast(Tag<int16_t>(), hn::MulAdd(x, inverse, hn::Set(Tag<float>(), 0x1.8p23f)));
    };
    hn::StoreU(hn::ConcatEven(Tag<int16_t>(), round(second), round(first)), Tag<int16_t>(),
               levels + k);
  };
  size_t k = 0;
  for (; k + 2 * kL <= depth; k += 2 * kL) {
    write(k, hn::LoadU(Tag<float>(), row + k), hn::LoadU(Tag<float>(), row + k + kL));
  }
  if (k < depth) {
    write(k, LoadUpTo(row, k, depth),
          k + kL < depth ? LoadUpTo(row, k + kL, depth) : hn::Zero(Tag<float>()));
  }
}

}  // namespace
}  // namespace ort_recurrent::kernels
