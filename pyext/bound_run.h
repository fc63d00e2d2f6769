// One binding of a session to fixed buffers, run again and again.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "base/replay_api.h"

namespace ort_recurrent {

class BoundRun {
 public:
  using Addresses = std::vector<uintptr_t>;

  // `run` runs the binding through ORT, and keeps the session alive. If `replay_api` is not 0, the
  // session has only one node, which later runs may call directly.
  BoundRun(pybind11::object run, uintptr_t replay_api, const Addresses& inputs,
           const Addresses& outputs, bool has_threads);
  BoundRun(const BoundRun&) = delete;
  ~BoundRun();

  // False if a direct run fails: an ordinary run will then give the result, or ORT's usual error.
  // What a run through ORT raises is passed on.
  bool TryRun();
  bool is_direct() const { return replay_; }

 private:
  void RunAndRecord();

  pybind11::object run_;
  const ReplayApi* api_;
  std::vector<const void*> inputs_, outputs_;
  bool has_threads_;
  bool has_recorded_ = false;
  Replay* replay_ = nullptr;
};

}  // namespace ort_recurrent
