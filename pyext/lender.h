// Keeps caches in memory with room to grow, and lends them to a program (base/loans.h).
#pragma once

#include <pybind11/pybind11.h>

namespace ort_recurrent {

// Adds CacheLender and take_back to the module.
void BindLender(pybind11::module_& module);

}  // namespace ort_recurrent
