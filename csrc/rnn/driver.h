// Runs a cell over a sequence: the one driver behind every recurrent op.
#pragma once

#include "base/threads.h"
#include "rnn/schedule.h"

namespace ort_recurrent {

// Does not grow with the number of steps.
template <class T>
size_t ScratchBytes(const Sequence<T>& sequence, const Schedule& plan);

// Allocates nothing. Subnormals count as zero in here, and nowhere else in the library. Without a
// pool, `plan` must be for one thread.
template <class T>
void RunSequence(const Sequence<T>& sequence, const Schedule& plan, std::byte* scratch,
                 ThreadPool* pool = nullptr, PoolSize* pool_size = nullptr);

}  // namespace ort_recurrent
