// A contiguous tensor that someone else owns, as every adapter describes it.
#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace ort_recurrent {

// Numbered as in ONNX.
enum class DataType : int {
  kAbsent = 0,
  kFloat32 = 1,
  kUint8 = 2,
  kInt8 = 3,
  kInt16 = 5,
  kInt32 = 6,
  kInt64 = 7,
  kBool = 9,
  kFloat16 = 10,
  kFloat64 = 11,
  kBFloat16 = 16,
};

using Dims = std::span<const int64_t>;

struct Tensor {
  DataType type = DataType::kAbsent;
  const void* data = nullptr;
  Dims dims;

  explicit operator bool() const { return type != DataType::kAbsent; }
};

// Where a node's results go.
class Outputs {
 public:
  // Null for an output that nobody wants, and perhaps for an empty one.
  virtual void* Allocate(size_t index, DataType type, Dims dims) = 0;

 protected:
  ~Outputs() = default;
};

template <class T>
inline constexpr DataType kDataTypeOf = sizeof(T) == 4 ? DataType::kFloat32 : DataType::kFloat64;

constexpr bool IsHalf(DataType type) {
  return type == DataType::kFloat16 || type == DataType::kBFloat16;
}

// Of weights: whether they are levels, with a scale for each output.
constexpr bool IsQuantized(DataType type) {
  return type == DataType::kInt8 || type == DataType::kInt16;
}

constexpr bool IsFloating(DataType type) {
  return type == DataType::kFloat32 || type == DataType::kFloat64 || IsHalf(type);
}

constexpr size_t SizeOf(DataType type) {
  if (type == DataType::kInt8 || type == DataType::kUint8 || type == DataType::kBool) return 1;
  if (IsHalf(type) || type == DataType::kInt16) return 2;
  return type == DataType::kInt64 || type == DataType::kFloat64 ? 8 : 4;
}

// Throws if a size is negative, or the whole is too large.
size_t CheckedBytes(DataType type, Dims dims);

std::string ToString(DataType type);
std::string ToString(Dims dims);

}  // namespace ort_recurrent
