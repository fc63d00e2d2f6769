// The shape function of our sequence and cell ops.
#pragma once

#include "ort/api.h"

namespace ort_recurrent::ort {

void InferRecurrentShapes(const char* op_name, OrtShapeInferContext* context);

}  // namespace ort_recurrent::ort
