// The part of a stream's step that runs for every frame. streams/bound.py sets it up.
#pragma once

#include <pybind11/pybind11.h>

namespace ort_recurrent {

void BindStepper(pybind11::module_& module);

}  // namespace ort_recurrent
