// Represents a register at plan time, as a tensor that is tiled by views. Concat and Pad only list
// their pieces, so a slice of the result reads the sources, and whoever needs it whole can choose
// its layout.
#pragma once

#include "program/view.h"

namespace ort_recurrent::program {

struct Value {
  struct Piece {
    Sizes start;
    View view;
  };

  Value(const View& view) : shape(view.dims), pieces{{Sizes(view.rank()), view}} {}
  // Concatenates values, whose shapes must agree on every other axis.
  static Value Joined(std::span<const Value> values, size_t axis);

  size_t rank() const { return shape.size(); }
  // Returns the piece with the most elements to read.
  const View& Largest() const;

  Value Narrowed(size_t axis, const Size& start, const Size& count, const Size& step = 1) const;
  Value Permuted(const Order& order) const;
  Value WithAxis(size_t axis) const;
  Value WithoutAxis(size_t axis) const;
  // Repeats an axis of size 1.
  Value Repeated(size_t axis, const Size& count) const;

  Sizes shape;
  std::vector<Piece> pieces;  // at least one
};

// Returns the piece's place in a view of the whole value.
View PlaceOf(const Value::Piece& piece, View whole);

}  // namespace ort_recurrent::program
