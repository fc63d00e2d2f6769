// The state of one caller, in two sets. A step reads one and writes the other, and takes effect
// only when they change places. So a step that fails leaves the state whole, and can be taken back.
#pragma once

#include <array>

#include "streams/held_tensor.h"
#include "streams/ports.h"

namespace ort_recurrent::streams {

class Caller {
 public:
  explicit Caller(const Ports& ports);

  bool has_state() const { return has_state_; }
  // By pair.
  HeldTensor& Present(size_t pair) { return sets_[turn_][places_[pair]]; }
  HeldTensor& Next(size_t pair) { return sets_[turn_ ^ 1][places_[pair]]; }

  // Where a step writes, by output. That ends the chance to take back the step before.
  std::span<HeldTensor> BeginStep();
  // Gives each input that shares an output with another its own copy.
  void SpreadResults();
  // Makes the next state the present one.
  void Advance(bool may_undo);
  void Undo();
  void Reset() { has_state_ = may_undo_ = false; }

  // By output: those of a step that has not taken effect yet, and those of the last that has.
  const HeldTensor& NextResult(size_t output) const { return sets_[turn_ ^ 1][output]; }
  const HeldTensor& Result(size_t output) const { return sets_[turn_][output]; }
  // Gives each set room for whatever the other has held.
  void EvenOutSets();

 private:
  const Ports& ports_;
  std::vector<size_t> places_;  // of each state in a set: its output's, or one after all outputs
  std::array<std::vector<HeldTensor>, 2> sets_;
  size_t turn_ = 0;
  bool has_state_ = false, had_state_ = false, may_undo_ = false;
};

}  // namespace ort_recurrent::streams
