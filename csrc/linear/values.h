// Floating-point values on their way between a tensor and the type that kernels compute in.
#pragma once

#include "base/tensor.h"

namespace ort_recurrent {

// Copy `count` values, `stride` elements apart in the tensor, to or from contiguous T. The tensor's
// type is T or, when T is float, a 16-bit one.
template <class T>
void ReadValues(DataType type, const void* from, ptrdiff_t stride, size_t count, T* to);
template <class T>
void WriteValues(const T* from, size_t count, DataType type, void* to, ptrdiff_t stride);

}  // namespace ort_recurrent
