// Transposing and reversing with vectors.
#pragma once

#include "kernels/arrays.h"
#include "kernels/vector-inl.h"

namespace ort_recurrent::kernels {
namespace {

// Transposes the 4 x 4 blocks that lie in each 128 bits of four vectors.
template <class V>
HWY_INLINE void TransposeBlocks(V (&v)[4]) {
  const hn::DFromV<V> d;
  const hn::Repartition<uint64_t, decltype(d)> pairs;
  const auto a = hn::BitCast(pairs, hn::InterleaveLower(d, v[0], v[1])),
             b = hn::BitCast(pairs, hn::InterleaveLower(d, v[2], v[3]));
  const auto c = hn::BitCast(pairs, hn::InterleaveUpper(d, v[0], v[1])),
             e = hn::BitCast(pairs, hn::InterleaveUpper(d, v[2], v[3]));
  v[0] = hn::BitCast(d, hn::InterleaveLower(pairs, a, b));
  v[1] = hn::BitCast(d, hn::InterleaveUpper(pairs, a, b));
  v[2] = hn::BitCast(d, hn::InterleaveLower(pairs, c, e));
  v[3] = hn::BitCast(d, hn::InterleaveUpper(pairs, c, e));
}

// Four values from each of the columns 0, 4, 8 and so on.
template <class D>
HWY_INLINE hn::Vec<D> LoadEveryFourthColumn(D d, const float* values, ptrdiff_t stride) {
  if constexpr (hn::MaxLanes(D()) == 4) {
    return hn::LoadU(d, values);
  } else {
    const hn::Half<D> half;
    return hn::Combine(
        d, LoadEveryFourthColumn(half, values + ptrdiff_t(hn::MaxLanes(half)) * stride, stride),
        LoadEveryFourthColumn(half, values, stride));
  }
}

// At the edges a block steps back and writes some values twice.
template <class D>
void Transpose(const Transposition& given, Operands operands) {
  constexpr size_t kWidth = hn::MaxLanes(D());
  if constexpr (kWidth > 4) {
    if (given.columns < kWidth) return Transpose<hn::Half<D>>(given, operands);
  }
  const Transposition t = given;  // a copy, which the stores cannot alias
  float* const out = static_cast<float*>(operands[0]);
  const float* const in = static_cast<const float*>(operands[1]);
  // A band of rows uses up each cache line that it reads.
  constexpr size_t kBand = 16;
  for (size_t band = 0; band < t.rows; band += kBand) {
    for (size_t next_column = 0; next_column < t.columns; next_column += kWidth) {
      const ptrdiff_t column = ptrdiff_t(Least(next_column, t.columns - kWidth));
      for (size_t next_row = band; next_row < Least(band + kBand, t.rows); next_row += 4) {
        const ptrdiff_t row = ptrdiff_t(Least(next_row, t.rows - 4));
        hn::Vec<D> v[4];
        ORT_RECURRENT_UNROLL
        for (ptrdiff_t i = 0; i < 4; ++i) {
          v[i] = LoadEveryFourthColumn(D(), in + (column + i) * t.in_stride + row, t.in_stride);
        }
        TransposeBlocks(v);
        ORT_RECURRENT_UNROLL
        for (ptrdiff_t i = 0; i < 4; ++i)
          hn::StoreU(v[i], D(), out + (row + i) * t.out_stride + column);
      }
    }
  }
}

template <class D>
void Interleave(const Transposition& given, Operands operands) {
  const Transposition t = given;  // a copy, which the stores cannot alias
  const D d;
  for (size_t next = 0; next < t.rows; next += kLanes<float>) {
    const size_t row = Least(next, t.rows - kLanes<float>);
    const float* const in = static_cast<const float*>(operands[1]) + row;
    float* const out = static_cast<float*>(operands[0]) + row * t.columns;
    const Vec<float> a = hn::LoadU(d, in), b = hn::LoadU(d, in + t.in_stride);
    if (t.columns == 2) {
      hn::StoreInterleaved2(a, b, d, out);
    } else {
      hn::StoreInterleaved3(a, b, hn::LoadU(d, in + 2 * t.in_stride), d, out);
    }
  }
}

template <class D>
void Deinterleave(const Transposition& given, Operands operands) {
  const Transposition t = given;  // a copy, which the stores cannot alias
  const D d;
  for (size_t next = 0; next < t.columns; next += kLanes<float>) {
    const size_t column = Least(next, t.columns - kLanes<float>);
    const float* const in = static_cast<const float*>(operands[1]) + column * t.rows;
    float* const out = static_cast<float*>(operands[0]) + column;
    Vec<float> a, b, c;
    if (t.rows == 2) {
      hn::LoadInterleaved2(d, in, a, b);
    } else {
      hn::LoadInterleaved3(d, in, a, b, c);
      hn::StoreU(c, d, out + 2 * t.out_stride);
    }
    hn::StoreU(a, d, out);
    hn::StoreU(b, d, out + t.out_stride);
  }
}

// Calls copy(in, out, column) for kWidth columns at a time of each row. At its end a row steps
// back, and writes some values twice.
template <size_t kWidth, class Copy>
HWY_INLINE void CopyRows(const Transposition& given, Operands operands, const Copy& copy) {
  const Transposition t = given;  // a copy, which the stores cannot alias
  float* const out = static_cast<float*>(operands[0]);
  const float* const in = static_cast<const float*>(operands[1]);
  for (ptrdiff_t row = 0; row < ptrdiff_t(t.rows); ++row) {
    for (size_t next = 0; next < t.columns; next += kWidth)
      copy(in + row * t.in_stride, out + row * t.out_stride, Least(next, t.columns - kWidth));
  }
}

template <class D>
void ReadEveryOther(const Transposition& t, Operands operands) {
  constexpr size_t kWidth = hn::MaxLanes(D());
  CopyRows<kWidth>(t, operands, [](const float* in, float* out, size_t column) {
    // The second load ends at the last value that is wanted, and so has those in its odd lanes.
    const hn::Vec<D> first = hn::LoadU(D(), in + 2 * column);
    const hn::Vec<D> second = hn::LoadU(D(), in + 2 * column + kWidth - 1);
    hn::StoreU(hn::ConcatEven(D(), hn::DupOdd(second), first), D(), out + column);
  });
}

template <class D>
void ZipRows(const Zip& given, Operands operands) {
  const Zip z = given;  // a copy, which the stores cannot alias
  const D d;
  constexpr size_t kL = kLanes<float>;
  const FirstLanes rest{z.columns % kL};
  const size_t whole = z.columns - rest.count;
  for (ptrdiff_t row = 0; row < ptrdiff_t(z.rows); ++row) {
    float* const out = static_cast<float*>(operands[0]) + row * z.out_stride;
    const float* const first = static_cast<const float*>(operands[1]) + row * z.first_stride;
    const float* const second = static_cast<const float*>(operands[2]) + row * z.second_stride;
    for (size_t column = 0; column < whole; column += kL) {
      hn::StoreInterleaved2(hn::LoadU(d, first + column), hn::LoadU(d, second + column), d,
                            out + 2 * column);
    }
    if (!rest.count) continue;
    const Vec<float> a = rest(first + whole), b = rest(second + whole);
    StoreFirst(hn::InterleaveWholeLower(d, a, b), out + 2 * whole, Least(kL, 2 * rest.count));
    if (2 * rest.count > kL)
      StoreFirst(hn::InterleaveWholeUpper(d, a, b), out + 2 * whole + kL, 2 * rest.count - kL);
  }
}

template <class D>
void ReverseRows(const Transposition& t, Operands operands) {
  constexpr size_t kWidth = hn::MaxLanes(D());
  CopyRows<kWidth>(t, operands, [](const float* in, float* out, size_t column) {
    hn::StoreU(hn::Reverse(D(), hn::LoadU(D(), in - (column + kWidth - 1))), D(), out + column);
  });
}

}  // namespace
}  // namespace ort_recurrent::kernels
