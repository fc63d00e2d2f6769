// The input weights of a last unit that does not fill its vector. A panel for each gate would then
// multiply mostly zeros, so the gates lie side by side instead. With 17 hidden values and vectors
// of 16, an LSTM's last unit takes one panel and not four. The results have the same bits.
#pragma once

#include <optional>

#include "linear/matrix.h"

namespace ort_recurrent {

template <class T>
class PartialUnit {
 public:
  // Returns nothing unless it is faster. `gates` are the unit's panels, of `lanes` columns each.
  static std::optional<PartialUnit> Pack(const MatrixSource& source,
                                         std::span<const ColumnRun> gates, size_t lanes);

  size_t gates() const { return gates_; }

  // Gives what those panels would. `bias`, which may be null, and `out` start at the unit.
  void Multiply(const void* const* rows, size_t row_count, const T* bias, T* out,
                size_t out_stride) const;

 private:
  Matrix<T> matrix_;
  size_t gates_ = 0;
  size_t lanes_ = 0;
  size_t filled_ = 0;  // of the lanes
};

}  // namespace ort_recurrent
