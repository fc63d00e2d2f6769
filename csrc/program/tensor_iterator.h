// The TensorIterator op: divides a call's steps into chunks, and runs a plan over them.
#pragma once

#include "program/plan/cache.h"

namespace ort_recurrent::program {

class TensorIterator {
 public:
  // `constants` has an entry for each input: its value if that never changes, or else absent.
  TensorIterator(const Attributes& attributes, std::span<const Tensor> constants, size_t outputs)
      : program_(attributes, constants, outputs), plans_(program_) {}

  // The inputs that Run takes, in its order.
  const std::vector<size_t>& run_time_inputs() const { return program_.run_time_inputs; }

  // Safe to call from many threads. Overwrites entries of `inputs`.
  void Run(std::span<Tensor> inputs, Outputs& outputs, ThreadPool* pool) const;

 private:
  class Call;

  Program program_;
  mutable PlanCache plans_;
  mutable PoolSize pool_size_;
  mutable std::atomic<bool> start_backwards_{false};
};

}  // namespace ort_recurrent::program
