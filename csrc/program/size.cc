#include "program/size.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "base/limits.h"

namespace ort_recurrent::program {
namespace {

using Wide = __int128;

bool Fits(Wide value) { return value > INT64_MIN && value <= INT64_MAX; }

Wide Evaluate(Term::Kind kind, Wide a, Wide b) {
  if (kind == Term::kSum) return a + b;
  if (kind == Term::kProduct) return a * b;
  if (kind == Term::kScaled)
    return Wide(std::min(std::bit_cast<float>(uint32_t(b)) * float(int64_t(a)), 0x1p64f));
  return kind == Term::kQuotient ? int64_t(a) / int64_t(b) : std::min(a, b);
}

}  // namespace

// ---- Arithmetic. Equal sizes should get equal formulas, or they cost terms and look unfixed.

Size Size::Of(Term* term) { return {term->sample, 1, term}; }

std::optional<int64_t> Size::Intercept() const {
  const Wide intercept = sample_ - Wide(slope_) * term_->sample;
  return Fits(intercept) ? std::optional(int64_t(intercept)) : std::nullopt;
}

// A size as a number times some terms: 64 H W + 128 H is 64 times H times (W + 2).
struct Size::Factors {
  using Terms = ShortList<Term*, 8>;

  explicit Factors(const Size& size) {
    if (size.is_fixed()) {
      number = size.sample_;
    } else if (const std::optional<int64_t> intercept = size.Intercept(); intercept == 0) {
      number = size.slope_;
      Add(size.term_);
    } else {
      number = intercept ? std::gcd(size.slope_, *intercept) : 1;
      const Size line(size.sample_ / number, size.slope_ / number, size.term_);
      Add(SizeClass::Apply(Term::kSum, line, 0).term_);
    }
    std::ranges::sort(terms, {}, &Term::index);
  }

  void Add(Term* term) {
    if (term->kind != Term::kProduct) return terms.push_back(term);
    Add(term->a.term_);
    Add(term->b.term_);
  }

  // Takes out the terms that `other` has too, and returns them.
  Terms TakeShared(const Factors& other) {
    Terms shared;
    for (Term* const term : other.terms) {
      const auto found = std::ranges::find(terms, term);
      if (found == terms.end()) continue;
      shared.push_back(term);
      terms.erase(found);
    }
    return shared;
  }

  static Size Multiplied(Terms terms) {
    std::ranges::sort(terms, {}, &Term::index);
    if (terms.empty()) return 1;
    if (terms.size() == 1 && terms[0]->kind == Term::kSum && !terms[0]->b.term_) return terms[0]->a;
    Size product = Of(terms[0]);
    for (Term* const term : std::span(terms).subspan(1)) {
      // After an overflow it has no term.
      product = product.term_ ? SizeClass::Apply(Term::kProduct, product, Of(term))
                              : product * Of(term).Pinned();
    }
    return product;
  }

