// Puts our provider into a session's options.
#pragma once

#include "base/exported.h"
#include "ort/api.h"

namespace ort_recurrent::hosts {

// It is set on options that hold our provider.
inline constexpr char kHasProviderEntry[] = "ort_recurrent.has_provider";

// Adds our provider to the options, once. The host must have an environment.
void AppendProvider(OrtSessionOptions* options);

}  // namespace ort_recurrent::hosts
