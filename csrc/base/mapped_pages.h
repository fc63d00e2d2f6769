// Lets go of weights that we have packed, where the host has only mapped them from a file.
#pragma once

#include "base/tensor.h"

namespace ort_recurrent {

// Takes out of the process's memory those pages of a tensor that are unchanged parts of a file.
// Their contents stay: the system brings them back if anyone reads them. Off Linux it does nothing.
void UnloadFilePages(const Tensor& tensor);

}  // namespace ort_recurrent
