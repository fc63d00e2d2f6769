// A matrix that a model quantised itself. Its rows are rounded as ONNX's QuantizeLinear rounds, and
// its sums are exact.
#pragma once

#include "linear/matrix.h"

namespace ort_recurrent {

class LevelMatrix {
 public:
  // `source` is int8, and may hold -128. There is a zero point for each column, or none.
  LevelMatrix(const kernels::Target& target, MatrixSource source, size_t columns,
              std::span<const int8_t> zero_points);

  size_t inputs() const { return inputs_; }
  const Matrix<float>& matrix() const { return matrix_; }

  // Writes a row in the form that the matrix multiplies, into its `prepared_row_bytes`.
  const void* Prepare(const float* row, kernels::Quantization quantization,
                      std::byte* scratch) const;

 private:
  const kernels::Target& target_;
  size_t inputs_;
  bool has_zero_points_;
  // A kernel that cannot take -128 gets -127, and the input once more with a weight of -1.
  std::vector<size_t> repeated_inputs_;
  Matrix<float> matrix_;
};

}  // namespace ort_recurrent
