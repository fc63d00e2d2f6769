// One call of a recurrent node, with every tensor reduced to a pointer and strides. Layer builds
// this from checked inputs, the schedule divides it, and the driver runs it.
#pragma once

#include "rnn/weights.h"

namespace ort_recurrent {

struct Strided {
  std::byte* data = nullptr;  // null for an absent tensor
  PerAxis strides{};          // in elements

  std::byte* At(size_t step, size_t direction, size_t row, size_t element_bytes) const {
    if (!data) return nullptr;  // an empty tensor may have no address
    return data + (int64_t(step) * strides[kSteps] + int64_t(direction) * strides[kDirections] +
                   int64_t(row) * strides[kRows]) *
                      int64_t(element_bytes);
  }
  float* FloatsAt(size_t step, size_t direction, size_t row) const {
    return reinterpret_cast<float*>(At(step, direction, row, sizeof(float)));
  }
};

template <class T>
struct Sequence {
  const Spec& spec;
  const Matrices<T>& matrices;
  const Vectors<T>& vectors;
  DataType type;  // of x, the states and y
  size_t steps;
  size_t rows;
  Strided x{}, h0{}, c0{}, mask{}, y{}, h{}, c{};

  struct Row {
    uint32_t index;
    uint32_t length;
  };
  const Row* ragged = nullptr;  // longest first; null if every row has every step

  // W x + b for a single step, [rows][projected_stride], if the caller has it already.
  const T* projected = nullptr;
  size_t projected_stride = 0;
  bool is_projected = false;  // a plan knows this before it has the address

  // Each step reads the weights in the opposite order to the last, starting with what the cache
  // still holds. This carries that on from the call before.
  bool start_backwards = false;
};

}  // namespace ort_recurrent
