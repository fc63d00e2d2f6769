// Adds the library's ops to a session's options.
#pragma once

#include "base/exported.h"
#include "ort/api.h"

namespace ort_recurrent::ort {

// Adds those of the domain ort_recurrent, and leaves the standard ones to ORT. It is safe to
// repeat. If `only` is not null, it adds just the ops that it names, with spaces between them.
ORT_RECURRENT_EXPORT OrtStatus* RegisterOwnOps(OrtSessionOptions* options, const OrtApi* table,
                                               const char* only) noexcept;

}  // namespace ort_recurrent::ort
