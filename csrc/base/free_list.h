// Hands out ranges of a block of memory, and takes them back.
#pragma once

#include <algorithm>
#include <map>
#include <optional>

namespace ort_recurrent {

// First fit, so that the bottom of the block is used again and again, and stays in the cache.
class FreeList {
 public:
  explicit FreeList(size_t bytes) : gaps_{{0, bytes}} {}

  // Returns the range's offset, or nothing if no gap is large enough.
  std::optional<size_t> Take(size_t bytes) {
    const auto gap =
        std::ranges::find_if(gaps_, [&](const auto& each) { return each.second >= bytes; });
    if (gap == gaps_.end()) return std::nullopt;
    const auto [offset, size] = *gap;
    gaps_.erase(gap);
    if (size > bytes) gaps_[offset + bytes] = size - bytes;
    high_water_ = std::max(high_water_, offset + bytes);
    return offset;
  }

  void Return(size_t offset, size_t bytes) {
    if (const auto next = gaps_.extract(offset + bytes)) bytes += next.mapped();
    const auto after = gaps_.lower_bound(offset);
    if (after != gaps_.begin() && std::prev(after)->first + std::prev(after)->second == offset) {
      std::prev(after)->second += bytes;
    } else {
      gaps_[offset] = bytes;
    }
  }

  // The end of the highest range that was ever taken.
  size_t high_water() const { return high_water_; }
  // Their sizes, by offset.
  const std::map<size_t, size_t>& gaps() const { return gaps_; }

 private:
  std::map<size_t, size_t> gaps_;
  size_t high_water_ = 0;
};

}  // namespace ort_recurrent
