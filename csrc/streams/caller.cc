#include "streams/caller.h"

#include <utility>

namespace ort_recurrent::streams {

Caller::Caller(const Ports& ports) : ports_(ports) {
  size_t count = ports.outputs.size();
  std::vector<bool> is_taken(count);
  for (const StatePair& pair : ports.pairs) {
    places_.push_back(is_taken[pair.output] ? count++ : pair.output);
    is_taken[pair.output] = true;
  }
  for (std::vector<HeldTensor>& set : sets_) set.resize(count);
}

std::span<HeldTensor> Caller::BeginStep() {
  may_undo_ = false;
  return std::span(sets_[turn_ ^ 1]).first(ports_.outputs.size());
}

void Caller::SpreadResults() {
  for (size_t pair = 0; pair < places_.size(); ++pair) {
    const size_t output = ports_.pairs[pair].output;
    if (places_[pair] != output) Next(pair).Assign(NextResult(output).view());
  }
}

void Caller::Advance(bool may_undo) {
  turn_ ^= 1;
  had_state_ = std::exchange(has_state_, true);
  may_undo_ = may_undo;
}

void Caller::Undo() {
  if (!std::exchange(may_undo_, false))
    Fail("there is no step to take back: an undo must follow one, and only once");
  turn_ ^= 1;
  has_state_ = had_state_;
}

void Caller::EvenOutSets() {
  for (size_t i = 0; i < sets_[0].size(); ++i) {
    sets_[0][i].ReserveLike(sets_[1][i]);
    sets_[1][i].ReserveLike(sets_[0][i]);
  }
}

}  // namespace ort_recurrent::streams
