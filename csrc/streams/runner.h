// Runs a session into tensors that the caller keeps: directly if it is one node, or through ORT.
#pragma once

#include "ort/direct_call.h"
#include "program/reserve.h"
#include "streams/held_tensor.h"
#include "streams/ports.h"

namespace ort_recurrent::streams {

class Runner {
 public:
  Runner(const OrtApi* api, OrtSession* session, const Ports& ports);

  // There is a feed for each input, absent for an optional one that is left out, and a result for
  // each output.
  void Run(std::span<const Tensor> feeds, std::span<HeldTensor> results);

  // From now on, runs stay on their thread, and use the reserve that this returns. Returns null
  // unless a run has shown that the model is one node.
  program::Reserve* GoRealTime();

 private:
  void RunThroughOrt(std::span<const Tensor> feeds, std::span<HeldTensor> results);
  bool CanRunDirectly(std::span<const Tensor> feeds);

  const OrtApi* const api_;
  OrtSession* const session_;
  const Ports& ports_;
  std::unique_ptr<ort::DirectCall> direct_;
  std::vector<bool> was_fed_;  // by input, when `direct_` was looked for
  std::unique_ptr<program::Reserve> reserve_;
};

}  // namespace ort_recurrent::streams
