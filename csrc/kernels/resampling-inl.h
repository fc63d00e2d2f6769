// GridSample and Resize. Both work out the taps of a block of places with vectors, and then blend
// every channel by them: with the lanes along the channels if those are contiguous, and otherwise
// along the places. Both ways round alike.
#pragma once

#include "kernels/arrays.h"
#include "kernels/functions-inl.h"

namespace ort_recurrent::kernels {
namespace {

using Offsets = Vec<int32_t>;
constexpr Tag<float> kFloats;
constexpr Tag<int32_t> kOffsets;
constexpr size_t kBlockPlaces = 128;

// The entries that each place of a block is blended from. All offsets lie within x, up to a whole
// vector of places. With kMasks, a weight of NaN leaves a tap out: 0 would not hide an infinity.
template <size_t kTaps, bool kMasks>
struct TapBlock {
  // Returns the weighted sum of `value_of(tap)`. `spread` makes a vector from a row of weights.
  template <class Spread, class ValueOf>
  HWY_INLINE Floats Blend(Spread spread, ValueOf value_of) const {
    Floats sum = hn::Zero(kFloats);
    ORT_RECURRENT_UNROLL
    for (size_t tap = 0; tap < kTaps; ++tap) {
      Floats term = value_of(tap);
      if constexpr (kTaps > 1 || kMasks) {
        const Floats weight = spread(weights[tap]);
        if constexpr (kTaps > 1) term = hn::Mul(term, weight);
        if constexpr (kMasks) term = hn::IfThenElseZero(hn::Eq(weight, weight), term);
      }
      sum = tap ? hn::Add(sum, term) : term;
    }
    return sum;
  }

