// The driver's short way, for plain layers whose state fits in one vector. Their steps are too
// short to repay a job's bookkeeping, and both directions and several rows can share the time of
// one. The results are the same, bit for bit.
#pragma once

#include "rnn/sequence.h"

namespace ort_recurrent {

inline constexpr size_t kSmallCellsScratchBytes = 28 << 10;

// Whether it has float32, the usual activations, one product in a step, and no lengths or mask. The
// sequence's strides must be final, but it needs no data yet.
bool HasPlainCells(const Sequence<float>& sequence);
bool HasSmallCells(const Sequence<float>& sequence);

// The rows from `begin` to `end`.
void RunSmallCells(const Sequence<float>& sequence, size_t begin, size_t end, std::byte* scratch);

}  // namespace ort_recurrent
