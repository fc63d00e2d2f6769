// The CPU that we run on, and the table of kernels that suits it.
#pragma once

#include <string>
#include <vector>

#include "kernels/api.h"

namespace ort_recurrent::kernels {

struct Cpu {
  const char* target_name;
  const Target* target;
  const Target* narrow_target;  // with 256-bit vectors, if `target` has wider ones
};

// Read once. Throws std::invalid_argument if ORT_RECURRENT_TARGET names no instruction set.
const Cpu& ThisCpu();

// The instruction sets that this CPU runs, slowest first.
std::vector<std::string> SupportedTargets();

// Wider vectors than a cell can fill have more latency, and lower the clock for what follows.
inline const Target& TargetFor(size_t hidden) {
  return hidden <= 8 ? *ThisCpu().narrow_target : *ThisCpu().target;
}

template <class T>
const CellKernels<T>& CellKernelsOf(const Target& target) {
  if constexpr (sizeof(T) == 4) {
    return target.f32;
  } else {
    return target.f64;
  }
}

}  // namespace ort_recurrent::kernels