  int64_t number;
  Terms terms;
};

Size Size::Sum(const Size& a, const Size& b) {
  const Wide sample = Wide(a.sample_) + b.sample_;
  const Wide slope = Wide(a.is_fixed() ? 0 : a.slope_) + (b.is_fixed() ? 0 : b.slope_);
  if (!Fits(sample) || !Fits(slope)) return int64_t(Wide(a.Pinned()) + b.Pinned());
  if (a.is_fixed() || b.is_fixed() || a.term_ == b.term_) {
    if (slope == 0) return int64_t(sample);
    return {int64_t(sample), int64_t(slope), a.is_fixed() ? b.term_ : a.term_};
  }
  if (a.term_->index > b.term_->index) return Sum(b, a);
  // The term leaves out what is constant, and any common factor.
  const int64_t factor = std::gcd(a.slope_, b.slope_) * (a.slope_ < 0 ? -1 : 1);
  const Size sum = SizeClass::Apply(Term::kSum, Of(a.term_) * (a.slope_ / factor),
                                    Of(b.term_) * (b.slope_ / factor));
  return sum.term_ ? Size(int64_t(sample), factor, sum.term_) : Size(int64_t(sample));
}

Size Size::Product(const Size& a, const Size& b) {
  const Wide sample = Wide(a.sample_) * b.sample_;
  if (a.is_fixed() && !b.is_fixed()) return Product(b, a);
  const Wide slope = a.is_fixed() ? 0 : Wide(a.slope_) * (b.is_fixed() ? b.sample_ : b.slope_);
  if (!Fits(sample) || !Fits(slope)) return int64_t(Wide(a.Pinned()) * b.Pinned());
  if (b.is_fixed()) return slope ? Size(int64_t(sample), int64_t(slope), a.term_) : int64_t(sample);
  Factors left(a);
  const Factors right(b);
  // Squaring doubles the terms, and a sample of 0 or 1 never overflows.
  if (left.terms.size() + right.terms.size() > kMaxRank) return a.Pinned() * b.Pinned();
  for (Term* const term : right.terms) left.terms.push_back(term);
  return Factors::Multiplied(left.terms) * (left.number * right.number);
}

Size Size::Quotient(const Size& a, const Size& b) {
  if (b.is_fixed()) {
    if (a.is_fixed()) return a.sample_ / b.sample_;
    const bool is_exact = a.sample_ % b.sample_ == 0 && a.slope_ % b.sample_ == 0;
    if (is_exact) return {a.sample_ / b.sample_, a.slope_ / b.sample_, a.term_};
    return SizeClass::Apply(Term::kQuotient, a, b);
  }
  KeepEquality(b, 0);
  if (a.IsAlways(0)) return 0;
  Factors above(a);
  const Factors below(b);
  if (above.TakeShared(below).size() < below.terms.size())
    return SizeClass::Apply(Term::kQuotient, a, b);
  return Factors::Multiplied(above.terms) * above.number / below.number;
}

Size Lesser(const Size& a, const Size& b) {
  const bool are_parallel = a.term_ == b.term_ && a.slope_ == b.slope_;
  if (are_parallel || (a.is_fixed() && b.is_fixed())) return a.sample_ < b.sample_ ? a : b;
  return SizeClass::Apply(Term::kLesser, a, b);
}

Size Scaled(const Size& size, float scale) {
  constexpr int64_t kMostExact = 1 << 24;
  const bool is_whole = scale == std::floor(scale) && scale >= 1 && scale <= kMostExact;
  if (is_whole && size <= kMostExact / int64_t(scale)) return size * int64_t(scale);
  return SizeClass::Apply(Term::kScaled, size, std::bit_cast<uint32_t>(scale));
}

Size CommonFactor(const Size& a, const Size& b) {
  if (a.is_fixed() && b.is_fixed()) return std::gcd(a.sample_, b.sample_);
  Size::Factors left(a);
  const Size::Factors right(b);
  const Size shared = Size::Factors::Multiplied(left.TakeShared(right));
  // The term of a size from Greater is negative.
  return (shared.sample_ < 0 ? -shared : shared) * std::gcd(left.number, right.number);
}

Size CheckedCount(const Size& a, const Size& b) {
  if (a.is_fixed() && b.is_fixed() && a >= 0 && b >= 0) return CheckedCount(a.sample(), b.sample());
  const Wide sample = Wide(a.sample()) * b.sample();
  if (a >= 0 && b >= 0 && Fits(sample)) {
    if (const Size product = a * b; product <= int64_t(kMaxSize)) return product;
  }
  Fail("a size of ", a.Pinned(), " times ", b.Pinned(), " is too large");
}

// ---- Narrowing

// The difference of two sizes, which may not fit in one.
struct Size::Gap {
  Gap(const Size& a, const Size& b) : sample(Wide(a.sample_) - b.sample_) {
    if (a.is_fixed() || b.is_fixed() || a.term_ == b.term_) {
      slope = Wide(a.is_fixed() ? 0 : a.slope_) - (b.is_fixed() ? 0 : b.slope_);
      term = a.is_fixed() ? b.term_ : a.term_;
    } else if (const Size difference = a - b; !difference.is_fixed()) {
      slope = difference.slope_;
      term = difference.term_;
    }
    if (slope) term->owner->CheckOpen();
  }

