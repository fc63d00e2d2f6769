// Chooses, for the whole of a program, whether each of its images has its channels first or last.
#pragma once

#include "program/program.h"

namespace ort_recurrent::program {

// Sets `Program::layouts`, and the marks on its instructions.
// It reads no size but those of weights, so every plan agrees with it.
void ChooseLayouts(Program& program);

}  // namespace ort_recurrent::program
