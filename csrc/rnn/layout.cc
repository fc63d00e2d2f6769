#include "rnn/layout.h"

#include <algorithm>

#include "base/error.h"

namespace ort_recurrent {

Layout::Layout(const std::string& attribute, const std::string& text, const std::string& required,
               const std::string& optional, bool may_merge)
    : text_(text) {
  const auto refuse = [&] {
    Fail("attribute ", attribute, " must order the axes ", required,
         optional.empty() ? "" : " and optionally ", optional, ", but is ", Quoted(text));
  };
  bool merging = false;
  char previous = 0;
  for (const char letter : text) {
    if (letter == '(' && may_merge && !merging) {
      merging = true;
    } else if (letter == ')' && merging && previous != '(') {
      merging = false;
      ++rank_;
    } else {
      const bool known = (required + optional).find(letter) != std::string::npos &&
                         std::count(text.begin(), text.end(), letter) == 1;
      if ((!known && letter != '1') || count_ == kMaxAxes) refuse();
      letters_[count_] = letter == 'T'   ? kSteps
                         : letter == 'D' ? kDirections
                         : letter == 'N' ? kRows
                         : letter == '1' ? kUnit
                                         : kFeatures;
      positions_[count_++] = static_cast<uint8_t>(rank_);
      if (!merging) ++rank_;
    }
    previous = letter;
  }
  if (merging || required.find_first_not_of(text) != std::string::npos) refuse();
}

int Layout::Position(Axis axis) const {
  for (size_t i = 0; i < count_; ++i) {
    if (letters_[i] != axis) continue;
    const bool merged = (i > 0 && positions_[i - 1] == positions_[i]) ||
                        (i + 1 < count_ && positions_[i + 1] == positions_[i]);
    return merged ? -1 : positions_[i];
  }
  return -1;
}

Layout::Shape Layout::ShapeOf(const PerAxis& sizes) const {
  Shape shape{{1, 1, 1, 1, 1, 1}, rank_};
  for (size_t i = 0; i < count_; ++i) {
    int64_t& dim = shape.sizes[positions_[i]];
    const int64_t size = sizes[letters_[i]];
    dim = dim < 0 || size < 0 ? -1 : int64_t(CheckedProduct(size_t(dim), size_t(size)));
  }
  return shape;
}

PerAxis Layout::Strides(const PerAxis& sizes) const {
  PerAxis strides{};
  size_t stride = 1;
  for (size_t i = count_; i-- > 0;) {
    const int64_t size = sizes[letters_[i]];
    if (size != 1 || letters_[i] == kFeatures) strides[letters_[i]] = int64_t(stride);
    stride = CheckedProduct(stride, size_t(size));
  }
  return strides;
}

}  // namespace ort_recurrent
