// Maps views of a dense array to the place that it is copied to or from, so that the copy can go.
//
// Say the array is [3][4], and it goes to the columns 2 to 5 of a [3][10] one. An index is then two
// digits, which count to 4 and to 3, and at the other place they are worth 1 and 10. Any view of
// the array can be restated there, provided that no step along it carries from one digit to the
// next.
#pragma once

#include "program/view.h"

namespace ort_recurrent::program {

class Relocation {
 public:
  // Empty unless `own` is all `count` elements of its array, `other` has a place for each, and
  // neighbours stay neighbours in the innermost digit, as kernels expect.
  static std::optional<Relocation> Between(const View& own, const Size& count, const View& other);

  std::optional<View> Apply(const View& view) const;

 private:
  struct Digit {
    Size base;
    Size worth;  // at the other place
  };

  Sizes DigitsOf(Size index) const;

  size_t array_;
  Size offset_;
  std::vector<Digit> digits_;  // the innermost first
};

}  // namespace ort_recurrent::program
