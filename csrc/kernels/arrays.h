// The float32 kernels of programs. Each takes its geometry, which a plan works out once, and the
// addresses of its operands, with the result first. Strides count elements. No kernel touches
// memory outside its operands unless it says so.
#pragma once

#include "kernels/api.h"
#include "kernels/resampling.h"

namespace ort_recurrent::kernels {

using Operands = void* const*;

// How an operand lies against a result of [rows][columns].
struct Spread {
  ptrdiff_t row_stride;
  bool one_per_row;  // or else its columns are contiguous
};

// An element-wise function.
struct Map {
  size_t rows, columns;
  ptrdiff_t out_stride;
  Spread in[3];
  float alpha, beta;
};

struct ElementwiseKernel {
  const char* name;
  size_t arity;
  void (*run)(const Map&, Operands);
};

// out[row][column] = in[column][row], for at least kFewest of each.
struct Transposition {
  static constexpr int64_t kFewest = 4;

  size_t rows, columns;
  ptrdiff_t out_stride, in_stride;
};

// out[row][2 * column] = first[row][column], and the place after it gets that of `second`.
struct Zip {
  size_t rows, columns;
  ptrdiff_t out_stride, first_stride, second_stride;
};

// Reduces each contiguous row to one value, or for a softmax to as many.
struct RowReduction {
  size_t rows, columns;
  ptrdiff_t out_stride, in_stride;
  float divisor;
  ptrdiff_t column_stride = 1;  // only if each value is a vector of steps
};

// Reduces shifted copies of x, the taps, element by element. The operands are out and x, and for a
// weighted sum also the weights and a bias, which must be followed by padding.
struct Stencil {
  struct Taps {
    size_t count;
    ptrdiff_t x_stride, weight_stride;
  };

  size_t rows, columns;
  ptrdiff_t out_stride, x_stride;
  Spread weights, bias;  // `one_per_row` is the same for both
  Taps outer, inner;
  float divisor;
  Epilogue epilogue;
};

struct ReductionKernel {
  const char* name;
  void (*along_rows)(const RowReduction&, Operands);
  // The same bits, for rows whose values are vectors with a step in each lane.
  void (*along_rows_in_lanes)(const RowReduction&, Operands);
  void (*across_taps)(const Stencil&, Operands);
};

// out[row][column] = addend + the sum over k of a[row, k] b[k][column]. Lists of offsets say where
// each row and each k lie, so a may be a window on an image and neither side is ever gathered. A
// sum is taken in one order whatever the other rows and columns are. It may read whole vectors of
// b.
struct Contraction {
  struct Row {
    ptrdiff_t out, a, addend;
    uint64_t taps_outside;  // a bit for each
  };
  struct Term {
    ptrdiff_t a, b;
  };
  enum Addend : uint8_t { kNone, kByColumn, kByRow, kSumsSoFar };
  // If the terms are a window's, each tap has as many. They are contiguous in a, so where
  // a row's tap lies outside the image, it can read zeros instead.
  struct Taps {
    const float* zeros = nullptr;
    size_t terms = 0;
  };
  static constexpr int64_t kMostTaps = 64;
  // The terms outside of which a panel of b is zero, as most of a bank of filters is.
  struct Band {
    size_t begin, end;
  };

  const Row* rows;
  size_t row_count;
  const Term* terms;
  size_t depth;
  size_t columns;
  ptrdiff_t panel_stride, out_panel_stride;  // in b and out, from one vector of columns to the next
  Addend addend;
  Epilogue epilogue;
  Taps taps{};
  const Band* bands = nullptr;  // by panel; then the terms are contiguous in a
};

// out[i] = the sum over k of a[i][k] b[i][k], where both are contiguous along k.
struct Dots {
  size_t count, depth;
  ptrdiff_t out_stride, a_stride, b_stride;
};

// One head of a state [depth][width], through some tokens. With key k and value v, each token does
//   S = decay S;  S += k (v - k S) rate;  and for each of its queries, output = scale q S.
struct LinearAttention {
  enum Operand : size_t { kOutput, kPresent, kPast, kQuery, kKey, kValue, kDecay, kRate };
  static constexpr size_t kOperandCount = 8;
  // The workspace must hold so many vectors for each row of the state.
  static constexpr size_t kMostVectors = 4;

  // The rows of the output and of the query are the queries. Those of the decay are the state's.
  struct Strides {
    ptrdiff_t token, row;
  };

  size_t tokens, queries, depth, width;
  Strides strides[kOperandCount];
  bool decays;    // or else the decay is all ones
  bool corrects;  // or else it adds k v
  float scale;
};

// The vectors of columns that one call computes.
struct Panels {
  size_t first, count;
  bool backwards;
};

struct ArrayKernels {
  const ElementwiseKernel* elementwise;  // these lists end with a null name
  const ElementwiseKernel* chains;       // "F+G" is G(F(its first operands), its last one)
  const ReductionKernel* reductions;
  ElementwiseKernel identity;
  ElementwiseKernel inverse_deviation;  // 1 / sqrt(x + alpha)
  void (*transpose)(const Transposition&, Operands);
  // Transpositions to and from two or three columns with no gaps. The other side has a vector.
  void (*interleave)(const Transposition&, Operands);
  void (*deinterleave)(const Transposition&, Operands);
  // Each row of the input, `in_stride` apart, is read backwards. It has a vector at least.
  void (*reverse)(const Transposition&, Operands);
  // It takes every other value of each row. The result's rows have a vector at least.
  void (*read_every_other)(const Transposition&, Operands);
  void (*zip)(const Zip&, Operands);
  void (*weighted_sum)(const Stencil&, Operands);
  // The same, if every row has the same weights, which differ by column.
  void (*depthwise)(const Stencil&, Operands);
  void (*contract)(const Contraction&, Operands, Panels);
  bool masks_last_panel;  // so that it reads nothing past the columns of b
  void (*dots)(const Dots&, Operands);
  void (*softmax)(const RowReduction&, Operands);
  void (*log_softmax)(const RowReduction&, Operands);
  void (*sample_grid)(const GridSampling&, Operands);
  void (*resize_axis)(const AxisResizing&, Operands);
  void (*attend_linearly)(const LinearAttention&, Operands, float* workspace);
};

}  // namespace ort_recurrent::kernels
