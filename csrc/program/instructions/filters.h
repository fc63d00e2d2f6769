// Checks and packs a convolution's weights when the model loads.
#pragma once

#include "base/memory.h"
#include "program/view.h"

namespace ort_recurrent::program {

struct Filters {
  // `weights` and `bias` are as ONNX's Conv or ConvTranspose has them. The bias may be absent.
  Filters(const Tensor& weights, const Tensor& bias, int64_t groups, bool transposed,
          bool has_width_stride);

  bool is_depthwise() const { return inputs == 1 && outputs == 1; }

  size_t rank;  // of the weights, and so of x
  int64_t groups;
  int64_t inputs, outputs;  // in a group
  int64_t height, width;
  // Whether positions along W can fill the lanes. Then all of a group's outputs lie side by side.
  bool may_have_width_lanes;

  // [groups, height, width, inputs, panels, lanes], where a group's outputs fill the last two.
  // Depthwise filters have their groups side by side instead.
  View layout;
  int64_t count;
  std::shared_ptr<std::byte> values;
  std::vector<float> biases;  // zeros if there are none; it ends in padding
};

}  // namespace ort_recurrent::program
