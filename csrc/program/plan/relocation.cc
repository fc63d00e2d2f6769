#include "program/plan/relocation.h"

#include <algorithm>

namespace ort_recurrent::program {

std::optional<Relocation> Relocation::Between(const View& own, const Size& count,
                                              const View& other) {
  View from = own, to = other;
  Order axes;
  for (size_t axis = 0; axis < own.rank(); ++axis) {
    if (own.Moves(axis) != other.Moves(axis)) return std::nullopt;
    if (!own.Moves(axis)) continue;
    axes.push_back(axis);
    if (own.strides[axis] > 0) continue;
    from = from.Narrowed(axis, own.dims[axis] - 1, own.dims[axis], -1);
    to = to.Narrowed(axis, own.dims[axis] - 1, own.dims[axis], -1);
  }
  std::ranges::sort(axes, {}, [&](size_t axis) { return from.strides[axis]; });

  Relocation relocation;
  relocation.array_ = to.array;
  relocation.offset_ = to.offset;
  std::vector<Digit>& digits = relocation.digits_;
  Size covered = 1;
  for (const size_t axis : axes) {
    if (from.strides[axis] != covered) return std::nullopt;
    covered *= from.dims[axis];
    if (!digits.empty() && to.strides[axis] == digits.back().base * digits.back().worth) {
      digits.back().base *= from.dims[axis];
    } else {
      digits.push_back({from.dims[axis], to.strides[axis]});
    }
  }
  if (covered != count || (!digits.empty() && digits[0].worth != 1)) return std::nullopt;
  return relocation;
}

Sizes Relocation::DigitsOf(Size index) const {
  Sizes values;
  for (const Digit& digit : digits_) {
    // Every index is in the array, so what is left is the last digit.
    const Size higher = &digit == &digits_.back() || index < digit.base ? 0 : index / digit.base;
    values.push_back(index - higher * digit.base);
    index = higher;
  }
  return values;
}

std::optional<View> Relocation::Apply(const View& view) const {
  View moved{array_, offset_, view.dims, Sizes(view.rank())};
  if (std::ranges::count(view.dims, 0)) return moved;
  Sizes least = DigitsOf(view.offset), most = least;
  for (size_t i = 0; i < digits_.size(); ++i) moved.offset += least[i] * digits_[i].worth;
  for (size_t axis = 0; axis < view.rank(); ++axis) {
    if (!view.Moves(axis)) continue;
    const int64_t sign = view.strides[axis] < 0 ? -1 : 1;
    const Sizes step = DigitsOf(sign * view.strides[axis]);
    for (size_t i = 0; i < digits_.size(); ++i) {
      moved.strides[axis] += sign * step[i] * digits_[i].worth;
      (sign < 0 ? least : most)[i] += sign * step[i] * (view.dims[axis] - 1);
      if (least[i] < 0 || most[i] >= digits_[i].base) return std::nullopt;
    }
  }
  return moved;
}

}  // namespace ort_recurrent::program
