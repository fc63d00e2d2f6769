// Rows times a matrix in panels: the register tiles, and the one loop nest that walks them for
// every weight format.
#pragma once

#include <utility>

#include "kernels/epilogue-inl.h"

namespace ort_recurrent::kernels {

namespace {

// With 32 registers, 6 x 4 sums, 4 weights and a broadcast fit; with 16, 4 x 3.
constexpr bool kManyRegisters = HWY_REGISTERS >= 32;

// One register tile over a range of the depth.
template <class T>
struct Tile {
  const void* const* rows;
  const std::byte* panels;  // at `begin`
  size_t panel_bytes;
  size_t begin, end;
  const T* addend;  // the bias, the sums so far, or null
  size_t addend_stride;
  T* out;
  size_t out_stride;
  uintptr_t prefetch;  // weights that a later tile needs
  size_t prefetch_step;
};

template <class T>
HWY_INLINE void StoreSum(Vec<T> sum, const Tile<T>& tile, size_t row, size_t panel) {
  const size_t column = panel * kLanes<T>;
  if (tile.addend) {
    sum = hn::Add(sum, hn::LoadU(Tag<T>(), tile.addend + row * tile.addend_stride + column));
  }
  hn::StoreU(sum, Tag<T>(), tile.out + row * tile.out_stride + column);
}

// Compilers for x86 would rather load a weight again for each row.
template <class V>
HWY_INLINE void KeepInRegister([[maybe_unused]] V& vector) {
#if HWY_ARCH_X86
  asm("" : "+v"(vector.raw));
#endif
}

// A request for a line that L2 has already would only take bandwidth from the tile's own loads.
template <size_t kPanels>
HWY_INLINE void PrefetchToL2(uintptr_t& address, size_t step) {
  if (step == 0) return;
  ORT_RECURRENT_UNROLL
  for (size_t ahead = 0; ahead < (kPanels + 1) * sizeof(Vec<float>); ahead += 64) {
    if (ahead >= step) break;
    __builtin_prefetch(reinterpret_cast<const void*>(address + ahead), 0, 2);
  }
  address += step;
}

// Weights stored as `Stored`, summed in T.
template <class T, class Stored>
struct FloatTiles {
  using Sum = T;
  static constexpr size_t kMaxRows = kManyRegisters ? 6 : HWY_NATIVE_FMA ? 4 : 3;
  static constexpr size_t kDepthBlock = kFloatDepthBlock;
  static constexpr size_t kDepthPerLoad = 1;
  static constexpr size_t kBytesPerLoad = kLanes<T> * sizeof(Stored);

  // Eight independent sums cover the latency of two FMA units.
  static constexpr size_t Width(size_t rows) {
    return kManyRegisters ? (rows <= 2   ? 8
                             : rows <= 4 ? 6
                                         : 4)
                          : (rows == 1   ? 8
                             : rows == 2 ? 4
                                         : 3);
  }

  static HWY_INLINE Vec<T> Widened(const Stored* weights) {
    if constexpr (sizeof(Stored) == sizeof(T)) {
      return hn::Load(Tag<T>(), weights);
    } else {
      return hn::PromoteTo(Tag<T>(), hn::Load(hn::Rebind<Stored, Tag<T>>(), weights));
    }
  }

