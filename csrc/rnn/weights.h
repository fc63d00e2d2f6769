// A node's weights, checked and packed for the driver. Matrices and vectors are packed apart, since
// a model may give either at run time. Both are immutable once built.
#pragma once

#include <array>
#include <vector>

#include "linear/matrix.h"
#include "rnn/partial_unit.h"
#include "rnn/spec.h"

namespace ort_recurrent {

// The sizes that W, R and the projection imply.
struct Sizes {
  size_t inputs;
  size_t hidden;
  size_t state;  // of h: `hidden`, or the projection's outputs
};

// Both throw unless every weight in `inputs` has a right type and shape for `compute`.
Sizes CheckMatrices(const Spec& spec, const Inputs& inputs, DataType compute);
void CheckVectors(const Spec& spec, const Inputs& inputs, const Sizes& sizes, DataType compute);

// Throws unless the input has the shape `expected`, which `letters` explains.
void CheckShape(const Spec& spec, Input input, Dims actual, Dims expected, const char* letters);

template <class T>
struct Matrices {
  Matrices(const Spec& spec, const Inputs& inputs, MatrixUse use);

  struct Direction {
    // As input.Multiply, for the panels of whole units.
    void Project(const void* const* rows, size_t row_count, size_t first_panel, size_t panels,
                 const T* bias, T* out, size_t out_stride, bool backwards) const;

    Matrix<T> input;
    std::optional<PartialUnit<T>> partial_unit;  // stands in for the last of `input`
    Matrix<T> recurrent;
    // A step's second product, if it has one: the candidate of a GRU that resets first, or an
    // LSTM's projection.
    Matrix<T> second;
  };

  Sizes sizes;
  std::array<Direction, 2> directions;
};

// In the column order of the matrices. An empty one is zero.
template <class T>
struct Vectors {
  Vectors(const Spec& spec, const Inputs& inputs, const Sizes& sizes);

  struct Direction {
    std::vector<T> input_bias;
    std::vector<T> recurrent_bias;
    std::vector<T> peepholes;
  };

  std::array<Direction, 2> directions;
};

inline const float* DataOrNull(const std::vector<float>& values) {
  return values.empty() ? nullptr : values.data();
}

}  // namespace ort_recurrent
