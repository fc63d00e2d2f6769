// Prints a plan as text. docs/architecture.md explains how to read it.
#pragma once

#include <string>

#include "program/plan/plan.h"

namespace ort_recurrent::program {

// Returns the sizes that a plan was made for, in one line.
std::string RequestText(const PlanSizes& request);

// Returns a line for each stage, shared loop and task.
std::string WorkText(const Work& work, const Program& program);

std::string ArenasText(const Arenas& arenas);

}  // namespace ort_recurrent::program
