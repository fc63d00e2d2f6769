// Sizes that may differ from call to call, so that one plan serves a whole class of them.
//
// The planner runs once, on the sizes of one call: the sample. A Size has its value there, and also
// a formula in the sizes that vary. Arithmetic builds formulas. A comparison gives the sample's
// answer, and narrows the class to the sizes that would give the same one:
//
//   Size length = sizes.Given(0, 100);
//   Size rows = length * 8 - 8;  // 792, and 8 more for each 1 that the length has more
//   if (rows > 1) ...            // true, and from now on the class has lengths from 2 up
//
// So the planner would take the same path for every size in the class, and its plan is right for
// them all. Only `sample()` escapes that. It is for choices that are right either way, and that
// change no bit of any result.
#pragma once

#include <deque>
#include <optional>
#include <unordered_map>
#include <vector>

#include "base/attributes.h"
#include "base/short_list.h"
#include "base/tensor.h"

namespace ort_recurrent::program {

struct Term;
class SizeClass;

class Size {
 public:
  Size(int64_t value = 0) : sample_(value) {}

  int64_t sample() const { return sample_; }
  // Whether it has one value in the whole class, and whether that is `value`. Neither narrows.
  bool is_fixed() const;
  bool IsAlways(int64_t value) const { return sample_ == value && is_fixed(); }
  // Narrows the class to where it has the sample's value, and returns that.
  int64_t Pinned() const;

  friend Size operator+(const Size& a, const Size& b) {
    return a.term_ || b.term_ ? Sum(a, b) : Size(a.sample_ + b.sample_);
  }
  friend Size operator*(const Size& a, const Size& b) {
    return a.term_ || b.term_ ? Product(a, b) : Size(a.sample_ * b.sample_);
  }
  // It rounds towards zero.
  friend Size operator/(const Size& a, const Size& b) {
    return a.term_ || b.term_ ? Quotient(a, b) : Size(a.sample_ / b.sample_);
  }
  friend bool operator<(const Size& a, const Size& b) {
    if (a.term_ != b.term_ || a.slope_ != b.slope_) KeepOrder(a, b);
    return a.sample_ < b.sample_;
  }
  friend bool operator==(const Size& a, const Size& b) {
    if (a.term_ != b.term_ || a.slope_ != b.slope_) KeepEquality(a, b);
    return a.sample_ == b.sample_;
  }

  friend Size operator-(const Size& a) { return a * -1; }
  friend Size operator-(const Size& a, const Size& b) { return a + -b; }
  friend Size operator%(const Size& a, const Size& b) { return a - a / b * b; }
  friend bool operator>(const Size& a, const Size& b) { return b < a; }
  friend bool operator<=(const Size& a, const Size& b) { return !(b < a); }
  friend bool operator>=(const Size& a, const Size& b) { return !(a < b); }
  Size& operator+=(const Size& other) { return *this = *this + other; }
  Size& operator-=(const Size& other) { return *this = *this - other; }
  Size& operator*=(const Size& other) { return *this = *this * other; }
  Size& operator/=(const Size& other) { return *this = *this / other; }

  // Unlike std::min, it does not narrow the class to where the same one is less.
  friend Size Lesser(const Size& a, const Size& b);
  // Returns the greatest size that divides both in the whole class, as far as their formulas show.
  friend Size CommonFactor(const Size& a, const Size& b);

  // Multiplies in float32, and rounds down. Neither may be negative.
  friend Size Scaled(const Size& size, float scale);

 private:
  friend class SizeClass;
  friend class RealSizes;
  struct Factors;
  struct Gap;

  Size(int64_t sample, int64_t slope, Term* term) : sample_(sample), slope_(slope), term_(term) {}
  static Size Of(Term* term);
  bool HasFormulaOf(const Size& other) const {
    return sample_ == other.sample_ && slope_ == other.slope_ && term_ == other.term_;
  }
  // The value where its term is 0, unless that overflows.
  std::optional<int64_t> Intercept() const;

