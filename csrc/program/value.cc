#include "program/value.h"

#include <algorithm>

#include "program/index_range.h"

namespace ort_recurrent::program {

Value Value::Joined(std::span<const Value> values, size_t axis) {
  Value joined = values[0];
  for (const Value& value : values.subspan(1)) {
    if (value.shape[axis] == 0) continue;
    if (joined.shape[axis] == 0) joined.pieces.clear();
    for (Piece piece : value.pieces) {
      piece.start[axis] += joined.shape[axis];
      joined.pieces.push_back(std::move(piece));
    }
    joined.shape[axis] = CheckedCount(joined.shape[axis] + value.shape[axis], 1);
  }
  return joined;
}

const View& Value::Largest() const {
  const auto size = [](const Piece& piece) { return piece.view.DistinctCount(); };
  return std::ranges::max_element(pieces, {}, size)->view;
}

Value Value::Narrowed(size_t axis, const Size& start, const Size& count, const Size& step) const {
  Value value = *this;
  value.shape[axis] = count;
  if (CountOf(value.shape) == 0) return View{pieces[0].view.array, 0, value.shape, Sizes(rank())};
  value.pieces.clear();
  for (Piece piece : pieces) {
    const Size first = start - piece.start[axis];
    const IndexRange inside = IndicesInside(first, step, count, piece.view.dims[axis]);
    if (inside.count() == 0) continue;
    piece.view = piece.view.Narrowed(axis, first + inside.begin * step, inside.count(), step);
    piece.start[axis] = inside.begin;
    value.pieces.push_back(std::move(piece));
  }
  return value;
}

Value Value::Permuted(const Order& order) const {
  Value value = *this;
  for (size_t i = 0; i < order.size(); ++i) value.shape[i] = shape[order[i]];
  for (size_t p = 0; p < pieces.size(); ++p) {
    value.pieces[p].view = pieces[p].view.Permuted(order);
    for (size_t i = 0; i < order.size(); ++i) value.pieces[p].start[i] = pieces[p].start[order[i]];
  }
  return value;
}

Value Value::WithAxis(size_t axis) const {
  Value value = *this;
  value.shape.insert(value.shape.begin() + ptrdiff_t(axis), 1);
  for (Piece& piece : value.pieces) {
    piece.start.insert(piece.start.begin() + ptrdiff_t(axis), 0);
    piece.view = piece.view.WithAxis(axis);
  }
  return value;
}

Value Value::WithoutAxis(size_t axis) const {
  if (shape[axis] != 1) Fail("axis ", axis, " of shape ", ToString(shape), " is not of size 1");
  Value value = *this;
  value.shape.erase(value.shape.begin() + ptrdiff_t(axis));
  for (Piece& piece : value.pieces) {
    piece.start.erase(piece.start.begin() + ptrdiff_t(axis));
    piece.view = piece.view.WithoutAxis(axis);
  }
  return value;
}

Value Value::Repeated(size_t axis, const Size& count) const {
  Value value = *this;
  value.shape[axis] = count;
  for (Piece& piece : value.pieces) piece.view = piece.view.WithoutAxis(axis).WithAxis(axis, count);
  return value;
}

View PlaceOf(const Value::Piece& piece, View whole) {
  for (size_t axis = 0; axis < whole.rank(); ++axis) {
    whole = whole.Narrowed(axis, piece.start[axis], piece.view.dims[axis]);
  }
  return whole;
}

}  // namespace ort_recurrent::program
