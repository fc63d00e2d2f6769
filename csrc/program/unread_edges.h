// Finds the convolutions whose first or last results are only ever sliced away, as those of a
// causal one that is padded on both sides are. The graph pass narrows those of a fixed length
// itself.
#pragma once

#include "program/program.h"

namespace ort_recurrent::program {

// Sets Instruction::unread.
void MarkUnreadEdges(Program& program);

}  // namespace ort_recurrent::program
