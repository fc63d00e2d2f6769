// Aligned memory: for weights, which last, and for the scratch of one call, which is reused.
#pragma once

#include <cstddef>
#include <memory>
#include <memory_resource>
#include <new>

#include "base/error.h"

namespace ort_recurrent {

inline constexpr size_t kCacheLine = 64;
inline constexpr size_t kHugePage = size_t{2} << 20;

// Uninitialised, and starting on a cache line.
class Buffer {
 public:
  Buffer() = default;
  // It comes from the system, unless `source` is given.
  explicit Buffer(size_t bytes, std::pmr::memory_resource* source = nullptr);

  std::byte* data() const { return data_.get(); }
  size_t size() const { return size_; }
  // Gives the whole pages of a range back to the system, if it can. Their contents are lost.
  void Discard(size_t offset, size_t bytes);

 private:
  struct Free {
    void* mapping;  // null for memory from the heap
    size_t bytes;
    std::pmr::memory_resource* source;
    void operator()(std::byte* data) const;
  };
  std::unique_ptr<std::byte, Free> data_;
  size_t size_ = 0;
};

// Borrows a buffer that an earlier call, of any node, gave back: it is likely still in the cache.
class Scratch {
 public:
  // It comes from `source` instead, if that is given.
  explicit Scratch(size_t bytes, std::pmr::memory_resource* source = nullptr);
  ~Scratch();

  std::byte* data() const { return buffer_ ? buffer_->data() : from_source_.data(); }

 private:
  std::unique_ptr<Buffer> buffer_;
  Buffer from_source_;
};

// Hands out arrays from one block, each on its own cache lines. Without a block it only measures,
// so the same code sizes the block and then divides it.
class Carver {
 public:
  explicit Carver(std::byte* block = nullptr) : block_(block) {}

  template <class T>
  T* Take(size_t rows, size_t columns = 1) {
    const size_t start = used_;
    used_ += RoundUp(CheckedProduct(rows, columns) * sizeof(T), kCacheLine);
    return block_ ? reinterpret_cast<T*>(block_ + start) : nullptr;
  }
  size_t used() const { return used_; }

 private:
  std::byte* block_;
  size_t used_ = 0;
};

// The stride for rows of `count` values: an odd number of cache lines, so that one column of many
// rows spreads over all of the cache's sets.
template <class T>
constexpr size_t PaddedStride(size_t count) {
  return (CeilDiv(count * sizeof(T), kCacheLine) | 1) * kCacheLine / sizeof(T);
}

}  // namespace ort_recurrent
