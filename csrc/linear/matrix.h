// A weight matrix in the strips that the product kernels read, in any of their formats.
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
};

// The source's columns that one strip holds: a vector of them at most.
struct ColumnRun {
  size_t first;
  size_t count;
};

// Strips for `hidden` columns of each of the source's `blocks`: for each vector of hidden values,
// one strip of each block.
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
  bool is_packed() const { return format_ != kernels::StripFormat::kUnpacked; }
  size_t depth() const { return depth_; }
  size_t strip_count() const { return strip_count_; }
  // That a product reads.
  size_t bytes() const { return bytes_; }

  // For other kernels to read: the first strip if they are kNative and likely in L2, or else null.
  const T* cached_strips() const {
    const bool usable = format_ == kernels::StripFormat::kNative && !is_beyond_l2_;
    return usable ? reinterpret_cast<const T*>(strips_.get()) : nullptr;
  }
  size_t strip_bytes() const { return strip_bytes_; }

  // Scratch that Prepare needs for each row.
  size_t prepared_row_bytes() const { return prepared_row_bytes_; }
  // Returns `rows` in the form that Multiply takes: themselves, or `prepared`, which may be `rows`.
  const void* const* Prepare(const void* const* rows, size_t count, const void** prepared,
                             std::byte* scratch) const;

  // `bias` and `out` start at the first strip's column.
  void Multiply(const void* const* rows, size_t row_count, size_t first_strip, size_t strips,
                const T* bias, T* out, size_t out_stride, bool backwards) const {
    multiply_({rows, row_count, strips_.get() + first_strip * strip_bytes_, strip_bytes_, strips,
               depth_, bias, out, out_stride, backwards, is_beyond_l2_});
  }

 private:
  const kernels::CellKernels<T>& cell() const { return kernels::CellKernelsOf<T>(*target_); }
  // Chooses the format, and has `fill` write each strip, given its index and its place.
  template <class Fill>
  void MakeStrips(kernels::StripFormat format, size_t strip_bytes, Fill fill);
  template <class Level>
  void PackLevels(const MatrixSource& source, std::span<const ColumnRun> runs,
                  kernels::StripFormat format);
  void PackFloats(const MatrixSource& source, std::span<const ColumnRun> runs, DataType stored);

  const kernels::Target* target_ = nullptr;
  kernels::StripFormat format_ = kernels::StripFormat::kNative;
  void (*multiply_)(const kernels::Product<T>&) = nullptr;
  void (*quantize_)(const float*, size_t, kernels::QuantizedRow*) = nullptr;
  size_t prepared_row_bytes_ = 0;
  size_t depth_ = 0;
  size_t strip_count_ = 0;
  size_t strip_bytes_ = 0;
  size_t bytes_ = 0;
  bool is_beyond_l2_ = false;
  MatrixUse use_ = MatrixUse::kConstant;
  std::shared_ptr<std::byte> strips_;
};

}  // namespace ort_recurrent