  template <size_t kRows, size_t kPanels>
  static void Run(const Tile<T>& tile) {
    Vec<T> sums[kRows][kPanels];
    const T* rows[kRows];
    ORT_RECURRENT_UNROLL
    for (size_t r = 0; r < kRows; ++r) {
      rows[r] = static_cast<const T*>(tile.rows[r]);
      ORT_RECURRENT_UNROLL
      for (size_t s = 0; s < kPanels; ++s) sums[r][s] = hn::Zero(Tag<T>());
    }
    const size_t stride = tile.panel_bytes / sizeof(Stored), end = tile.end;
    const Stored* weights = reinterpret_cast<const Stored*>(tile.panels);
    uintptr_t prefetch = tile.prefetch;
    for (size_t k = tile.begin; k < end; ++k, weights += kLanes<T>) {
      PrefetchToL2<kPanels>(prefetch, tile.prefetch_step);
      if constexpr (kRows == 1) {
        // Eight widened weights would not fit beside the sums, so each is used at once.
        const Vec<T> x = hn::Set(Tag<T>(), rows[0][k]);
        ORT_RECURRENT_UNROLL
        for (size_t s = 0; s < kPanels; ++s) {
          sums[0][s] = hn::MulAdd(x, Widened(weights + s * stride), sums[0][s]);
        }
        continue;
      }
      Vec<T> w[kPanels];
      ORT_RECURRENT_UNROLL
      for (size_t s = 0; s < kPanels; ++s) {
        w[s] = Widened(weights + s * stride);
        KeepInRegister(w[s]);
      }
      ORT_RECURRENT_UNROLL
      for (size_t r = 0; r < kRows; ++r) {
        const Vec<T> x = hn::Set(Tag<T>(), rows[r][k]);
        ORT_RECURRENT_UNROLL
        for (size_t s = 0; s < kPanels; ++s) sums[r][s] = hn::MulAdd(x, w[s], sums[r][s]);
      }
    }
    const Tile<T> local = tile;  // a copy, which the stores cannot alias
    ORT_RECURRENT_UNROLL
    for (size_t r = 0; r < kRows; ++r) {
      ORT_RECURRENT_UNROLL
      for (size_t s = 0; s < kPanels; ++s) StoreSum(sums[r][s], local, r, s);
    }
  }
};

constexpr size_t kMaxTileWidth = 8;

// Every tile of a format, at (rows - 1) * kMaxTileWidth + panels - 1.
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

// It follows each tile, whose sums are still in L1. In the tiles, it would treble their code.
template <class T>
HWY_NOINLINE void FinishTile(const Tile<T>& tile, size_t height, size_t width, Epilogue epilogue) {
  if constexpr (sizeof(T) == sizeof(float)) {
    ApplyEpilogue(epilogue, [&](auto apply) __attribute__((always_inline)) {
      for (size_t row = 0; row < height; ++row) {
        float* const out = tile.out + row * tile.out_stride;
        for (size_t column = 0; column < width * kLanes<T>; column += kLanes<T>)
          WholeVectors().Store(apply(WholeVectors()(out + column)), out + column);
      }
    });
  }
}

// Every row against `width` panels from `first` on, over the block of the depth at `begin`. The
// tile says where that block's weights are.
template <class Tiles, class T>
HWY_INLINE void RunTiles(const Product<T>& p, Tile<T>& tile, size_t first, size_t width,
                         size_t begin) {
  tile.begin = begin;
  tile.end = begin + Least(Tiles::kDepthBlock, p.depth - begin);
  tile.out_stride = p.out_stride;
  tile.addend_stride = begin ? p.out_stride : 0;
  for (size_t row = 0, height; row < p.row_count; row += height) {
    height = NextPiece(p.row_count - row, Tiles::kMaxRows);
    tile.rows = p.rows + row;
    tile.out = p.out + row * p.out_stride + first * kLanes<T>;
    tile.addend = begin ? tile.out : p.bias ? p.bias + first * kLanes<T> : nullptr;
    TileTable<Tiles>::kRun[(height - 1) * kMaxTileWidth + width - 1](tile);
    if (p.epilogue.kind && tile.end == p.depth) FinishTile(tile, height, width, p.epilogue);
    tile.prefetch += (tile.end - begin) / Tiles::kDepthPerLoad * tile.prefetch_step;
  }
}

// While the tiles of one group of panels run, they fetch the next group into L2. This is how far
// to move on each time round their loops. A single tile has no time to spare, unless it
// waits for memory anyway, and in long panels the CPU's own prefetching does better.
template <class Tiles, class T>
size_t PrefetchStep(const Product<T>& p, size_t width) {
  constexpr size_t kLongPanelBytes = 20 << 10;
  if (!p.next && !p.is_beyond_l2) return 0;
  if (p.row_count <= Tiles::kMaxRows && (!p.next || p.panel_bytes > kLongPanelBytes)) return 0;
  return CeilDiv(width * Tiles::kBytesPerLoad, CeilDiv(p.row_count, Tiles::kMaxRows));
}

// Returns where the panels lie that are used after those from `first` on.
template <class T>
uintptr_t PanelsAfter(const Product<T>& p, size_t first, size_t width) {
  const uintptr_t own = reinterpret_cast<uintptr_t>(p.panels + first * p.panel_bytes);
  if (p.next && first + width == p.panel_count) return reinterpret_cast<uintptr_t>(p.next);
  return own + (p.backwards ? 0 - width : width) * p.panel_bytes;
}

template <class Tiles>
void Multiply(const Product<typename Tiles::Sum>& p) {
  const size_t widest = Tiles::Width(Least(p.row_count, Tiles::kMaxRows));
  Tile<typename Tiles::Sum> tile;
  tile.panel_bytes = p.panel_bytes;
  tile.prefetch_step = PrefetchStep<Tiles>(p, widest);
  for (size_t done = 0, width; done < p.panel_count; done += width) {
    width = NextPiece(p.panel_count - done, widest);
    const size_t first = p.backwards ? p.panel_count - done - width : done;
    const std::byte* panels = p.panels + first * p.panel_bytes;
    tile.prefetch = PanelsAfter(p, first, width);
    size_t begin = 0;
    do {
      tile.panels = panels + begin / Tiles::kDepthPerLoad * Tiles::kBytesPerLoad;
      RunTiles<Tiles>(p, tile, first, width, begin);
      begin = tile.end;
    } while (begin < p.depth);
  }
}

// Multiplies by weights that fill(panel, begin, depth, out) brings to their native form, one block
// at a time. The blocks stay in the cache.
template <class T, class Fill>
void MultiplyThroughStack(const Product<T>& p, size_t prefetch_step, const Fill& fill) {
  using Tiles = FloatTiles<T, T>;
  constexpr size_t kWidth = Tiles::Width(Tiles::kMaxRows);
  constexpr size_t kStride = (Tiles::kDepthBlock + 1) * kLanes<T>;
  HWY_ALIGN T block[kWidth * kStride];
  Tile<T> tile;
  tile.panels = reinterpret_cast<const std::byte*>(block);
  tile.panel_bytes = kStride * sizeof(T);
  tile.prefetch_step = prefetch_step;
  for (size_t first = 0, width; first < p.panel_count; first += width) {
    width = NextPiece(p.panel_count - first, kWidth);
    tile.prefetch = reinterpret_cast<uintptr_t>(p.panels) + (first + width) * p.panel_bytes;
    size_t begin = 0;
    do {
      for (size_t s = 0; s < width; ++s) {
        fill(p.panels + (first + s) * p.panel_bytes, begin,
             Least(Tiles::kDepthBlock, p.depth - begin), block + s * kStride);
      }
      RunTiles<Tiles>(p, tile, first, width, begin);
      begin = tile.end;
    } while (begin < p.depth);
  }
}

// With many rows, widening each weight once costs less than widening it in every tile.
template <class Half>
void MultiplyHalves(const Product<float>& p) {
  using Tiles = FloatTiles<float, Half>;
  if (p.row_count <= 3 * Tiles::kMaxRows) return Multiply<Tiles>(p);
  MultiplyThroughStack(p, PrefetchStep<Tiles>(p, Tiles::Width(Tiles::kMaxRows)),
                       [](const std::byte* panel, size_t begin, size_t depth, float* out) {
                         const Half* from =
                             reinterpret_cast<const Half*>(panel) + begin * kLanes<float>;
                         for (size_t i = 0; i < depth * kLanes<float>; i += kLanes<float>) {
                           hn::Store(Tiles::Widened(from + i), Tag<float>(), out + i);
                         }
                       });
}

}  // namespace
}  // namespace ort_recurrent::kernels
