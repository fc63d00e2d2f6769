// A tensor that owns its values, and keeps its memory when it takes another shape.
#pragma once

#include <algorithm>
#include <cstring>

#include "base/attributes.h"
#include "base/memory.h"
#include "base/tensor.h"

namespace ort_recurrent::streams {

class HeldTensor {
 public:
  Tensor view() const { return {type_, values_.data(), shape_}; }
  std::byte* data() const { return values_.data(); }
  size_t bytes() const { return bytes_; }

  // The values are lost.
  std::byte* Resize(DataType type, Dims shape) {
    if (type == type_ && std::ranges::equal(shape, shape_)) return data();
    const size_t bytes = CheckedBytes(type, shape);
    MakeRoom(bytes);
    shape_.assign(shape.begin(), shape.end());
    type_ = type;
    bytes_ = bytes;
    return data();
  }

  void Assign(const Tensor& tensor) {
    Resize(tensor.type, tensor.dims);
    if (bytes_) std::memmove(data(), tensor.data, bytes_);
  }

  // Makes room for whatever the other has held, and keeps the values.
  void ReserveLike(const HeldTensor& other) {
    shape_.reserve(other.shape_.capacity());
    if (other.values_.size() <= values_.size()) return;
    Buffer larger(other.values_.size());
    if (bytes_) std::memcpy(larger.data(), data(), bytes_);
    values_ = std::move(larger);
  }

 private:
  // A cache that grows in each step must not cost new memory in each.
  void MakeRoom(size_t bytes) {
    if (bytes <= values_.size() && data()) return;
    values_ = Buffer(std::max({bytes, values_.size() / 2 * 3, kCacheLine}));
  }

  DataType type_ = DataType::kAbsent;
  Ints shape_;
  Buffer values_;
  size_t bytes_ = 0;
};

}  // namespace ort_recurrent::streams
