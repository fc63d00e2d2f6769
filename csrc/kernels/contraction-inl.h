// Products whose rows and terms are listed by offset: convolutions, and matrices as they lie.
#pragma once

#include "kernels/arrays.h"
#include "kernels/product-inl.h"

namespace ort_recurrent::kernels {
namespace {

// Only AVX-512 does that for nothing.
constexpr bool kMasksLastPanel = HWY_ARCH_X86 && kManyRegisters;

// Beyond this, the rows' addresses do not fit in registers.
constexpr size_t kMaxTileHeight = 8;

// The sums, a vector of b for each panel and one broadcast must fit. A single row keeps no b.
constexpr size_t TallestTile(size_t width) {
  const size_t spare = HWY_REGISTERS - (HWY_NATIVE_FMA ? 1 : 2) - width;
  return spare < width ? 1 : Least(kMaxTileHeight, spare / width);
}

// Tiles of one height, over some panels and a block of the depth.
struct TileColumn {
  float* out;
  const float *a, *b, *addend;
  const Contraction::Term *begin, *end;
  ptrdiff_t panel_stride, out_panel_stride;
  size_t last_lanes;  // of the last panel
  Contraction::Addend addend_kind;
  Epilogue epilogue;
  Contraction::Taps taps;
  size_t first_tap, first_tap_terms;  // where the block of the depth starts, and how much is left
};

template <size_t kRows, size_t kPanels>
void ContractTiles(const TileColumn& t, const Contraction::Row* rows, size_t tiles) {
  const Tag<float> d;
  const FirstLanes last{t.last_lanes};
  for (; tiles; --tiles, rows += kRows) {
    Vec<float> sums[kRows][kPanels];
    const auto for_each_sum = [&](auto visit) __attribute__((always_inline)) {
      ORT_RECURRENT_UNROLL
      for (size_t r = 0; r < kRows; ++r) {
        ORT_RECURRENT_UNROLL
        for (size_t s = 0; s < kPanels; ++s) visit(sums[r][s], r, s);
      }
    };
    for_each_sum([&](Vec<float>& sum, size_t, size_t)
                     __attribute__((always_inline)) { sum = hn::Zero(d); });
    // Addresses, which may lie outside the image until a term is added.
    uintptr_t a[kRows];
    const auto own_address = [&](size_t r) __attribute__((always_inline)) {
      return reinterpret_cast<uintptr_t>(t.a) + uintptr_t(rows[r].a) * sizeof(float);
    };
    ORT_RECURRENT_UNROLL
    for (size_t r = 0; r < kRows; ++r) a[r] = own_address(r);
    uint64_t outside_for_any = 0, outside_for_all = ~uint64_t{0};
    if (t.taps.terms) {
      ORT_RECURRENT_UNROLL
      for (size_t r = 0; r < kRows; ++r) {
        outside_for_any |= rows[r].taps_outside;
        outside_for_all &= rows[r].taps_outside;
      }
    }
    uint64_t tap = uint64_t{1} << t.first_tap;
    size_t tap_terms = t.first_tap_terms;
    for (const Contraction::Term* term = t.begin; term != t.end; tap <<= 1) {
      const Contraction::Term* stop = t.end;
      if (HWY_UNLIKELY(outside_for_any)) {
        stop = term + Least(tap_terms, size_t(t.end - term));
        tap_terms = t.taps.terms;
        if (tap & outside_for_all) {
          term = stop;
          continue;
        }
        const uintptr_t zeros =
            reinterpret_cast<uintptr_t>(t.taps.zeros) - uintptr_t(term->a) * sizeof(float);
        if (outside_for_any != outside_for_all) {
          ORT_RECURRENT_UNROLL
          for (size_t r = 0; r < kRows; ++r)
            a[r] = rows[r].taps_outside & tap ? zeros : own_address(r);
        }
      }
      for (; term != stop; ++term) {
        Vec<float> b[kPanels];
        ORT_RECURRENT_UNROLL
        for (size_t s = 0; s < kPanels; ++s) {
          const float* const panel = t.b + term->b + ptrdiff_t(s) * t.panel_stride;
          b[s] = kMasksLastPanel && s + 1 == kPanels ? last(panel) : hn::LoadU(d, panel);
          if constexpr (kRows > 1) KeepInRegister(b[s]);
        }
        ORT_RECURRENT_UNROLL
        for (size_t r = 0; r < kRows; ++r) {
          const uintptr_t address = a[r] + uintptr_t(term->a) * sizeof(float);
          const Vec<float> x = hn::Set(d, *reinterpret_cast<const float*>(address));
          ORT_RECURRENT_UNROLL
          for (size_t s = 0; s < kPanels; ++s) sums[r][s] = hn::MulAdd(x, b[s], sums[r][s]);
        }
      }
    }

    if (t.addend_kind == Contraction::kByRow) {
      for_each_sum([&](Vec<float>& sum, size_t r, size_t) __attribute__((always_inline)) {
        sum = hn::Add(sum, hn::Set(d, t.addend[rows[r].addend]));
      });
    } else if (t.addend_kind != Contraction::kNone) {
      const bool resumes = t.addend_kind == Contraction::kSumsSoFar;
      const float* const first = resumes ? t.out : t.addend;
      const auto offset = resumes ? &Contraction::Row::out : &Contraction::Row::addend;
      const ptrdiff_t apart = resumes ? t.out_panel_stride : ptrdiff_t{kLanes<float>};
      for_each_sum([&](Vec<float>& sum, size_t r, size_t s) __attribute__((always_inline)) {
        const float* addend = first + rows[r].*offset + ptrdiff_t(s) * apart;
        sum = hn::Add(sum, s + 1 < kPanels ? hn::LoadU(d, addend) : last(addend));
      });
    }
    ApplyEpilogue(t.epilogue, [&](auto apply) __attribute__((always_inline)) {
      for_each_sum([&](Vec<float>& sum, size_t, size_t)
                       __attribute__((always_inline)) { sum = apply(sum); });
    });
    float* out[kRows];
    ORT_RECURRENT_UNROLL
    for (size_t r = 0; r < kRows; ++r) out[r] = t.out + rows[r].out;
    const ptrdiff_t out_panel_stride = t.out_panel_stride;
    for_each_sum([&](Vec<float>& sum, size_t r, size_t s) __attribute__((always_inline)) {
      float* const to = out[r] + ptrdiff_t(s) * out_panel_stride;
      s + 1 < kPanels ? hn::StoreU(sum, d, to) : last.Store(sum, to);
    });
  }
}

// At (panels - 1) * kMaxTileHeight + rows - 1.
template <class = std::make_index_sequence<kMaxTileWidth * kMaxTileHeight>>
struct ContractionTiles;

template <size_t... kIndex>
struct ContractionTiles<std::index_sequence<kIndex...>> {
  static constexpr void (*kRun[])(const TileColumn&, const Contraction::Row*, size_t) = {
      &ContractTiles<Least(kIndex % kMaxTileHeight + 1, TallestTile(kIndex / kMaxTileHeight + 1)),
                     kIndex / kMaxTileHeight + 1>...};
};

// All of the rows in one tile if they can be, so that b is read once.
HWY_INLINE size_t WidestTile(size_t rows, size_t panels) {
  const size_t usual = !kManyRegisters ? (panels == 2 || panels == 4 ? 2 : 3) : panels == 5 ? 5 : 4;
  size_t width = kMaxTileWidth;
  while (width > usual && TallestTile(width) < rows) --width;
  return width;
}

HWY_INLINE void ContractRows(const TileColumn& column, const Contraction::Row* rows, size_t count,
                             size_t width) {
  const auto* const by_height = &ContractionTiles<>::kRun[(width - 1) * kMaxTileHeight];
  const uint32_t tallest = uint32_t(TallestTile(width)), total = uint32_t(count);
  if (total <= tallest) return by_height[total - 1](column, rows, 1);
  const uint32_t tiles = (total + tallest - 1) / tallest;
  const uint32_t height = total / tiles, taller = total % tiles;
  if (taller) by_height[height](column, rows, taller);
  by_height[height - 1](column, rows + taller * (height + 1), tiles - taller);
}

// An infinity or a NaN reaches even the results whose weights for it are zero.
HWY_INLINE bool AreFinite(const Contraction& c, const float* a, size_t first_row, size_t rows) {
  const Tag<float> d;
  auto are_finite = hn::SetMask(d, true);
  for (size_t row = first_row; row < first_row + rows; ++row) {
    const float* const values = a + c.rows[row].a + c.terms[0].a;
    for (size_t k = 0; k < c.depth; k += kLanes<float>)
      are_finite = hn::And(are_finite, hn::IsFinite(hn::LoadN(d, values + k, c.depth - k)));
  }
  return hn::AllTrue(d, are_finite);
}

void Contract(const Contraction& c, Operands operands, Panels panels) {
  // Enough rows to hide the fetching of b, and few enough to stay in the cache beside it.
  constexpr size_t kRowsAtOnce = 96;
  TileColumn column;
  column.a = static_cast<const float*>(operands[1]);
  column.panel_stride = c.panel_stride;
  column.out_panel_stride = c.out_panel_stride;
  column.taps = c.taps;
  column.first_tap = column.first_tap_terms = 0;
  const float* addend = c.addend ? static_cast<const float*>(operands[3]) : nullptr;
  for (size_t row = 0, rows; row < c.row_count; row += rows) {
    rows = NextPiece(c.row_count - row, kRowsAtOnce);
    const bool skips_zeros = c.bands && AreFinite(c, column.a, row, rows);
    const size_t widest = skips_zeros ? 1 : WidestTile(rows, panels.count);
    for (size_t done = 0, width; done < panels.count; done += width) {
      width = NextPiece(panels.count - done, widest);
      const size_t panel = panels.first + (panels.backwards ? panels.count - done - width : done);
      const size_t first_column = panel * kLanes<float>;
      column.out = static_cast<float*>(operands[0]) + ptrdiff_t(panel) * c.out_panel_stride;
      column.b = static_cast<const float*>(operands[2]) + ptrdiff_t(panel) * c.panel_stride;
      column.addend = addend + (c.addend == Contraction::kByColumn ? first_column : 0);
      column.last_lanes = Least(kLanes<float>, c.columns - (panel + width - 1) * kLanes<float>);
      const Contraction::Band band = skips_zeros ? c.bands[panel] : Contraction::Band{0, c.depth};
      size_t begin = band.begin;
      do {
        const size_t end = Least(band.end, (begin / kFloatDepthBlock + 1) * kFloatDepthBlock);
        column.begin = c.terms + begin;
        column.end = c.terms + end;
        if (const size_t each = c.taps.terms) {
          column.first_tap = begin / each;
          column.first_tap_terms = each - begin % each;
        }
        column.addend_kind = begin > band.begin ? Contraction::kSumsSoFar : c.addend;
        column.epilogue = end == band.end ? c.epilogue : Epilogue{};
        ContractRows(column, c.rows + row, rows, width);
        begin = end;
      } while (begin < band.end);
    }
  }
}

}  // namespace
}  // namespace ort_recurrent::kernels
