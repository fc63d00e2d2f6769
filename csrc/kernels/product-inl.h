// Rows times a matrix in strips: the register tiles, and the one loop nest that walks them for
// every weight format.
#pragma once

#include <utility>

#include "kernels/vector-inl.h"

namespace ort_recurrent::kernels {
namespace {

// The tallest tile. With 32 registers, 6 x 4 sums, 4 weights and a broadcast fit; with 16, 4 x 3.
constexpr bool kManyRegisters = HWY_REGISTERS >= 32;

// One register tile over a range of the depth.
template <class T>
struct Tile {
  const void* const* rows;
  const std::byte* strips;
  size_t strip_bytes;
  size_t begin, end;
  const T* addend;  // the bias, the sums so far, or null
  size_t addend_stride;
  T* out;
  size_t out_stride;
  uintptr_t prefetch;  // weights that a later tile needs
  size_t prefetch_step;
};

template <class T>
HWY_INLINE void StoreSum(Vec<T> sum, const Tile<T>& tile, size_t row, size_t strip) {
  const size_t column = strip * kLanes<T>;
  if (tile.addend) {
    sum = hn::Add(sum, hn::LoadU(Tag<T>(), tile.addend + row * tile.addend_stride + column));
  }
  hn::StoreU(sum, Tag<T>(), tile.out + row * tile.out_stride + column);
}

HWY_INLINE void PrefetchToL2(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// Weights stored as `Stored`, summed in T.
template <class T, class Stored>
struct FloatTiles {
  using Sum = T;
  static constexpr size_t kMaxRows = kManyRegisters ? 6 : HWY_NATIVE_FMA ? 4 : 3;
  // Sums restart this often, which keeps their rounding error near that of a short product.
  static constexpr size_t kDepthBlock = 256;
  static constexpr size_t kDepthPerLoad = 1;
  static constexpr size_t kBytesPerLoad = kLanes<T> * sizeof(Stored);

  // Eight independent sums cover the latency of two FMA units.
  static constexpr size_t Width(size_t rows) {
    return kManyRegisters ? (rows <= 2 ? 8 : 4) : (rows == 1 ? 8 : rows == 2 ? 4 : 3);
  }

  static HWY_INLINE Vec<T> Widened(const Stored* weights) {
    if constexpr (sizeof(Stored) == sizeof(T)) {
      return hn::Load(Tag<T>(), weights);
    } else {
      return hn::PromoteTo(Tag<T>(), hn::Load(hn::Rebind<Stored, Tag<T>>(), weights));
    }
  }

  template <size_t kRows, size_t kStrips>
  static void Run(const Tile<T>& tile) {
    Vec<T> sums[kRows][kStrips];
    const T* rows[kRows];
    ORT_RECURRENT_UNROLL
    for (size_t r = 0; r < kRows; ++r) {
      rows[r] = static_cast<const T*>(tile.rows[r]);
      ORT_RECURRENT_UNROLL
      for (size_t s = 0; s < kStrips; ++s) sums[r][s] = hn::Zero(Tag<T>());
    }
    const size_t stride = tile.strip_bytes / sizeof(Stored), end = tile.end;
    const Stored* weights = reinterpret_cast<const Stored*>(tile.strips) + tile.begin * kLanes<T>;
    uintptr_t prefetch = tile.prefetch;
    for (size_t k = tile.begin; k < end; ++k, weights += kLanes<T>) {
      if constexpr (kRows > 2) {
        PrefetchToL2(prefetch);
        prefetch += tile.prefetch_step;
      }
      Vec<T> w[kStrips];
      ORT_RECURRENT_UNROLL
      for (size_t s = 0; s < kStrips; ++s) w[s] = Widened(weights + s * stride);
      ORT_RECURRENT_UNROLL
      for (size_t r = 0; r < kRows; ++r) {
        const Vec<T> x = hn::Set(Tag<T>(), rows[r][k]);
        ORT_RECURRENT_UNROLL
        for (size_t s = 0; s < kStrips; ++s) sums[r][s] = hn::MulAdd(x, w[s], sums[r][s]);
      }
    }
    const Tile<T> local = tile;  // a copy, which the stores cannot alias
    ORT_RECURRENT_UNROLL
    for (size_t r = 0; r < kRows; ++r) {
      ORT_RECURRENT_UNROLL
      for (size_t s = 0; s < kStrips; ++s) StoreSum(sums[r][s], local, r, s);
    }
  }
};

constexpr size_t kMaxTileWidth = 8;

// Every tile of a format, at (rows - 1) * kMaxTileWidth + strips - 1.
template <class Tiles, class = std::make_index_sequence<Tiles::kMaxRows * kMaxTileWidth>>
struct TileTable;

template <class Tiles, size_t... kIndex>
struct TileTable<Tiles, std::index_sequence<kIndex...>> {
  static constexpr void (*kRun[])(const Tile<typename Tiles::Sum>&) = {
      &Tiles::template Run<kIndex / kMaxTileWidth + 1,
                           Least(kIndex % kMaxTileWidth + 1,
                                 Tiles::Width(kIndex / kMaxTileWidth + 1))>...};
};

// The next of the nearly equal pieces, none above `most`, that `left` splits into. Only the last
// two differ from `most`, which spares a division.
constexpr size_t NextPiece(size_t left, size_t most) {
  return left <= most ? left : left < 2 * most ? (left + 1) / 2 : most;
}

template <class Tiles>
void Multiply(const Product<typename Tiles::Sum>& p) {
  using T = typename Tiles::Sum;
  const size_t widest = Tiles::Width(Least(p.row_count, Tiles::kMaxRows));
  Tile<T> tile;
  tile.strip_bytes = p.strip_bytes;
  tile.out_stride = p.out_stride;
  tile.prefetch_step = 0;
  if (p.row_count > Tiles::kMaxRows) {
    // While the tiles of one group of strips run, they fetch the next group, a line at most each
    // time round their loop.
    const size_t group_bytes = widest * Tiles::kBytesPerLoad;
    tile.prefetch_step = Least(64, CeilDiv(group_bytes, CeilDiv(p.row_count, Tiles::kMaxRows)));
  }
  for (size_t done = 0, width; done < p.strip_count; done += width) {
    width = NextPiece(p.strip_count - done, widest);
    const size_t first = p.backwards ? p.strip_count - done - width : done;
    tile.strips = p.strips + first * p.strip_bytes;
    tile.prefetch = reinterpret_cast<uintptr_t>(tile.strips);
    if (tile.prefetch_step) {
      tile.prefetch += p.backwards ? 0 - widest * p.strip_bytes : width * p.strip_bytes;
    }
    tile.begin = 0;
    do {
      tile.end = tile.begin + Least(Tiles::kDepthBlock, p.depth - tile.begin);
      for (size_t row = 0, height; row < p.row_count; row += height) {
        height = NextPiece(p.row_count - row, Tiles::kMaxRows);
        tile.rows = p.rows + row;
        tile.out = p.out + row * p.out_stride + first * kLanes<T>;
        tile.addend = tile.begin ? tile.out : p.bias ? p.bias + first * kLanes<T> : nullptr;
        tile.addend_stride = tile.begin ? p.out_stride : 0;
        TileTable<Tiles>::kRun[(height - 1) * kMaxTileWidth + width - 1](tile);
        tile.prefetch += (tile.end - tile.begin) / Tiles::kDepthPerLoad * tile.prefetch_step;
      }
      tile.begin = tile.end;
    } while (tile.begin < p.depth);
  }
}

}  // namespace
}  // namespace ort_recurrent::kernels