  HWY_ALIGN int32_t offsets[kTaps][kBlockPlaces];
  HWY_ALIGN float weights[kTaps][kBlockPlaces];
};

// Fills a vector with kWidth floats from each of the offsets in turn.
template <size_t kWidth, class D>
HWY_INLINE hn::Vec<D> LoadPieces(D d, const float* x, const int32_t* offsets) {
  if constexpr (hn::MaxLanes(D()) == kWidth) {
    return hn::LoadU(d, x + *offsets);
  } else {
    const hn::Half<D> half;
    return hn::Combine(d, LoadPieces<kWidth>(half, x, offsets + hn::MaxLanes(half) / kWidth),
                       LoadPieces<kWidth>(half, x, offsets));
  }
}

// Stores the first `count` pieces of kWidth floats, `stride` apart.
template <size_t kWidth, class D>
HWY_INLINE void StorePieces(hn::Vec<D> v, D d, float* to, ptrdiff_t stride, size_t count) {
  if constexpr (hn::MaxLanes(D()) == kWidth) {
    hn::StoreU(v, d, to);
  } else {
    const hn::Half<D> half;
    constexpr size_t kInHalf = hn::MaxLanes(hn::Half<D>()) / kWidth;
    StorePieces<kWidth>(hn::LowerHalf(half, v), half, to, stride, count);
    if (count <= kInHalf) return;
    StorePieces<kWidth>(hn::UpperHalf(half, v), half, to + ptrdiff_t(kInHalf) * stride, stride,
                        count - kInHalf);
  }
}

// A vector holds kWidth channels of one or more places. kWidth is the most that the channels fill,
// and the last piece of a place may overlap the one before it.
template <size_t kWidth, size_t kTaps, bool kMasks>
HWY_NOINLINE void BlendAlongChannels(const TapBlock<kTaps, kMasks>& taps, size_t places,
                                     const Blending blending, const float* x,
                                     float* HWY_RESTRICT out) {
  if constexpr (kWidth > 2) {
    if (blending.channels < kWidth) {
      return BlendAlongChannels<kWidth / 2>(taps, places, blending, x, out);
    }
  }
  constexpr size_t kTogether = kLanes<float> / kWidth;
  const auto place_of_lane =
      hn::IndicesFromVec(kFloats, hn::ShiftRight<__builtin_ctz(kWidth)>(hn::Iota(kOffsets, 0)));
  const ptrdiff_t stride = blending.out_place_stride;
  const auto blend = [&](size_t place, size_t channel) __attribute__((always_inline)) {
    return taps.Blend(
        [&](const float* row) {
          if constexpr (kTogether == 1) return hn::Set(kFloats, row[place]);
          const auto weights = hn::LoadU(hn::CappedTag<float, kTogether>(), row + place);
          return hn::TableLookupLanes(hn::ResizeBitCast(kFloats, weights), place_of_lane);
        },
        [&](size_t tap) {
          return LoadPieces<kWidth>(kFloats, x + channel, taps.offsets[tap] + place);
        });
  };
  const size_t last = blending.channels - kWidth;
  size_t place = 0;
  if (last == 0 && stride == kWidth) {
    for (; place + kTogether <= places; place += kTogether) {
      hn::StoreU(blend(place, 0), kFloats, out + place * kWidth);
    }
  }
  for (; place < places; place += kTogether) {
    for (size_t channel = 0;; channel = Least(channel + kWidth, last)) {
      StorePieces<kWidth>(blend(place, channel), kFloats, out + ptrdiff_t(place) * stride + channel,
                          stride, places - place);
      if (channel == last) break;
    }
  }
}

// `read(x, tap, place)` returns a tap's values for a vector of places.
template <size_t kTaps, bool kMasks, class Read>
HWY_INLINE void BlendAlongPlaces(const TapBlock<kTaps, kMasks>& taps, size_t places,
                                 const Blending blending, const float* x, float* out, Read read) {
  for (ptrdiff_t channel = 0; channel < ptrdiff_t(blending.channels); ++channel) {
    const float* from = x + channel * blending.x_channel_stride;
    for (size_t place = 0; place < places; place += kLanes<float>) {
      const Floats sum =
          taps.Blend([&](const float* row) { return hn::Load(kFloats, row + place); },
                     [&](size_t tap) { return read(from, tap, place); });
      const size_t count = Least(kLanes<float>, places - place);
      const ptrdiff_t stride = blending.out_place_stride;
      float* to = out + channel * blending.out_channel_stride + ptrdiff_t(place) * stride;
      if (stride == 1) {
        StoreFirst(sum, to, count);
        continue;
      }
      HWY_ALIGN float lanes[kLanes<float>];
      hn::Store(sum, kFloats, lanes);
      for (size_t i = 0; i < count; ++i) to[ptrdiff_t(i) * stride] = lanes[i];
    }
  }
}

HWY_INLINE bool HasChannelLanes(const Blending& blending) {
  return blending.channels > 1 && blending.x_channel_stride == 1 &&
         blending.out_channel_stride == 1;
}

template <size_t kTaps, bool kMasks>
void BlendBlock(const TapBlock<kTaps, kMasks>& taps, size_t places, const Blending& blending,
                const float* x, float* out) {
  if (HasChannelLanes(blending)) {
    return BlendAlongChannels<kLanes<float>>(taps, places, blending, x, out);
  }
  BlendAlongPlaces(taps, places, blending, x, out, [&](const float* from, size_t tap, size_t at) {
    // Highway's gather takes no negative offsets, which a reversed view has.
    return LoadPieces<1>(kFloats, from, taps.offsets[tap] + at);
  });
}

// Truncates to an index of the axis, whatever the value is.
HWY_INLINE Offsets IndexWithin(Floats place, SampledAxis axis) {
  const Offsets index = hn::ConvertTo(kOffsets, place);
  return hn::Min(hn::Max(index, hn::Zero(kOffsets)), hn::Set(kOffsets, axis.size - 1));
}

HWY_INLINE Offsets OffsetOf(Offsets index, SampledAxis axis) {
  return hn::Mul(index, hn::Set(kOffsets, axis.stride));
}

// ---- GridSample

HWY_INLINE Floats Reflected(Floats place, Floats low, Floats high) {
  const auto is_below = hn::Lt(place, low), is_outside = hn::Or(is_below, hn::Gt(place, high));
  const Floats span = hn::Sub(high, low);
  const Floats excess = hn::IfThenElse(is_below, hn::Sub(low, place), hn::Sub(place, high));
  const Floats spans = hn::Trunc(hn::Div(excess, span));
  const Floats rest = hn::Sub(excess, hn::Mul(spans, span));
  const auto from_low = hn::Xor(is_below, IsOdd(spans));
  const Floats inside = hn::IfThenElse(from_low, hn::Add(low, rest), hn::Sub(high, rest));
  return hn::IfThenElse(is_outside, inside, place);
}

// Keys' cubic, with a slope of -0.75 at a distance of 1.
HWY_INLINE Floats CubicWeight(Floats distance, bool is_near) {
  const auto step = [&](Floats sum, double term) {
    return hn::Add(hn::Mul(sum, distance), Splat<Floats>(term));
  };
  if (is_near) return step(hn::Mul(step(Splat<Floats>(1.25), -2.25), distance), 1);
  return step(step(step(Splat<Floats>(-0.75), 3.75), -6), 3);
}

// The kCount taps along one axis, for a vector of coordinates that run from -1 to 1.
template <size_t kCount, bool kMasks>
struct GridTaps {
  HWY_INLINE GridTaps(Floats coordinate, SampledAxis axis, GridMode mode) {
    const Floats one = Splat<Floats>(1), half = Splat<Floats>(0.5);
    const Floats size = Splat<Floats>(axis.size), last = Splat<Floats>(axis.size - 1);
    const Floats low = Splat<Floats>(mode.aligns_corners ? 0 : -0.5);
    const Floats high = mode.aligns_corners ? last : hn::Sub(size, half);
    const Floats shifted = hn::Add(coordinate, one);
    Floats place = mode.aligns_corners ? hn::Mul(hn::Mul(shifted, half), last)
                                       : hn::Mul(hn::Sub(hn::Mul(shifted, size), one), half);
    // ORT reads at the first edge if a place is NaN, or too large for its integers.
    place = hn::IfThenElse(hn::Le(hn::Abs(place), Splat<Floats>(0x1p62)), place, low);
    const Floats base = kCount == 1 ? hn::Round(place) : hn::Floor(place);
    if constexpr (kCount == 1) {
      weights[0] = one;
    } else if constexpr (kCount == 2) {
      weights[0] = hn::Sub(hn::Add(base, one), place);
      weights[1] = hn::Sub(place, base);
    } else {
      const Floats part = hn::Abs(hn::Sub(hn::Sub(place, hn::Sub(base, one)), one));
      weights[0] = CubicWeight(hn::Add(part, one), false);
      weights[1] = CubicWeight(part, true);
      weights[2] = CubicWeight(hn::Sub(one, part), true);
      weights[3] = CubicWeight(hn::Sub(Splat<Floats>(2), part), false);
    }
    ORT_RECURRENT_UNROLL
    for (size_t i = 0; i < kCount; ++i) {
      Floats entry = hn::Add(base, Splat<Floats>(double(i) - (kCount == 4)));
      if constexpr (kMasks) {
        const auto is_inside = hn::And(hn::Ge(entry, hn::Zero(kFloats)), hn::Le(entry, last));
        weights[i] = hn::IfThenElse(is_inside, weights[i], hn::NaN(kFloats));
      } else if (mode.outside == Outside::kReflection) {
        entry = Reflected(entry, low, high);
      }
      offsets[i] = OffsetOf(IndexWithin(entry, axis), axis);
    }
  }

