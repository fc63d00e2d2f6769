// What a session says of its inputs, its outputs and its state.
#pragma once

#include <ort_recurrent.h>

#include <map>

#include "ort/declared_tensor.h"

namespace ort_recurrent::streams {

struct Port : ort::DeclaredTensor {
  std::string name;
  bool is_optional = false;  // an initializer that a step may override

  // Throws unless the tensor is what the model declares, after the first `skipped` of its axes.
  void Check(const Tensor& tensor, size_t skipped = 0) const;
};

struct StatePair {
  size_t input, output;
};

struct Ports {
  // Throws if the session has a port that holds no numbers, or if no state is known.
  Ports(OrtSession* session, std::span<const OrtRecurrentStatePair> given_pairs);

  // Throws if there is none.
  size_t InputNamed(const char* name) const;
  std::optional<size_t> PairOfInput(size_t input) const;

  std::vector<Port> inputs, outputs;
  std::vector<StatePair> pairs;
  std::vector<size_t> plain_outputs;  // those that are not state
  // What `make_streamable` records: a block's frames, on these axes of these inputs, must be a
  // multiple of the stride.
  int64_t stride = 1;
  std::map<size_t, size_t> time_axes;
};

}  // namespace ort_recurrent::streams
