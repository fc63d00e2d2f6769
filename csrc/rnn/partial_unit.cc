#include "rnn/partial_unit.h"

#include <algorithm>

#include "base/cost.h"
#include "rnn/spec.h"

namespace ort_recurrent {
namespace {

// It has fewer panels than gates, or nothing would be saved.
constexpr size_t kMostPanels = std::tuple_size_v<decltype(Spec::gate_blocks)> - 1;
constexpr size_t kRowsAtOnce = 48;

}  // namespace

template <class T>
std::optional<PartialUnit<T>> PartialUnit<T>::Pack(const MatrixSource& source,
                                                   std::span<const ColumnRun> gates, size_t lanes) {
  const kernels::Target& widest = *kernels::ThisCpu().target;
  const size_t filled = gates[0].count;
  const std::vector<ColumnRun> runs =
      InterleavedRuns(gates.size() * filled, kOneBlock, kernels::CellKernelsOf<T>(widest).lanes);
  const size_t saved = (gates.size() - runs.size()) * source.depth;
  // Integer weights take rows that one target has quantised, and that may not be the widest.
  if (IsQuantized(source.type) || saved < cost::kMultiplyAddsWorthSpreading) return std::nullopt;

  const size_t column_bytes = source.depth * SizeOf(source.type);
  std::vector<std::byte> columns;
  for (const ColumnRun& gate : gates) {
    const std::byte* first = static_cast<const std::byte*>(source.data) + gate.first * column_bytes;
    columns.insert(columns.end(), first, first + filled * column_bytes);
  }
  PartialUnit unit;
  const MatrixSource side_by_side{source.type, columns.data(), nullptr, source.depth};
  unit.matrix_ = {widest, side_by_side, runs, MatrixUse::kConstant};
  unit.gates_ = gates.size();
  unit.lanes_ = lanes;
  unit.filled_ = filled;
  return unit;
}

template <class T>
void PartialUnit<T>::Multiply(const void* const* rows, size_t row_count, const T* bias, T* out,
                              size_t out_stride) const {
  constexpr size_t kWidth = kMostPanels * kernels::kMaxVectorBytes / sizeof(T);
  alignas(kCacheLine) T own_bias[kWidth] = {};
  for (size_t gate = 0; bias && gate < gates_; ++gate)
    std::copy_n(bias + gate * lanes_, filled_, own_bias + gate * filled_);

  alignas(kCacheLine) T products[kRowsAtOnce][kWidth];
  for (size_t first = 0; first < row_count; first += kRowsAtOnce) {
    const size_t count = std::min(kRowsAtOnce, row_count - first);
    matrix_.Multiply(rows + first, count, 0, matrix_.panel_count(), bias ? own_bias : nullptr,
                     products[0], kWidth, false);
    for (size_t r = 0; r < count; ++r) {
      T* const spread = out + (first + r) * out_stride;
      std::fill_n(spread, gates_ * lanes_, T(0));
      for (size_t gate = 0; gate < gates_; ++gate)
        std::copy_n(products[r] + gate * filled_, filled_, spread + gate * lanes_);
    }
  }
}

template class PartialUnit<float>;
template class PartialUnit<double>;

}  // namespace ort_recurrent