  Offsets offsets[kCount];
  Floats weights[kCount];
};

// Loads the coordinates of `count` places. Any other lanes are 0.
HWY_INLINE void LoadCoordinates(const GridSampling& sampling, const float* grid, size_t count,
                                Floats& across, Floats& down) {
  const ptrdiff_t stride = sampling.grid_place_stride, pair = sampling.grid_pair_stride;
  if (stride == 1) {
    across = hn::LoadN(kFloats, grid, count);
    down = hn::LoadN(kFloats, grid + pair, count);
  } else if (stride == 2 && pair == 1 && count == kLanes<float>) {
    hn::LoadInterleaved2(kFloats, grid, across, down);
  } else {
    HWY_ALIGN float lanes[2][kLanes<float>] = {};
    for (ptrdiff_t i = 0; i < ptrdiff_t(count); ++i) {
      lanes[0][i] = grid[i * stride];
      lanes[1][i] = grid[i * stride + pair];
    }
    across = hn::Load(kFloats, lanes[0]);
    down = hn::Load(kFloats, lanes[1]);
  }
}

// Whether the two taps of each row always lie in one pair of floats, and the lanes run along the
// places. Past 2^24, a float cannot tell neighbouring entries apart.
HWY_INLINE bool ReadsPairs(const GridSampling& sampling) {
  const SampledAxis across = sampling.across;
  return sampling.mode.outside != Outside::kReflection && across.stride == 1 && across.size > 1 &&
         across.size <= 1 << 24 && !HasChannelLanes(sampling.blending);
}

// Loading pairs costs under half as much as gathering their floats. `starts` has their offsets.
template <bool kMasks>
HWY_NOINLINE void BlendPairs(const TapBlock<4, kMasks>& taps,
                             const int32_t (&starts)[2][kBlockPlaces], size_t places,
                             const Blending& blending, const float* x, float* out) {
  const auto read = [&](const float* from, size_t tap, size_t at) __attribute__((always_inline)) {
    const int32_t* start = starts[tap / 2] + at;
    const Floats lower = LoadPieces<2>(kFloats, from, start);
    const Floats upper = LoadPieces<2>(kFloats, from, start + kLanes<float> / 2);
    const auto is_first =
        hn::Eq(hn::Load(kOffsets, taps.offsets[tap] + at), hn::Load(kOffsets, start));
    return hn::IfThenElse(hn::RebindMask(kFloats, is_first), hn::ConcatEven(kFloats, upper, lower),
                          hn::ConcatOdd(kFloats, upper, lower));
  };
  BlendAlongPlaces(taps, places, blending, x, out, read);
}

template <size_t kCount, bool kMasks>
void SampleGridBy(const GridSampling sampling, Operands operands) {
  const Blending& blending = sampling.blending;
  const float* grid = static_cast<const float*>(operands[2]);
  TapBlock<kCount * kCount, kMasks> taps;
  HWY_ALIGN int32_t pair_starts[2][kBlockPlaces];
  const bool reads_pairs = kCount == 2 && ReadsPairs(sampling);
  for (size_t first = 0; first < blending.places; first += kBlockPlaces) {
    const size_t places = Least(kBlockPlaces, blending.places - first);
    for (size_t at = 0; at < places; at += kLanes<float>) {
      Floats x, y;
      LoadCoordinates(sampling, grid + ptrdiff_t(first + at) * sampling.grid_place_stride,
                      Least(kLanes<float>, places - at), x, y);
      const GridTaps<kCount, kMasks> across(x, sampling.across, sampling.mode);
      const GridTaps<kCount, kMasks> down(y, sampling.down, sampling.mode);
      ORT_RECURRENT_UNROLL
      for (size_t tap = 0; tap < kCount * kCount; ++tap) {
        const size_t i = tap / kCount, j = tap % kCount;
        hn::Store(hn::Add(down.offsets[i], across.offsets[j]), kOffsets, taps.offsets[tap] + at);
        hn::Store(hn::Mul(down.weights[i], across.weights[j]), kFloats, taps.weights[tap] + at);
      }
      if constexpr (kCount == 2) {
        if (!reads_pairs) continue;
        const Offsets start =
            hn::Min(across.offsets[0], hn::Set(kOffsets, sampling.across.size - 2));
        hn::Store(hn::Add(down.offsets[0], start), kOffsets, pair_starts[0] + at);
        hn::Store(hn::Add(down.offsets[1], start), kOffsets, pair_starts[1] + at);
      }
    }
    const float* x = static_cast<const float*>(operands[1]);
    float* out = static_cast<float*>(operands[0]) + ptrdiff_t(first) * blending.out_place_stride;
    if constexpr (kCount == 2) {
      if (reads_pairs) BlendPairs(taps, pair_starts, places, blending, x, out);
    }
    if (!reads_pairs) BlendBlock(taps, places, blending, x, out);
  }
}

void SampleGrid(const GridSampling& sampling, Operands operands) {
  static constexpr void (*kRun[][2])(GridSampling, Operands) = {
      {SampleGridBy<1, false>, SampleGridBy<1, true>},
      {SampleGridBy<2, false>, SampleGridBy<2, true>},
      {SampleGridBy<4, false>, SampleGridBy<4, true>},
  };
  const GridMode mode = sampling.mode;
  kRun[size_t(mode.interpolation)][mode.outside == Outside::kZeros](sampling, operands);
}

// ---- Resize

// Returns where these entries of the result lie in x.
HWY_INLINE Floats PlacesOf(Floats entries, const AxisResizing& resizing) {
  const float size = float(resizing.axis.size), new_size = float(resizing.blending.places);
  const Floats half = Splat<Floats>(0.5), scale = hn::Set(kFloats, resizing.scale);
  switch (resizing.mode.alignment) {
    case Alignment::kAsymmetric:
      return hn::Div(entries, scale);
    case Alignment::kTfHalfPixel:
      return hn::Div(hn::Add(entries, half), scale);
    case Alignment::kCorners:
      if (new_size == 1) return hn::Zero(kFloats);
      return hn::Div(hn::Mul(entries, hn::Set(kFloats, size - 1)), hn::Set(kFloats, new_size - 1));
    case Alignment::kHalfPixelSymmetric: {
      const float shift = size / 2 * (1 - new_size / (resizing.scale * size));
      return EachLane(entries, scale, [shift](double entry, double by) {
        return shift + (entry + 0.5) / by - 0.5;
      });
    }
    case Alignment::kPytorchHalfPixel:
      if (new_size == 1) return hn::Zero(kFloats);
      break;
    case Alignment::kHalfPixel:
      break;
  }
  return hn::Sub(hn::Div(hn::Add(entries, half), scale), half);
}

HWY_INLINE Floats Rounded(Floats place, const AxisResizing& resizing) {
  const Rounding rounding = resizing.mode.rounding;
  if (rounding == Rounding::kCeil) return hn::Ceil(place);
  if (rounding == Rounding::kCeilIfShrinking && resizing.scale < 1) return hn::Ceil(place);
  const Floats below = hn::Floor(place);
  if (rounding != Rounding::kPreferFloor && rounding != Rounding::kPreferCeil) return below;
  constexpr double kTie = 1e-6;  // ORT takes a place as near to the middle as this for a tie
  const Floats past_middle = hn::Sub(hn::Sub(place, below), Splat<Floats>(0.5));
  const auto goes_up = rounding == Rounding::kPreferFloor
                           ? hn::Gt(past_middle, Splat<Floats>(kTie))
                           : hn::Ge(past_middle, Splat<Floats>(-kTie));
  return hn::IfThenElse(goes_up, hn::Add(below, Splat<Floats>(1)), below);
}

// Blends along a contiguous axis, if the taps of each vector of places lie within two vectors of
// x. A shuffle of those costs much less than a gather. Returns whether it did.
template <size_t kTaps>
bool BlendNeighbours(const TapBlock<kTaps, false>& taps, size_t places, const Blending& blending,
                     const float* x, float* out) {
  constexpr size_t kWidth = kLanes<float>;
  const auto span_at = [&](size_t at) {  // the offsets never fall
    return size_t(taps.offsets[kTaps - 1][at + kWidth - 1] - taps.offsets[0][at]) + 1;
  };
  size_t widest = 0;
  for (size_t at = 0; at < places; at += kWidth) widest = HWY_MAX(widest, span_at(at));
  if (widest > 2 * kWidth) return false;
  BlendAlongPlaces(taps, places, blending, x, out, [&](const float* from, size_t tap, size_t at) {
    const int32_t start = taps.offsets[0][at];
    const size_t span = span_at(at);
    const auto lanes = hn::IndicesFromVec(
        kFloats, hn::Sub(hn::Load(kOffsets, taps.offsets[tap] + at), hn::Set(kOffsets, start)));
    if (span <= kWidth) return hn::TableLookupLanes(hn::LoadN(kFloats, from + start, span), lanes);
    return hn::TwoTablesLookupLanes(kFloats, hn::LoadU(kFloats, from + start),
                                    hn::LoadN(kFloats, from + start + kWidth, span - kWidth),
                                    lanes);
  });
  return true;
}

template <size_t kTaps>
void ResizeAxisBy(const AxisResizing resizing, Operands operands) {
  const Blending& blending = resizing.blending;
  const SampledAxis axis = resizing.axis;
  const float* x = static_cast<const float*>(operands[1]);
  TapBlock<kTaps, false> taps;
  for (size_t first = 0; first < blending.places; first += kBlockPlaces) {
    const size_t places = Least(kBlockPlaces, blending.places - first);
    for (size_t at = 0; at < places; at += kLanes<float>) {
      const Offsets entries = hn::Iota(kOffsets, int32_t(first + at));
      const Floats place = PlacesOf(hn::ConvertTo(kFloats, entries), resizing);
      if constexpr (kTaps == 1) {
        const Offsets nearest = IndexWithin(Rounded(place, resizing), axis);
        hn::Store(OffsetOf(nearest, axis), kOffsets, taps.offsets[0] + at);
      } else {
        const Floats inside = Within(place, 0, axis.size - 1);
        const Offsets below = IndexWithin(inside, axis);
        const Offsets above =
            hn::Min(hn::Add(below, hn::Set(kOffsets, 1)), hn::Set(kOffsets, axis.size - 1));
        const auto is_last = hn::RebindMask(kFloats, hn::Eq(below, above));
        const auto weight_opposite = [&](Offsets other) {
          const Floats distance = hn::AbsDiff(inside, hn::ConvertTo(kFloats, other));
          return hn::IfThenElse(is_last, Splat<Floats>(0.5), distance);
        };
        hn::Store(OffsetOf(below, axis), kOffsets, taps.offsets[0] + at);
        hn::Store(OffsetOf(above, axis), kOffsets, taps.offsets[1] + at);
        hn::Store(weight_opposite(above), kFloats, taps.weights[0] + at);
        hn::Store(weight_opposite(below), kFloats, taps.weights[1] + at);
      }
    }
    float* out = static_cast<float*>(operands[0]) + ptrdiff_t(first) * blending.out_place_stride;
    if (axis.stride == 1 && BlendNeighbours(taps, places, blending, x, out)) continue;
    BlendBlock(taps, places, blending, x, out);
  }
}

void ResizeAxis(const AxisResizing& resizing, Operands operands) {
  const bool is_nearest = resizing.mode.interpolation == Interpolation::kNearest;
  (is_nearest ? ResizeAxisBy<1> : ResizeAxisBy<2>)(resizing, operands);
}

}  // namespace
}  // namespace ort_recurrent::kernels
