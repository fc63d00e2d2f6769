// What the instructions that multiply matrices share.
#pragma once

#include <mutex>

#include "program/instructions/lowering.h"

namespace ort_recurrent::program {

// The packed constants of a Linear.
struct Dense {
  // Checks and packs weights [outputs, inputs], a bias, and scales for integers.
  Dense(const Tensor& weights, const Tensor& bias, const Tensor& scales);

  // Returns the transposed matrix, which it packs when first asked. The weights must be floats.
  const Matrix<float>& Transposed() const;

  Matrix<float> matrix;
  std::vector<float> bias;  // padded to whole panels, or empty
  int64_t columns;
  std::vector<kernels::Contraction::Band> bands;  // empty unless they leave out most of the matrix

 private:
  mutable std::once_flag transposing_;
  mutable Matrix<float> transposed_;
};

// Throws unless a vector that is given has this type, and an entry for each row of the weights.
void CheckOneForEachOutput(const Tensor& vector, const char* name, DataType type,
                           const Tensor& weights);
// Returns a bias in whole panels, or nothing if it is absent.
std::vector<float> PaddedBias(const Tensor& bias);
// Throws unless the last axis of x has so many inputs.
void CheckInputs(const View& x, size_t inputs);

// Returns a result whose rows lie in memory as those of `a` do, each with contiguous columns.
View AllocateProduct(Builder& builder, const View& a, const Size& columns);
// Returns the view for every iteration of `loops`.
View Looped(const View& view, SizeSpan loops);
// Returns the float panels of a matrix as [depth, panels, lanes].
View PanelsOf(Builder& builder, const Matrix<float>& matrix);

// Multiplies as MatMul does. `is_b_transposed` says that the program transposed b.
View MatMul(Builder& builder, View a, View b, bool is_b_transposed);
// Returns a times b, where b is a view of a Linear's result, without computing b. Returns nothing
// if that would not be much less work.
std::optional<View> TryReassociating(Lowering& l, const View& a, const View& b);

}  // namespace ort_recurrent::program
