// The thresholds of profit in C++: what a thread is worth, how fast memory is, and how much of a
// cache a piece of work may take. None changes a bit of any result. Cycles are rough counts.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/machine.h"

namespace ort_recurrent::cost {

// ---- Speeds

// Of whole vectors.
inline constexpr double kMultiplyAddsPerCycle = 2;

}  // namespace ort_recurrent::cost
