// The driver's short way, for plain layers whose state fits in one vector. Their steps are too
// short to repay a job's bookkeeping, and both directions and several rows can share the time of
// one. The results are the same, bit for bit.
#pragma once

#include "rnn/sequence.h"

namespace ort_recurrent {

inline constexpr size_t kSmallCellsScratchBytes = 28 << 10;

// The sequence's strides must be final, but it needs no data yet.
bool HasSmallCells(const Sequence<float>& sequence);

// The rows from `begin` to `end`.
void RunSmallCells(const Sequence<float>& sequence, size_t begin, size_t end, std::byte* scratch);

}  // namespace ort_recurrent
