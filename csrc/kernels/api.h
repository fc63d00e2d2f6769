// What the vector code offers to the rest of the library: plain argument structs, and one table of
// functions for each instruction set. Nothing here checks anything; callers validate first.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ort_recurrent::kernels {

// Bytes in the widest vector. Buffers that kernels may overrun end in this much padding.
inline constexpr size_t kMaxVectorBytes = 64;

// ---- Products -----------------------------------------------------------------------------------

// Sums of floats restart this often, which keeps their rounding error near that of a short product.
inline constexpr size_t kFloatDepthBlock = 256;

// A packed matrix is a run of panels. A panel holds one vector of output columns for each input in
// turn, so any number of neighbouring panels make a register tile.
enum class PanelFormat : uint8_t {
  kNative,    // [depth][lanes] of the compute type
  kFloat16,   // [depth][lanes], widened as they are read
  kBFloat16,  // likewise
  kInt8,      // a vector for each LevelHeader, then [depth / 4][lanes][4] int8
  kInt16,     // likewise with [depth / 2][lanes][2] int16; of the header, only the scales are used
  kUnpacked,  // an UnpackedPanel, for weights that are used too little to repay packing
};
inline constexpr size_t kPanelFormatCount = 6;

// The scales are floats, and the others int32.
enum LevelHeader : size_t { kScales, kColumnSums, kZeroPoints, kHeaderVectors };

struct UnpackedPanel {
  const void* weights;  // [columns][depth] of the compute type
  size_t columns;
};

// Starts each row that multiplies a matrix of integers; the row's levels follow.
struct alignas(16) QuantizedRow {
  float scale;
  int32_t zero_point;  // 0 for int16
  int32_t steps;  // the sum of its levels less the zero point; 0 will do if the matrix has none
};

// How a model rounds a tensor to levels from 0 to 255.
struct Quantization {
  float scale, zero_point;
};

// A sum of int16 products restarts after each block of the depth. Within a block, the Euclidean
// lengths of a row and of a column are bounded, and so by Cauchy-Schwarz is every partial sum.
inline constexpr size_t kInt16Block = 512;
inline constexpr int64_t kLongestInt16Row = 32767;
inline constexpr int64_t kLongestInt16Column = 65535;
static_assert(kLongestInt16Row * kLongestInt16Column <= INT32_MAX);

// An activation that is cheap enough to apply to sums on their way out of the registers.
struct Epilogue {
  // kHardSwish is x * Clip(slope * x + shift).
  enum Kind : uint8_t { kNone, kClip, kLeaky, kHardSwish } kind = kNone;
  float slope = 0, shift = 0, low = 0, high = 0;
};

// out = bias + rows * panels. A sum is taken in one order whatever the other rows and panels are,
// so results do not depend on batching or on threads.
template <class T>
struct Product {
  const void* const* rows;  // [row_count] pointers to [depth] of T, or to a QuantizedRow
  size_t row_count;
  const std::byte* panels;
  size_t panel_bytes;
  size_t panel_count;
  size_t depth;
  const T* bias;  // [panel_count * lanes], or null
  T* out;         // [row_count][out_stride]
  size_t out_stride;
  bool backwards;                   // last panel first
  bool is_beyond_l2 = false;        // the panels are probably not in it
  Epilogue epilogue{};              // for float only
  const std::byte* next = nullptr;  // the panels of a later product, to fetch after these
};

// ---- Gates --------------------------------------------------------------------------------------

enum class ActivationKind : uint8_t {
  kSigmoid,
  kTanh,
  kRelu,
  kSoftsign,
  kSoftplus,
  kLeakyRelu,
  kThresholdedRelu,
  kElu,
  kHardSigmoid,
  kAffine,
  kScaledTanh,
};

struct Activation {
  ActivationKind kind;
  float alpha;
  float beta;
  bool zeroes_nan = false;
};

struct GateOptions {
  Activation f, g, h;
  float clip;  // infinity for none
  bool input_forget;
  bool clips_nan;  // a gate's NaN counts as the upper bound
};

// What turns products into new state. A unit is one vector of hidden values; the products hold the
// gates of a unit side by side, in FICO or ZRH order.
enum class GateStage : uint8_t {
  kLstm,
  kGruLinearBeforeReset,
  kGruReset,      // z and r: leaves z in `cell` and r * h in `h_next`
  kGruCandidate,  // follows kGruReset and the product with r * h
  kRnn,
};
inline constexpr size_t kGateStageCount = 5;

template <class T>
struct Gates {
  const GateOptions* options;
  size_t rows;
  size_t first_unit;
  size_t units;
  const T* projected;  // W x + b, from first_unit on
  size_t projected_stride;
  const T* recurrent;  // R h, from first_unit on
  size_t recurrent_stride;
  const T* h;  // this and the next two are [rows][state_stride], from unit 0 on
  T* h_next;
  T* cell;
  size_t state_stride;
  const T* peepholes;  // [unit][i, o, f][lanes], or null
  T* const* y;         // y[row] + y_offset receives [hidden] values; or null
  ptrdiff_t y_offset;
  size_t hidden;
  const uint8_t* live;  // rows marked 0 are skipped; or null
};