  Wide sample, slope = 0;
  Term* term = nullptr;
};

void Size::KeepOrder(const Size& a, const Size& b) {
  const Gap gap(a, b);
  if (gap.slope == 0) return;
  // How far the gap is from changing its sign, and how fast it gets there as the term grows.
  const Wide room = gap.sample < 0 ? -1 - gap.sample : gap.sample;
  const Wide pace = gap.sample < 0 ? gap.slope : -gap.slope;
  Term& term = *gap.term;
  const Wide limit = term.sample + room / pace;
  if (pace > 0 && limit < term.highest) term.highest = int64_t(limit);
  if (pace < 0 && limit > term.lowest) term.lowest = int64_t(limit);
}

void Size::KeepEquality(const Size& a, const Size& b) {
  const Gap gap(a, b);
  if (gap.slope == 0 || gap.sample % gap.slope != 0) return;
  Term& term = *gap.term;
  const Wide root = term.sample - gap.sample / gap.slope;
  if (root == term.sample) {
    term.lowest = term.highest = term.sample;
  } else if (root >= term.lowest && root <= term.highest) {
    if (!std::ranges::count(term.excluded, int64_t(root))) term.excluded.push_back(int64_t(root));
  }
}

int64_t Size::Pinned() const {
  if (term_) KeepEquality(*this, sample_);
  return sample_;
}

// ---- The class

Size SizeClass::Given(size_t place, int64_t sample) {
  return Size::Of(
      &terms_.emplace_back(Term{Term::kGiven, int64_t(place), 0, sample, terms_.size(), this}));
}

Size SizeClass::Apply(Term::Kind kind, const Size& a, const Size& b) {
  const Wide sample = Evaluate(kind, a.sample_, b.sample_);
  if (!Fits(sample) || (!a.term_ && !b.term_))
    return int64_t(Evaluate(kind, a.Pinned(), b.Pinned()));
  SizeClass& owner = *(a.term_ ? a : b).term_->owner;
  owner.CheckOpen();
  for (auto [old, end] = owner.by_sample_.equal_range(int64_t(sample)); old != end; ++old) {
    Term* const term = old->second;
    if (term->kind == kind && term->a.HasFormulaOf(a) && term->b.HasFormulaOf(b))
      return Size::Of(term);
  }
  Term& term =
      owner.terms_.emplace_back(Term{kind, a, b, int64_t(sample), owner.terms_.size(), &owner});
  owner.by_sample_.emplace(term.sample, &term);
  return Size::Of(&term);
}

void SizeClass::CheckOpen() const {
  if (is_closed_) throw std::logic_error("a finished plan's sizes were used unbound");
}

void SizeClass::Close() {
  is_closed_ = true;
  by_sample_ = {};
}

std::optional<RealSizes> SizeClass::Bind(Dims given) const {
  RealSizes real;
  real.changes_.reserve(terms_.size());
  const auto value_of = [&](const Size& size) -> Wide {
    if (!size.term_) return size.sample_;
    const int64_t term = real(Size::Of(size.term_));
    return size.sample_ + size.slope_ * (Wide(term) - size.term_->sample);
  };
  for (const Term& term : terms_) {
    const Wide a = value_of(term.a), b = value_of(term.b);
    if (!Fits(a) || !Fits(b) || (term.kind == Term::kQuotient && b == 0)) return std::nullopt;
    const Wide value = term.kind == Term::kGiven ? given[size_t(a)] : Evaluate(term.kind, a, b);
    if (value < term.lowest || value > term.highest ||
        std::ranges::count(term.excluded, int64_t(value)))
      return std::nullopt;
    real.changes_.push_back(uint64_t(value) - uint64_t(term.sample));
  }
  return real;
}

Ints RealSizes::operator()(SizeSpan sizes) const {
  Ints values(sizes.size());
  for (size_t i = 0; i < sizes.size(); ++i) values[i] = (*this)(sizes[i]);
  return values;
}

bool AreFixed(SizeSpan sizes) { return std::ranges::all_of(sizes, &Size::is_fixed); }

Ints Pinned(SizeSpan sizes) {
  for (const Size& size : sizes) size.Pinned();
  return RealSizes()(sizes);
}

std::string ToString(SizeSpan sizes) { return ToString(RealSizes()(sizes)); }

}  // namespace ort_recurrent::program
