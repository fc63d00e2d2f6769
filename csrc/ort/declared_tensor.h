// A tensor's type and shape as a model declares them.
#pragma once

#include "base/attributes.h"
#include "ort/api.h"

namespace ort_recurrent::ort {

struct DeclaredTensor {
  explicit DeclaredTensor(const OrtTensorTypeAndShapeInfo* info)
      : type(DataType(Get<ONNXTensorElementDataType>(api->GetTensorElementType, info))),
        has_shape(api->TensorTypeAndShape_HasShape(info)),
        sizes(Get<size_t>(api->GetDimensionsCount, info)) {
    Check(api->GetDimensions(info, sizes.data(), sizes.size()));
    std::vector<const char*> names(sizes.size());
    Check(api->GetSymbolicDimensions(info, names.data(), names.size()));
    for (const char* name : names) axis_names.emplace_back(name ? name : "");
  }

  DataType type;
  bool has_shape;
  Ints sizes;          // negative for a free axis
  Strings axis_names;  // empty for one that has none
};

}  // namespace ort_recurrent::ort
