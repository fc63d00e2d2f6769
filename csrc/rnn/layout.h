// The order of a tensor's axes, spelled in letters: T steps, D directions, N rows, and I or H for
// the features. "1" is an axis of size one, and parentheses merge axes: "TN(DH)".
#pragma once

#include <array>
#include <string>

#include "base/limits.h"
#include "base/tensor.h"

namespace ort_recurrent {

enum Axis : uint8_t { kSteps, kDirections, kRows, kFeatures, kUnit };

// A size or a stride for each kind of axis.
using PerAxis = std::array<int64_t, 5>;

class Layout {
 public:
  static constexpr size_t kMaxAxes = kMaxLayoutLetters;

  struct Shape {
    std::array<int64_t, kMaxAxes> sizes;
    size_t rank;

    operator Dims() const { return {sizes.data(), rank}; }
  };

  Layout() = default;
  // `text` must hold each letter of `required` once, and may hold those of `optional`.
  Layout(const std::string& attribute, const std::string& text, const std::string& required,
         const std::string& optional, bool may_merge);

  const std::string& text() const { return text_; }
  size_t rank() const { return rank_; }

  // What each letter stands for, and the tensor's axis that holds it.
  std::span<const Axis> letters() const { return std::span(letters_).first(count_); }
  size_t PositionOfLetter(size_t letter) const { return positions_[letter]; }

  // The tensor's axis that is exactly `axis`, or -1.
  int Position(Axis axis) const;
  // The size of `axis` in a tensor of this rank: 1 if the layout lacks it.
  int64_t SizeIn(Dims dims, Axis axis) const {
    const int position = Position(axis);
    return position < 0 ? 1 : dims[static_cast<size_t>(position)];
  }

  // A negative size is unknown, and makes its axis -1.
  Shape ShapeOf(const PerAxis& sizes) const;
  // In elements; 0 for an axis of size one, which therefore broadcasts.
  PerAxis Strides(const PerAxis& sizes) const;

 private:
  std::string text_;
  std::array<Axis, kMaxAxes> letters_{};
  std::array<uint8_t, kMaxAxes> positions_{};  // the tensor's axis that holds each letter
  size_t count_ = 0;
  size_t rank_ = 0;
};

}  // namespace ort_recurrent
