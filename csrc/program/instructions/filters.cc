#include "program/instructions/filters.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "base/cost.h"
#include "base/shared_weights.h"
#include "program/task.h"

namespace ort_recurrent::program {

Filters::Filters(const Tensor& weights, const Tensor& bias, int64_t group_count, bool transposed,
                 bool has_width_stride)
    : rank(weights.dims.size()), groups(group_count) {
  if (weights.type != DataType::kFloat32 || (rank != 3 && rank != 4) ||
      CountOf(weights.dims) == 0) {
    Fail("its weights must be float32 of rank 3 or 4, but are ", ToString(weights.type),
         " of shape ", ToString(weights.dims));
  }
  if (groups < 1 || weights.dims[0] % groups) {
    Fail("weights of shape ", ToString(weights.dims), " do not make ", groups, " groups");
  }
  outputs = transposed ? weights.dims[1] : weights.dims[0] / groups;
  inputs = transposed ? weights.dims[0] / groups : weights.dims[1];
  height = rank == 4 ? weights.dims[2] : 1;
  width = weights.dims.back();
  if (bias &&
      (bias.type != DataType::kFloat32 || !std::ranges::equal(bias.dims, Ints{groups * outputs}))) {
    Fail("its bias must be float32 of shape [", groups * outputs, "], but is ", ToString(bias.type),
         " of shape ", ToString(bias.dims));
  }
  biases.resize(size_t(groups * outputs + Lanes()));
  if (bias) std::memcpy(biases.data(), bias.data, size_t(groups * outputs) * sizeof(float));

  const int64_t lanes = std::min(Lanes(), int64_t(std::bit_ceil(uint64_t(outputs))));
  const Sizes shape = {groups, height, width, inputs, (outputs + lanes - 1) / lanes, lanes};
  may_have_width_lanes = !has_width_stride && outputs <= cost::kMostOutputsAlongWidth;
  const Order order = may_have_width_lanes ? PlainOrder(6) : Order{0, 4, 1, 2, 3, 5};
  layout = View::Dense(0, shape, is_depthwise() ? Order{1, 2, 3, 4, 5, 0} : order);
  count = layout.count().Pinned();
  const size_t bytes = size_t(count) * sizeof(float) + kernels::kMaxVectorBytes;
  Buffer packed(bytes);
  std::memset(packed.data(), 0, bytes);

  const float* from = static_cast<const float*>(weights.data);
  const Ints strides = Pinned(layout.strides);
  for (int64_t first = 0; first < weights.dims[0]; ++first) {
    for (int64_t second = 0; second < weights.dims[1]; ++second) {
      const int64_t group = first / (weights.dims[0] / groups),
                    own = first % (weights.dims[0] / groups);
      const int64_t output = transposed ? second : own, input = transposed ? own : second;
      float* const to = reinterpret_cast<float*>(packed.data()) + group * strides[0] +
                        input * strides[3] + output / lanes * strides[4] + output % lanes;
      for (int64_t tap = 0; tap < height * width; ++tap, ++from) {
        if (!std::isfinite(*from)) Fail("its weights must be finite");
        to[tap * strides[2]] = *from;
      }
    }
  }
  values = ShareWeights(std::move(packed));
}

}  // namespace ort_recurrent::program
