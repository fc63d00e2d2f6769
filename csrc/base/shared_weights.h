// One copy of packed weights for the whole process, however many sessions hold them.
#pragma once

#include <memory>

#include "base/memory.h"

namespace ort_recurrent {

// Returns lasting memory with the bytes of `packed`, which are all initialised: the copy that is
// already in use, if there is one. Nobody may write to it, and it is freed with its last user.
// Copies are compared byte for byte, so different weights are never taken for each other.
std::shared_ptr<std::byte> ShareWeights(Buffer packed);

}  // namespace ort_recurrent
