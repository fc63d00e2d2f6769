// Keeps the plans that a node has used lately.
#pragma once

#include "base/mutex.h"
#include "program/plan/plan.h"

namespace ort_recurrent::program {

class PlanCache {
 public:
  explicit PlanCache(const Program& program) : program_(program) {}

  // Finds or makes a plan, from any thread. With `any_length`, a plan that was made for another
  // number of steps will do.
  std::shared_ptr<const Plan> Find(const PlanRequest& request, bool any_length);
  // Does the same for the result of EstimatePlan.
  std::shared_ptr<const Summary> Estimate(std::span<const Tensor> inputs, int64_t steps,
                                          int64_t first_step = 0, bool any_length = false);

  // Records the plans that are made from now on. See PlanRecord for `inner_loop`.
  void TraceInto(Trace& trace, std::string inner_loop);

 private:
  struct Entry {
    size_t hash;
    uint64_t last_use;
    Ints key;
    std::shared_ptr<const Plan> plan;
  };

  Ints KeyOf(const PlanRequest& request, bool any_length) const;
  // Calls `make` unless the plan is kept.
  template <class Make>
  std::shared_ptr<const Plan> Cached(const PlanRequest& request, bool any_length, Make make);

  const Program& program_;
  Trace* trace_ = nullptr;
  std::string inner_loop_;
  ForkSafeMutex mutex_;
  std::vector<Entry> entries_;
  uint64_t uses_ = 0;
  size_t bytes_ = 0;
};

}  // namespace ort_recurrent::program
