// The TensorIterator op: runs a program's plan over the steps of a call.
#pragma once

#include <mutex>

#include "iterator/plan.h"

namespace ort_recurrent::iterator {

class TensorIterator {
 public:
  // `constants` has an entry for each input: its value if that never changes, or else absent.
  TensorIterator(const Attributes& attributes, std::span<const Tensor> constants, size_t outputs);

  size_t input_count() const { return program_.input_count; }
  // Whether Run reads this input.
  bool Needs(size_t input) const { return program_.is_read[input] && !has_slack_[input]; }

  // Safe to call from many threads. Overwrites entries of `inputs`.
  void Run(std::span<Tensor> inputs, Outputs& outputs, ThreadPool* pool) const;

 private:
  struct KeptConstant {
    size_t input;
    Ints dims;
    std::vector<float> values;
  };
  struct CachedPlan {
    Ints key;
    std::shared_ptr<const Plan> plan;
  };

  std::shared_ptr<const Plan> PlanFor(std::span<const Tensor> inputs, size_t threads) const;

  Program program_;
  // Small constants are copied once to where kernels may read past their ends.
  std::vector<KeptConstant> kept_;
  std::vector<bool> has_slack_;
  mutable std::mutex mutex_;
  mutable std::vector<CachedPlan> plans_;  // most recently used first
  mutable PoolSize pool_size_;
  mutable std::atomic<bool> start_backwards_{false};
};

}  // namespace ort_recurrent::iterator