// One row in one direction of a layer whose state fits in a vector. It has the usual activations.
template <class T>
struct SmallCell {
  const T* weights;  // R, in kNative panels
  const T* bias;     // of R h, or null
  const T* projected;
  ptrdiff_t projected_step;
  T* y;  // or null
  ptrdiff_t y_step;
  const T *first_h, *first_c;  // null for zeros
  T *last_h, *last_c;          // or null
};

// Each step of such a cell is one long chain of latencies, so several take their steps side by
// side.
template <class T>
struct SmallCells {
  static constexpr size_t kMost = 16;

  const SmallCell<T>* cells;
  size_t count;
  size_t steps;
  size_t hidden;
  size_t panel_stride;
};

// Cells that fill half a vector at most, and so can share one.
struct PackedCells {
  static constexpr size_t kMostTracks = 4;
  static constexpr size_t kFewestInAVector = 2;
  // The weights of the cells in one vector are [the two biases, R's rows, W's rows][gates][lanes].
  enum : size_t { kInputBias, kRecurrentBias, kFirstRow };

  struct Rows {
    float* first;  // null if there are none
    ptrdiff_t stride;
  };
  // One direction of one layer. It has a cell for each row.
  struct Track {
    const float *input_weights, *recurrent_weights;  // in kNative panels, one for each gate
    const float *input_bias, *recurrent_bias;        // or null
    Rows x, y;                                       // in its first step
    ptrdiff_t x_step, y_step;
    Rows first_h, first_c, last_h, last_c;
  };

  const Track* tracks;
  size_t track_count;  // a power of two
  size_t rows, steps;
  size_t inputs;  // 0 if x is W x + b already, in panels
  size_t hidden;
  size_t panel_lanes, input_panel_stride, recurrent_panel_stride;
  bool has_weights;  // in the workspace, from an earlier call; then that is only read
};

// A layer for a vector of callers or frames at once, with one of them in each lane. So each value
// is a whole vector, and no lane is idle however few the units are.
struct CellsInLanes {
  // The workspace holds so many vectors for each unit of each direction: two sums for each of four
  // gates, h and c. The units are rounded up to whole blocks.
  static constexpr size_t kVectorsPerUnit = 10, kUnitsPerBlock = 4;

  struct Weights {
    const float* panels;  // kNative, and no deeper than kFloatDepthBlock
    const float* bias;    // or null
    size_t panel_stride, depth;
  };
  struct Vectors {
    float* first;  // null if there are none
    ptrdiff_t row, step, feature;
  };
  struct Direction {
    Weights input, recurrent;
    Vectors x, y, first_h, first_c, last_h, last_c;
  };

  const Direction* directions;
  size_t direction_count;
  size_t rows, steps;
  size_t panel_lanes;
};

template <class T>
struct CellKernels {
  size_t lanes;
  void (*multiply[kPanelFormatCount])(const Product<T>&);  // null where T has no such format
  // The usual ones ignore `options` and `peepholes`: default activations and nothing else. Their
  // first index, and that of the small cells, is `GateOptions::clips_nan`.
  void (*usual_gates[2][kGateStageCount])(const Gates<T>&);
  void (*general_gates[kGateStageCount])(const Gates<T>&);
  void (*small_cells[2][kGateStageCount])(const SmallCells<T>&);  // null for a step of two stages
  // Likewise. The workspace takes their weights, as its vectors need them.
  void (*packed_cells[2][kGateStageCount])(const PackedCells&, float* workspace);
  void (*cells_in_lanes[2][kGateStageCount])(const CellsInLanes&, float* workspace);  // likewise
  // Fills one kNative panel from `depth` values of each of [columns][stride].
  void (*pack)(const T* weights, size_t columns, size_t stride, size_t depth, T* panel);
};

// ---- One instruction set ------------------------------------------------------------------------

struct ArrayKernels;  // in arrays.h

struct Target {
  CellKernels<float> f32;
  CellKernels<double> f64;
  bool widens_in_hardware;  // float16 to float32
  bool takes_lowest_int8;   // as a weight
  void (*to_int8_row)(const float* row, size_t depth, QuantizedRow* out);
  void (*to_given_int8_row)(const float* row, size_t depth, Quantization, QuantizedRow* out);
  void (*to_int16_row)(const float* row, size_t depth, QuantizedRow* out);
  void (*from_float16)(const uint16_t* in, size_t count, float* out);
  void (*from_bfloat16)(const uint16_t* in, size_t count, float* out);
  void (*to_float16)(const float* in, size_t count, uint16_t* out);
  void (*to_bfloat16)(const float* in, size_t count, uint16_t* out);
  const ArrayKernels* arrays;
};

}  // namespace ort_recurrent::kernels
