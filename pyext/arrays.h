// NumPy arrays in the core's own terms.
#pragma once

#include <pybind11/numpy.h>

#include <algorithm>
#include <cstring>

#include "base/tensor.h"

namespace ort_recurrent {

// Returns kAbsent for a type that no kernel takes.
inline DataType TypeOf(const pybind11::dtype& dtype) {
  const pybind11::ssize_t size = dtype.itemsize();
  if (dtype.kind() == 'f' && size <= 8) {
    return size == 4 ? DataType::kFloat32 : size == 8 ? DataType::kFloat64 : DataType::kFloat16;
  }
  if (dtype.kind() == 'i') {
    if (size <= 2) return size == 2 ? DataType::kInt16 : DataType::kInt8;
    return size == 4 ? DataType::kInt32 : DataType::kInt64;
  }
  if (dtype.kind() == 'u' && size == 1) return DataType::kUint8;
  if (dtype.kind() == 'b') return DataType::kBool;
  return std::string(pybind11::str(dtype)) == "bfloat16" ? DataType::kBFloat16 : DataType::kAbsent;
}

// The array must be contiguous, and outlive the result.
inline Tensor TensorOf(const pybind11::array& array) {
  static_assert(sizeof(pybind11::ssize_t) == sizeof(int64_t));
  return {TypeOf(array.dtype()),
          array.data(),
          {reinterpret_cast<const int64_t*>(array.shape()), size_t(array.ndim())}};
}

// Whether `inner` is like `outer` without its first `skipped` axes.
inline bool IsLike(const pybind11::array& inner, const pybind11::array& outer,
                   pybind11::ssize_t skipped = 0) {
  return outer.ndim() >= skipped &&
         std::equal(inner.shape(), inner.shape() + inner.ndim(), outer.shape() + skipped,
                    outer.shape() + outer.ndim()) &&
         (inner.dtype().is(outer.dtype()) || inner.dtype().equal(outer.dtype()));
}

// Both must be contiguous, and alike.
inline void CopyArray(pybind11::array& to, const pybind11::array& from) {
  std::memmove(to.mutable_data(), from.data(), size_t(to.nbytes()));
}

}  // namespace ort_recurrent
