// The CPU that we run on: which table of kernels suits it, and the sizes that blocking follows.
#pragma once

#include <string>
#include <vector>

#include "kernels/api.h"

namespace ort_recurrent::kernels {

struct Cpu {
  const char* target_name;
  const Target* target;
  size_t l1_bytes;
  size_t l2_bytes;
  size_t cores;
};

// Read once. Throws std::invalid_argument if ORT_RECURRENT_TARGET names no instruction set.
const Cpu& ThisCpu();

// The instruction sets that this CPU runs, slowest first.
std::vector<std::string> SupportedTargets();

template <class T>
const CellKernels<T>& CellKernelsFor() {
  if constexpr (sizeof(T) == 4) {
    return ThisCpu().target->f32;
  } else {
    return ThisCpu().target->f64;
  }
}

}  // namespace ort_recurrent::kernels
