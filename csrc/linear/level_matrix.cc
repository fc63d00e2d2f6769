#include "linear/level_matrix.h"

#include <algorithm>

namespace ort_recurrent {
namespace {

// Adds 1 to each column that has the lowest level but not the highest, and to its zero point.
// Returns the inputs at which the lowest level remains.
std::vector<size_t> RaiseColumns(std::vector<int8_t>& levels, std::vector<int32_t>& zero_points) {
  const size_t depth = levels.size() / zero_points.size();
  std::vector<bool> has_lowest(depth);
  for (size_t c = 0; c < zero_points.size(); ++c) {
    const std::span column(&levels[c * depth], depth);
    const auto [low, high] = std::ranges::minmax(column);
    if (low > INT8_MIN) continue;
    if (high < INT8_MAX) {
      for (int8_t& level : column) ++level;
      ++zero_points[c];
    }
    for (size_t k = 0; k < depth; ++k) has_lowest[k] = has_lowest[k] || column[k] == INT8_MIN;
  }
  std::vector<size_t> inputs;
  for (size_t k = 0; k < depth; ++k) {
    if (has_lowest[k]) inputs.push_back(k);
  }
  return inputs;
}

std::vector<int8_t> WithRepeatedInputs(const std::vector<int8_t>& levels, size_t depth,
                                       std::span<const size_t> repeated) {
  std::vector<int8_t> longer;
  for (size_t first = 0; first < levels.size(); first += depth) {
    for (size_t k = 0; k < depth; ++k) longer.push_back(std::max<int8_t>(levels[first + k], -127));
    for (const size_t k : repeated) longer.push_back(levels[first + k] == INT8_MIN ? -1 : 0);
  }
  return longer;
}

}  // namespace

LevelMatrix::LevelMatrix(const kernels::Target& target, MatrixSource source, size_t columns,
                         std::span<const int8_t> given_zero_points)
    : target_(target), inputs_(source.depth) {
  std::vector<int32_t> zero_points(columns);
  std::ranges::copy(given_zero_points, zero_points.begin());
  const std::span given(static_cast<const int8_t*>(source.data), columns * inputs_);
  std::vector<int8_t> levels;
  if (!target.takes_lowest_int8 && std::ranges::count(given, INT8_MIN)) {
    levels.assign(given.begin(), given.end());
    repeated_inputs_ = RaiseColumns(levels, zero_points);
    levels = WithRepeatedInputs(levels, inputs_, repeated_inputs_);
    source.data = levels.data();
    source.depth += repeated_inputs_.size();
  }
  has_zero_points_ = std::ranges::any_of(zero_points, [](int32_t zero) { return zero != 0; });
  source.zero_points = zero_points.data();
  matrix_ = {target, source, InterleavedRuns(columns, kOneBlock, target.f32.lanes),
             MatrixUse::kConstant};
}

const void* LevelMatrix::Prepare(const float* row, kernels::Quantization quantization,
                                 std::byte* scratch) const {
  auto* const prepared = reinterpret_cast<kernels::QuantizedRow*>(scratch);
  target_.to_given_int8_row(row, inputs_, quantization, prepared);
  if (!has_zero_points_) prepared->steps = 0;
  std::byte* const levels = scratch + sizeof(kernels::QuantizedRow);
  for (size_t i = 0; i < repeated_inputs_.size(); ++i)
    levels[inputs_ + i] = levels[repeated_inputs_[i]];
  return prepared;
}

}  // namespace ort_recurrent
