// Chooses, for the whole of a program, whether each of its images has its channels first or last.
#pragma once

#include "program/program.h"

namespace ort_recurrent::program {

// Whether the instruction of this name lays its result out as its operands are.
bool KeepsLayout(const std::string& name);

// Returns a layout for each register. It reads no size but those of weights, so every plan agrees
// with it.
std::vector<ImageLayout> ChooseLayouts(const Program& program);

}  // namespace ort_recurrent::program
