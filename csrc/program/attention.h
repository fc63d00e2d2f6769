// Finds the parts of an attention, which lowering cannot tell from one instruction alone.
#pragma once

#include "program/program.h"

namespace ort_recurrent::program {

// Sets `has_transposed_factor` and `is_attended_cache` on the instructions.
void MarkAttention(Program& program);

}  // namespace ort_recurrent::program
