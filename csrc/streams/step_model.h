// What streams and pools share: a model's checks of its inputs, its first state, and one step.
#pragma once

#include "streams/caller.h"
#include "streams/runner.h"

namespace ort_recurrent::streams {

// The name that `over_streams` gives to the first axis.
inline constexpr char kAxisOfCallers[] = "streams";

using Named = std::span<const OrtRecurrentTensor>;

// For a list that the host gives.
template <class T>
std::span<const T> ListOf(const T* first, size_t count) {
  if (count && !first) Fail("a list of ", count, " is null");
  return {first, count};
}

inline Tensor TensorOf(const OrtRecurrentTensor& named) {
  if (named.rank && !named.shape) Fail("a tensor has a rank, but no shape");
  return {DataType(named.type), named.data, {named.shape, named.rank}};
}

inline OrtRecurrentTensor WithName(const std::string& name, const Tensor& tensor) {
  return {name.c_str(), ONNXTensorElementDataType(tensor.type), tensor.dims.data(),
          tensor.dims.size(), tensor.data};
}

class StepModel {
 public:
  // With `may_have_rows`, a model whose states start with the axis "streams" is taken to be for
  // many callers, each of whose states lacks that axis.
  StepModel(const OrtApi* api, OrtSession* session, const OrtRecurrentStateOptions& options,
            bool may_have_rows);

  const Ports& ports() const { return ports_; }
  Runner& runner() { return runner_; }
  bool has_rows() const { return row_axes_ == 1; }

  // Takes a step, but does not make its results the caller's state. Its four parts follow.
  void Rehearse(Caller& caller, Named inputs);
  // Checks a step's inputs, and keeps them for the other parts.
  void TakeInputs(Named inputs);
  // Makes the caller's present state the initial one, if it has none.
  void Start(Caller& caller);
  // Writes the caller's results and next state. It must have been started.
  void Run(Caller& caller);
  // Throws if the size of a first state was guessed, and the step has shown that to be wrong.
  void CheckGuesses(Caller& caller) const;

  // Their results last until the next such call.
  Named OutputsOf(const Caller& caller);
  Named StateOf(Caller& caller);
  void SetState(Caller& caller, Named state);

 private:
  std::vector<Tensor> ByPair(Named state) const;
  int64_t SizeOfAxisNamed(const std::string& name) const;

  const Ports ports_;
  Runner runner_;
  size_t row_axes_ = 0;
  std::vector<HeldTensor> initial_;  // by pair; absent for zeros
  std::vector<bool> is_state_;       // by input
  std::vector<Tensor> feeds_;        // likewise
  std::vector<OrtRecurrentTensor> shown_outputs_, shown_state_;
};

}  // namespace ort_recurrent::streams
