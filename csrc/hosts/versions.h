// Which release of ORT a host has. Asking an old one for our API would make it print a complaint.
#pragma once

#include <cstdio>

#include "ort/api.h"

namespace ort_recurrent::hosts {

inline bool IsAtLeast(const OrtApiBase* base, unsigned minor) {
  unsigned own_major = 0, own_minor = 0;
  std::sscanf(base->GetVersionString(), "%u.%u", &own_major, &own_minor);
  return own_major > 1 || own_minor >= minor;
}

inline std::string TooOld(const OrtApiBase* base) {
  return Join("models are left as they are: this needs ONNX Runtime 1.", ort::kApiVersion,
              " or later, but the program has ", base->GetVersionString());
}

}  // namespace ort_recurrent::hosts
