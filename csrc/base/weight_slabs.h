// Where packed weights stay. L2 is indexed by physical address, so weights of about its size fit
// only on huge pages. Matrices of middling size share theirs, in slabs.
#pragma once

#include "base/memory.h"

namespace ort_recurrent {

// Moves a constant matrix to where it will stay until the last copy of the result is gone.
std::shared_ptr<std::byte> KeepAsWeights(Buffer packed);

}  // namespace ort_recurrent
