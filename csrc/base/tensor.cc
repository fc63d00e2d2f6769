#include "base/tensor.h"

#include "base/error.h"

namespace ort_recurrent {

size_t CheckedBytes(DataType type, Dims dims) {
  size_t bytes = SizeOf(type);
  for (const int64_t size : dims) {
    if (size < 0) Fail("the shape ", ToString(dims), " has a negative size");
    bytes = CheckedProduct(bytes, size_t(size));
  }
  return bytes;
}

std::string ToString(DataType type) {
  switch (type) {
    case DataType::kAbsent:
      return "missing";
    case DataType::kFloat32:
      return "float32";
    case DataType::kUint8:
      return "uint8";
    case DataType::kInt8:
      return "int8";
    case DataType::kInt16:
      return "int16";
    case DataType::kInt32:
      return "int32";
    case DataType::kInt64:
      return "int64";
    case DataType::kBool:
      return "bool";
    case DataType::kFloat16:
      return "float16";
    case DataType::kFloat64:
      return "float64";
    case DataType::kBFloat16:
      return "bfloat16";
  }
  return Join("ONNX type ", static_cast<int>(type));
}

std::string ToString(Dims dims) {
  std::string text;
  for (const int64_t dim : dims) text += Join(text.empty() ? "" : ", ", dim);
  return "[" + text + "]";
}

}  // namespace ort_recurrent
