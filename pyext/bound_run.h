// One binding of a session to fixed buffers, run again and again.
#pragma once

#include <pybind11/numpy.h>

#include <vector>

#include "ort/direct_call.h"

namespace ort_recurrent {

// Contiguous arrays of numbers, by name.
using Buffers = std::vector<std::pair<pybind11::str, pybind11::array>>;

class BoundRun final : private Outputs {
 public:
  // `run` runs the binding through ORT, and keeps the session alive. If the session has only one
  // node, give the bound arrays too, and later runs may call that node directly.
  BoundRun(pybind11::object run, Buffers inputs, Buffers outputs, bool has_threads);

  // False if a direct run fails: an ordinary run will then give the result, or ORT's usual error.
  // What a run through ORT raises is passed on.
  bool TryRun();
  bool is_direct() const { return direct_ != nullptr; }

 private:
  void RunAndWatch();
  void* Allocate(size_t index, DataType type, Dims dims) override;

  pybind11::object run_;
  Buffers input_arrays_, output_arrays_;
  std::vector<Tensor> inputs_, outputs_;
  bool has_threads_;
  bool is_to_watch_;
  std::unique_ptr<ort::DirectCall> direct_;
};

}  // namespace ort_recurrent
