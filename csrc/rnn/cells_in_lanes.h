// Runs a layer for a vector of callers or frames at once, with one of them in each lane.
#pragma once

#include "rnn/sequence.h"

namespace ort_recurrent {

bool CanRunInLanes(const Sequence<float>& s);
// Roughly, for all steps of one row.
double RowCyclesInLanes(const Sequence<float>& s);
size_t CellsInLanesScratchBytes(const Sequence<float>& s);
// Each element of the layer's tensors starts a vector.
void RunCellsInLanes(const Sequence<float>& s, std::byte* scratch);

}  // namespace ort_recurrent
