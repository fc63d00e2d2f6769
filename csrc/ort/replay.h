// The op library's side of base/replay_api.h.
#pragma once

#include "base/replay_api.h"
#include "program/tensor_iterator.h"

namespace ort_recurrent::ort {

extern const ReplayApi kReplayApi;

// Runs the program, and records the call if this thread has asked for that. `is_constant` has an
// entry for each of `inputs`.
void RunAndRecord(const program::TensorIterator& iterator, std::span<Tensor> inputs,
                  const std::vector<bool>& is_constant, Outputs& outputs, ThreadPool& pool);

}  // namespace ort_recurrent::ort
