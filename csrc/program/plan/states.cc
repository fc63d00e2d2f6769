#include "program/plan/states.h"

#include <algorithm>
#include <bitset>
#include <utility>

namespace ort_recurrent::program {
namespace {

// Of all states together. Each part costs a copy or two in a step.
constexpr size_t kMaxParts = 256;

using PartSet = std::bitset<kMaxParts>;

Value BoxOf(Value value, const Sizes& start, const Sizes& shape) {
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    value = value.Narrowed(axis, start[axis], shape[axis]);
  }
  return value;
}

bool Contains(const StatePart& outer, const StatePart& inner) {
  for (size_t axis = 0; axis < outer.shape.size(); ++axis) {
    const Size start = inner.start[axis] - outer.start[axis];
    if (start < 0 || start + inner.shape[axis] > outer.shape[axis]) return false;
  }
  return true;
}

// The entries of a part that are new in each step.
StatePart NewEntriesOf(StatePart part) {
  if (part.kind != StatePart::kShiftingDelay) return part;
  if (part.shift > 0) part.start[part.axis] += part.shape[part.axis] - part.shift;
  part.shape[part.axis] = Abs(part.shift);
  return part;
}

// If the piece is entries of the state that have moved along one axis: those and the new ones.
std::optional<StatePart> ShiftingPart(const Value::Piece& piece, const View& state) {
  if (piece.view.array != state.array) return std::nullopt;
  StatePart part{piece.start, piece.view.dims, {}, StatePart::kShiftingDelay};
  for (size_t axis = 0; axis < state.rank(); ++axis) {
    if (state.dims[axis] == 1) continue;
    const Size source = piece.view.offset / state.strides[axis] % state.dims[axis];
    const bool is_plain = part.shape[axis] == 1 || piece.view.strides[axis] == state.strides[axis];
    if (!is_plain || source + part.shape[axis] > state.dims[axis]) return std::nullopt;
    if (source == piece.start[axis]) continue;
    if (part.shift != 0) return std::nullopt;
    part.axis = axis;
    part.shift = source - piece.start[axis];
  }
  if (part.shift == 0) return std::nullopt;
  part.start[part.axis] += std::min<Size>(part.shift, 0);
  part.shape[part.axis] += Abs(part.shift);
  return part;
}

std::vector<StatePart> PartsLike(const Value& next, const View& state) {
  std::vector<StatePart> parts;
  for (const Value::Piece& piece : next.pieces) {
    parts.push_back({piece.start, piece.view.dims, MemoryOrder({&piece.view, 1})});
  }
  for (const Value::Piece& piece : next.pieces) {
    std::optional<StatePart> line = ShiftingPart(piece, state);
    if (!line) continue;
    // It replaces the parts inside it, if those fill it.
    const auto is_inside = [&](const StatePart& part) {
      return part.kind == StatePart::kInPlace && Contains(*line, part);
    };
    Size filled = 0;
    for (const StatePart& part : parts) filled += is_inside(part) ? CountOf(part.shape) : 0;
    if (filled != CountOf(line->shape)) continue;
    const StatePart entries = NewEntriesOf(*line);
    const Value added = BoxOf(next, entries.start, entries.shape);
    line->order = MemoryOrder({&added.Largest(), 1});
    line->order.remove(line->axis);
    line->order.insert(line->order.begin(), line->axis);
    std::erase_if(parts, is_inside);
    parts.push_back(std::move(*line));
  }
  return parts;
}

// Its view is the one of the first step.
View AllocateDelayLine(Builder& builder, const StatePart& part, DataType type) {
  const Size count = CountOf(part.shape);
  const size_t array = builder.Add({.home = Array::kDelayLine,
                                    .type = type,
                                    .count = count,
                                    .changes = Changes::kByStep,
                                    .step_stride = CountOf(NewEntriesOf(part).shape),
                                    .remembered = count});
  const View window = View::Dense(array, part.shape, part.order);
  if (part.shift >= 0) return window;
  const Size length = part.shape[part.axis];
  return window.Narrowed(part.axis, length - 1, length, -1);
}

}  // namespace

State::State(Builder& builder, const View& initial, std::vector<StatePart> parts)
    : parts_(std::move(parts)), current_(initial) {
  if (parts_.empty()) parts_ = {{Sizes(initial.rank()), initial.dims, MemoryOrder({&initial, 1})}};
  const DataType type = builder.TypeOf(initial);
  current_.pieces.clear();
  for (const StatePart& part : parts_) {
    const bool is_in_place = part.kind == StatePart::kInPlace;
    const View place = is_in_place ? builder.Allocate(part.shape, part.order, type)
                                   : AllocateDelayLine(builder, part, type);
    if (is_in_place) {
      builder.work.arrays[place.array].home = Array::kState;
      builder.work.arrays[place.array].changes = Changes::kByStep;
    }
    builder.Copy(BoxOf(initial, part.start, part.shape), place, Stage::kFirst);
    places_.push_back(place);
    // The body reads a snapshot, so that no order of tasks can show it a state half replaced.
    current_.pieces.push_back(
        {part.start, is_in_place ? builder.Copied(place, part.order) : place});
  }
}

Value State::Replace(Builder& builder, const Value& next) {
  Value final = current_;
  for (size_t i = 0; i < parts_.size(); ++i) {
    View& place = final.pieces[i].view = places_[i];
    place.offset += builder.work.ArrayOf(place).step_stride;
    const StatePart added = NewEntriesOf(parts_[i]);
    View target = place;
    for (size_t axis = 0; axis < target.rank(); ++axis) {
      target = target.Narrowed(axis, added.start[axis] - parts_[i].start[axis], added.shape[axis]);
    }
    builder.Copy(BoxOf(next, added.start, added.shape), target);
  }
  return final;
}

bool ImproveParts(const Work& work, std::span<State> states, std::span<const Value> nexts) {
  size_t piece_count = 0;
  for (size_t s = 0; s < states.size(); ++s) {
    piece_count += std::max(nexts[s].pieces.size(), states[s].parts_.size());
  }
  if (piece_count > kMaxParts) return false;

  // The parts that each array follows from, within one step.
  std::vector<PartSet> sources(work.arrays.size());
  size_t number = 0;
  for (const State& state : states) {
    for (const Value::Piece& piece : state.current_.pieces) sources[piece.view.array].set(number++);
  }
  for (const Task& task : work.tasks) {
    PartSet read;
    for (const View& view : task.read()) read |= sources[view.array];
    for (const View& view : task.written()) sources[view.array] |= read;
  }

  bool has_improved = false;
  number = 0;
  for (size_t s = 0; s < states.size(); ++s) {
    State& state = states[s];
    const size_t first = std::exchange(number, number + state.parts_.size());
    if (CountOf(nexts[s].shape) == 0) continue;
    const bool is_whole = state.parts_.size() == 1 && state.parts_[0].kind == StatePart::kInPlace;
    if (is_whole && nexts[s].pieces.size() > 1) {
      state.parts_ = PartsLike(nexts[s], state.current_.pieces[0].view);
      has_improved = true;
      continue;
    }
    for (size_t i = 0; i < state.parts_.size(); ++i) {
      StatePart& part = state.parts_[i];
      if (part.kind != StatePart::kInPlace || sources[state.places_[i].array][first + i]) continue;
      part.kind = StatePart::kDelay;
      has_improved = true;
    }
  }
  return has_improved;
}

}  // namespace ort_recurrent::program
