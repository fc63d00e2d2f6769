// A weight matrix in the panels that the product kernels read, in any of their formats.
#pragma once

#include <span>
#include <vector>

#include "base/limits.h"
#include "base/memory.h"
#include "kernels/cpu.h"
#include "linear/values.h"

namespace ort_recurrent {

// Weights as a model holds them: [columns][depth].
struct MatrixSource {
  DataType type;
  const void* data;
  const float* scales;  // [columns], for int8 and int16
  size_t depth;
  const int32_t* zero_points = nullptr;  // [columns], only from a LevelMatrix
};

// The source's columns that one panel holds: a vector of them at most.
struct ColumnRun {
  size_t first;
  size_t count;
};

// Panels for `hidden` columns of each of the source's `blocks`: for each vector of hidden values,
// one panel of each block.
std::vector<ColumnRun> InterleavedRuns(size_t hidden, std::span<const size_t> blocks, size_t lanes);
inline constexpr size_t kOneBlock[] = {0};

// How much a matrix will be used, which decides how much work its packing deserves.
enum class MatrixUse : uint8_t { kFewSteps, kOneCall, kConstant };

template <class T>
class Matrix {
 public:
  Matrix() = default;
  // With kFewSteps the source must outlive the matrix.
  Matrix(const kernels::Target& target, const MatrixSource& source, std::span<const ColumnRun> runs,
         MatrixUse use);

  size_t lanes() const { return cell().lanes; }
  bool is_packed() const { return format_ != kernels::PanelFormat::kUnpacked; }
  size_t depth() const { return depth_; }
  size_t panel_count() const { return panel_count_; }
  // That a product reads.
  size_t bytes() const { return bytes_; }

  bool is_beyond_l2() const { return is_beyond_l2_; }

  // For other kernels to read: the first panel if they are kNative, or else null.
  const T* float_panels() const {
    const bool is_native = format_ == kernels::PanelFormat::kNative;
    return is_native ? reinterpret_cast<const T*>(panels_.get()) : nullptr;
  }
  size_t panel_bytes() const { return panel_bytes_; }

  // Scratch that Prepare needs for each row.
  size_t prepared_row_bytes() const { return prepared_row_bytes_; }
  // Returns `rows` in the form that Multiply takes: themselves, or `prepared`, which may be `rows`.
  const void* const* Prepare(const void* const* rows, size_t count, const void** prepared,
                             std::byte* scratch) const;

  // `bias` and `out` start at the first panel's column. If it is told of the `next` matrix, it goes
  // forwards, and fetches the same share of that.
  void Multiply(const void* const* rows, size_t row_count, size_t first_panel, size_t panels,
                const T* bias, T* out, size_t out_stride, bool backwards,
                kernels::Epilogue epilogue = {}, const Matrix* next = nullptr) const {
    const std::byte* const later =
        next ? next->PanelAt(first_panel * next->panel_count_ / panel_count_) : nullptr;
    multiply_({rows, row_count, PanelAt(first_panel), panel_bytes_, panels, depth_, bias, out,
               out_stride, backwards && !next, is_beyond_l2_, epilogue, later});
  }

 private:
  const std::byte* PanelAt(size_t index) const { return panels_.get() + index * panel_bytes_; }
  const kernels::CellKernels<T>& cell() const { return kernels::CellKernelsOf<T>(*target_); }
  // Chooses the format, and has `fill` write each panel, given its index and its place.
  template <class Fill>
  void MakePanels(kernels::PanelFormat format, size_t panel_bytes, Fill fill);
  template <class Level>
  void PackLevels(const MatrixSource& source, std::span<const ColumnRun> runs,
                  kernels::PanelFormat format);
  void PackFloats(const MatrixSource& source, std::span<const ColumnRun> runs, DataType stored);

  const kernels::Target* target_ = nullptr;
  kernels::PanelFormat format_ = kernels::PanelFormat::kNative;
  void (*multiply_)(const kernels::Product<T>&) = nullptr;
  void (*quantize_)(const float*, size_t, kernels::QuantizedRow*) = nullptr;
  size_t prepared_row_bytes_ = 0;
  size_t depth_ = 0;
  size_t panel_count_ = 0;
  size_t panel_bytes_ = 0;
  size_t bytes_ = 0;
  bool is_beyond_l2_ = false;
  MatrixUse use_ = MatrixUse::kConstant;
  std::shared_ptr<std::byte> panels_;
};

}  // namespace ort_recurrent
