// Lays out a loop's states so that as little as possible has to run step by step.
//
// Exporters pack the states of many layers into one tensor, which would tie all of the layers into
// one cycle. So a state is kept in parts, as its next value was joined from them.
//
// A part that only remembers earlier values, as a convolution's cache does, is a delay line. With
// the next value Concat(state[1:], x) and three entries, the steps see windows on one array:
//
//   s0 s1 s2 x0 x1 x2 ...      step 0 sees s0 s1 s2, and step 1 sees s1 s2 x0
//
// No step overwrites anything, so all of a chunk's x can be written before any window is read.
#pragma once

#include "program/builder.h"

namespace ort_recurrent::program {

// A part is a rectangular region of a state.
struct StatePart {
  enum Kind : uint8_t { kInPlace, kDelay, kShiftingDelay };

  Sizes start, shape;
  Order order;  // in memory
  Kind kind = kInPlace;
  // With kShiftingDelay, entry i of this axis is next what entry i + shift is now.
  size_t axis = 0;
  Size shift = 0;
};

// One state, as it is being lowered.
class State {
 public:
  // With no parts, it is kept whole.
  State(Builder& builder, const View& initial, std::vector<StatePart> parts);

  // Returns the state's value at the start of a step.
  const Value& current() const { return current_; }
  // Ends the step. Returns where the final value is after the last one.
  Value Replace(Builder& builder, const Value& next);

  const std::vector<StatePart>& parts() const { return parts_; }

 private:
  friend bool ImproveParts(const Work&, std::span<State>, std::span<const Value>);

  std::vector<StatePart> parts_;
  std::vector<View> places_;  // by part
  Value current_;
};

// Given a lowering in which the states became `nexts`, finds better parts for another. Returns
// whether it did.
bool ImproveParts(const Work& work, std::span<State> states, std::span<const Value> nexts);

}  // namespace ort_recurrent::program
