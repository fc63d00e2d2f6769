#include "linear/matrix.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/cost.h"
#include "base/shared_weights.h"

namespace ort_recurrent {
namespace {

using kernels::PanelFormat;

bool IsExactly(DataType half, const MatrixSource& source, std::span<const ColumnRun> runs) {
  constexpr size_t kAtOnce = 256;
  uint16_t narrow[kAtOnce];
  float back[kAtOnce];
  for (const ColumnRun& run : runs) {
    const float* values = static_cast<const float*>(source.data) + run.first * source.depth;
    for (size_t i = 0, count = run.count * source.depth; i < count; i += kAtOnce) {
      const size_t n = std::min(kAtOnce, count - i);
      WriteValues(values + i, n, half, narrow, 1);
      ReadValues(half, narrow, 1, n, back);
      if (std::memcmp(values + i, back, n * sizeof(float)) != 0) return false;
    }
  }
  return true;
}

// Weights that are exactly 16-bit values give the same bits in either width, so speed decides.
// Widening costs a little more than reading float32 from L2, and far less than from beyond it.
// Weights that came as 16 bits stay so unless they are tiny: a whole model of them may fit in L2.
DataType StoredType(const MatrixSource& source, std::span<const ColumnRun> runs, MatrixUse use) {
  const kernels::Cpu& cpu = kernels::ThisCpu();
  const size_t bytes = runs.size() * cpu.target->f32.lanes * source.depth * sizeof(float);
  if (use != MatrixUse::kConstant || !cpu.target->widens_in_hardware) return DataType::kFloat32;
  if (IsHalf(source.type))
    return bytes > cost::HalvesWorthKeeping() ? source.type : DataType::kFloat32;
  for (const DataType half : {DataType::kFloat16, DataType::kBFloat16}) {
    if (bytes > cost::FloatsWorthNarrowing() && IsExactly(half, source, runs)) return half;
  }
  return DataType::kFloat32;
}

// These throw unless no product with the column can overflow. They return the column sum that its
// panel holds.
int32_t CheckColumn(std::span<const int8_t> column, bool takes_lowest) {
  if (column.size() > kMaxInt8Depth) {
    Fail("int8 weights may have ", kMaxInt8Depth, " inputs at most, but have ", column.size());
  }
  int32_t sum = 0;
  int8_t lowest = 0;
  for (const int8_t level : column) {
    sum += level;
    lowest = std::min(lowest, level);
  }
  if (lowest == INT8_MIN && !takes_lowest)
    Fail("int8 weights must lie in [-127, 127], but one is -128");
  return sum;
}

int32_t CheckColumn(std::span<const int16_t> column, bool) {
  using kernels::kInt16Block, kernels::kLongestInt16Column;
  for (size_t k = 0; k < column.size(); k += kInt16Block) {
    int64_t squares = 0;
    for (const int32_t level : column.subspan(k, std::min(kInt16Block, column.size() - k))) {
      squares += level * level;
    }
    if (squares > kLongestInt16Column * kLongestInt16Column) {
      Fail("each block of ", kInt16Block, " int16 weights of an output may have a Euclidean length",
           " of ", kLongestInt16Column, " at most, but one has ", std::sqrt(double(squares)));
    }
  }
  return 0;
}

}  // namespace

std::vector<ColumnRun> InterleavedRuns(size_t hidden, std::span<const size_t> blocks,
                                       size_t lanes) {
  std::vector<ColumnRun> runs;
  runs.reserve(CeilDiv(hidden, lanes) * blocks.size());
  for (size_t column = 0; column < hidden; column += lanes) {
    for (const size_t block : blocks) {
      runs.push_back({block * hidden + column, std::min(lanes, hidden - column)});
    }
  }
  return runs;
}

template <class T>
Matrix<T>::Matrix(const kernels::Target& target, const MatrixSource& source,
                  std::span<const ColumnRun> runs, MatrixUse use)
    : target_(&target), depth_(source.depth), panel_count_(runs.size()), use_(use) {
  if (source.type == DataType::kInt8) {
    PackLevels<int8_t>(source, runs, PanelFormat::kInt8);
  } else if (source.type == DataType::kInt16) {
    PackLevels<int16_t>(source, runs, PanelFormat::kInt16);
  } else if (use == MatrixUse::kFewSteps && source.type == kDataTypeOf<T>) {
    MakePanels(PanelFormat::kUnpacked, sizeof(kernels::UnpackedPanel),
               [&](size_t s, std::byte* panel) {
                 new (panel) kernels::UnpackedPanel{
                     static_cast<const T*>(source.data) + runs[s].first * depth_, runs[s].count};
               });
  } else {
    PackFloats(source, runs, sizeof(T) == 4 ? StoredType(source, runs, use) : kDataTypeOf<T>);
  }
}

template <class T>
template <class Fill>
void Matrix<T>::MakePanels(PanelFormat format, size_t panel_bytes, Fill fill) {
  format_ = format;
  multiply_ = cell().multiply[size_t(format)];
  panel_bytes_ =
      format == PanelFormat::kUnpacked ? panel_bytes : PaddedStride<std::byte>(panel_bytes);
  const size_t size = CheckedProduct(panel_count_, panel_bytes_);
  bytes_ = format == PanelFormat::kUnpacked ? panel_count_ * lanes() * depth_ * sizeof(T) : size;
  is_beyond_l2_ = bytes_ > cost::WeightsInL2();
  if (use_ == MatrixUse::kConstant) {
    Buffer packed(size);
    for (size_t s = 0; s < panel_count_; ++s) {
      std::byte* panel = packed.data() + s * panel_bytes_;
      fill(s, panel);
      std::memset(panel + panel_bytes, 0, panel_bytes_ - panel_bytes);
    }
    panels_ = ShareWeights(std::move(packed));
  } else {
    const auto scratch = std::make_shared<Scratch>(size);
    panels_ = {scratch, scratch->data()};
    for (size_t s = 0; s < panel_count_; ++s) fill(s, panels_.get() + s * panel_bytes_);
  }
}

template <class T>
void Matrix<T>::PackFloats(const MatrixSource& source, std::span<const ColumnRun> runs,
                           DataType stored) {
  const size_t values = CheckedProduct(depth_, lanes());
  const PanelFormat format = stored == DataType::kFloat16    ? PanelFormat::kFloat16
                             : stored == DataType::kBFloat16 ? PanelFormat::kBFloat16
                                                             : PanelFormat::kNative;
  const Buffer widened(IsHalf(source.type) ? values * sizeof(T) : 0);
  const Buffer wide_panel(IsHalf(stored) ? values * sizeof(T) : 0);
  MakePanels(format, values * SizeOf(stored), [&](size_t s, std::byte* panel) {
    const void* columns =
        static_cast<const std::byte*>(source.data) + runs[s].first * depth_ * SizeOf(source.type);
    if (IsHalf(source.type)) {
      ReadValues(source.type, columns, 1, runs[s].count * depth_,
                 reinterpret_cast<T*>(widened.data()));
      columns = widened.data();
    }
    T* packed = reinterpret_cast<T*>(IsHalf(stored) ? wide_panel.data() : panel);
    cell().pack(static_cast<const T*>(columns), runs[s].count, depth_, depth_, packed);
    if (IsHalf(stored)) WriteValues(packed, values, stored, panel, 1);
  });
}

template <class T>
template <class Level>
void Matrix<T>::PackLevels(const MatrixSource& source, std::span<const ColumnRun> runs,
                           PanelFormat format) {
  const size_t lanes = cell().lanes, column_bytes = depth_ * sizeof(Level);
  quantize_ = sizeof(Level) == 1 ? target_->to_int8_row : target_->to_int16_row;
  // Room for a QuantizedRow, and for the last vector of levels.
  prepared_row_bytes_ = PaddedStride<std::byte>(column_bytes + sizeof(Level) * kCacheLine);
  const bool takes_lowest = source.zero_points && target_->takes_lowest_int8;
  const size_t vectors = kernels::kHeaderVectors + CeilDiv(column_bytes, 4);
  MakePanels(format, vectors * 4 * lanes, [&](size_t s, std::byte* panel) {
    std::memset(panel, 0, panel_bytes_);
    for (size_t c = 0; c < runs[s].count; ++c) {
      const Level* column = static_cast<const Level*>(source.data) + (runs[s].first + c) * depth_;
      const auto lane_of = [&](size_t vector) { return panel + 4 * (vector * lanes + c); };
      const int32_t sum = CheckColumn(std::span(column, depth_), takes_lowest);
      std::memcpy(lane_of(kernels::kScales), source.scales + runs[s].first + c, 4);
      std::memcpy(lane_of(kernels::kColumnSums), &sum, 4);
      if (source.zero_points)
        std::memcpy(lane_of(kernels::kZeroPoints), source.zero_points + runs[s].first + c, 4);
      const std::byte* from = reinterpret_cast<const std::byte*>(column);
      std::byte* lane = lane_of(kernels::kHeaderVectors);
      size_t k = 0;
      for (; k + 4 <= column_bytes; k += 4) std::memcpy(lane + k * lanes, from + k, 4);
      if (k < column_bytes) std::memcpy(lane + k * lanes, from + k, column_bytes - k);
    }
  });
}

template <class T>
const void* const* Matrix<T>::Prepare(const void* const* rows, size_t count, const void** prepared,
                                      std::byte* scratch) const {
  if (!quantize_) return rows;
  for (size_t r = 0; r < count; ++r) {
    auto* row = reinterpret_cast<kernels::QuantizedRow*>(scratch + r * prepared_row_bytes());
    quantize_(static_cast<const float*>(rows[r]), depth_, row);
    prepared[r] = row;
  }
  return prepared;
}

template class Matrix<float>;
template class Matrix<double>;

}  // namespace ort_recurrent