  static Size Sum(const Size& a, const Size& b);
  static Size Product(const Size& a, const Size& b);
  static Size Quotient(const Size& a, const Size& b);
  static void KeepOrder(const Size& a, const Size& b);
  static void KeepEquality(const Size& a, const Size& b);

  // Its value is sample_ + slope_ * (how much more the term is than in the sample).
  int64_t sample_;
  int64_t slope_ = 0;
  Term* term_ = nullptr;
};

using Sizes = ShortList<Size, 7>;
using SizeSpan = std::span<const Size>;

// A size that is given in each call, or a step of a formula that is not a straight line.
struct Term {
  enum Kind : uint8_t { kGiven, kSum, kProduct, kQuotient, kLesser, kScaled };

  Kind kind;
  Size a,
      b;  // for kGiven, `a` is its place among the given sizes; for kScaled, `b` is a float's bits
  int64_t sample;
  size_t index;
  SizeClass* owner;
  // The values that it has in the class.
  int64_t lowest = INT64_MIN, highest = INT64_MAX;
  Ints excluded{};
};

inline bool Size::is_fixed() const { return !term_ || term_->lowest == term_->highest; }

// The values of a class's sizes in one call. By default they are the sample's.
class RealSizes {
 public:
  int64_t operator()(const Size& size) const {
    if (!size.term_ || is_sample()) return size.sample_;
    return int64_t(uint64_t(size.sample_) + uint64_t(size.slope_) * changes_[size.term_->index]);
  }
  Ints operator()(SizeSpan sizes) const;
  bool is_sample() const { return changes_.empty(); }

 private:
  friend class SizeClass;

  std::vector<uint64_t> changes_;  // from the sample, by term; they wrap
};

// The sizes that a plan is right for. It must outlive them.
class SizeClass {
 public:
  SizeClass() = default;
  SizeClass(const SizeClass&) = delete;

  // Returns the size that is at this place of the list that Bind takes.
  Size Given(size_t place, int64_t sample);
  // Ends the planning. Many threads may then bind at once, and nothing may narrow the class.
  void Close();
  // Works out every formula, or returns nothing if these sizes are not in the class.
  std::optional<RealSizes> Bind(Dims given) const;

  size_t bytes() const { return terms_.size() * sizeof(Term); }

 private:
  friend class Size;
  friend Size Lesser(const Size& a, const Size& b);
  friend Size Scaled(const Size& size, float scale);

  // Finds or adds the term. If it overflows, this pins the operands and the result wraps.
  static Size Apply(Term::Kind kind, const Size& a, const Size& b);
  void CheckOpen() const;

  std::deque<Term> terms_;  // each after those that it is made of
  std::unordered_multimap<int64_t, Term*> by_sample_;
  bool is_closed_ = false;
};

inline Size Greater(const Size& a, const Size& b) { return -Lesser(-a, -b); }
inline Size Abs(const Size& size) { return size < 0 ? -size : size; }
// For a test whose failure only forgoes a gain, and so need not narrow the class.
inline bool AreKeptEqual(const Size& a, const Size& b) {
  return a.sample() == b.sample() && a == b;
}
// These take sizes that are not negative.
inline Size DividedUp(const Size& a, const Size& b) { return (a + b - 1) / b; }
inline Size RoundedUp(const Size& a, const Size& b) { return DividedUp(a, b) * b; }
// Multiplies sizes, and throws if one is negative or the product is too large.
Size CheckedCount(const Size& a, const Size& b);
inline int64_t CheckedCount(int64_t a, int64_t b) {
  return int64_t(CheckedProduct(size_t(a), size_t(b)));
}

bool AreFixed(SizeSpan sizes);
Ints Pinned(SizeSpan sizes);
// These show the sample, for a message.
inline std::string& operator+=(std::string& text, const Size& size) {
  return text += std::to_string(size.sample());
}
std::string ToString(SizeSpan sizes);
using ort_recurrent::ToString;

}  // namespace ort_recurrent::program
