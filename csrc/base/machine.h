// The sizes of this machine, which blocking and threading follow.
#pragma once

#include <cstddef>

namespace ort_recurrent {

struct Machine {
  size_t l1_bytes;
  size_t l2_bytes;
  size_t cores;
};

// Read once. ORT_RECURRENT_MACHINE overrides it, as in "32768,1048576,4", so that a plan is the
// same wherever it is made. Throws std::invalid_argument if that is not three such sizes.
const Machine& ThisMachine();

}  // namespace ort_recurrent
