// Finds the plan for a call, and keeps those that a node has used lately.
//
// A plan leaves free the sizes that the model says may vary, and any others that have varied, so a
// call with new sizes only binds it. Planning again can pay in two cases, and is done once the
// calls have taken many times as long as it would: for sizes far from the sample that a plan's
// blocks were chosen for, and for one set of sizes that keeps coming, which gets a plan with
// nothing free.
#pragma once

#include <list>
#include <unordered_map>

#include "base/mutex.h"
#include "program/plan/key.h"

namespace ort_recurrent::program {

class PlanCache {
 public:
  explicit PlanCache(const Program& program) : program_(program) {}

  // Finds or makes a plan, from any thread. With `any_length`, a plan that was made for another
  // number of steps will do.
  std::shared_ptr<const BoundPlan> Find(const PlanRequest& request, bool any_length);
  // Makes one that has no size free.
  std::shared_ptr<const BoundPlan> MakeExact(const PlanRequest& request, bool any_length);
  // Finds or makes the result of EstimatePlan.
  std::shared_ptr<const Summary> Estimate(std::span<const Tensor> inputs, int64_t steps,
                                          int64_t first_step = 0);

  const Program& program() const { return program_; }
  // Call it before the first run.
  void ExpectToVary(FreeAxes axes) { free_axes_ = std::move(axes); }
  // Records the plans that are made from now on. See PlanRecord for `inner_loop`.
  void TraceInto(Trace& trace, std::string inner_loop);

 private:
  struct Kept {
    PlanKey key;  // the sample's
    Sizes numbers;
    int64_t chunk_steps;
    std::shared_ptr<const Plan> plan;
    size_t bytes;
    bool is_exact;               // it was made with no size free
    double cycles_far_away = 0;  // spent on sizes that it suits badly
  };

  struct Bound {
    PlanKey key;
    std::shared_ptr<const BoundPlan> plan;
    size_t bytes;
    double cycles_until_exact;  // of running, before these sizes get a plan of their own
  };

  // A plan that is right for a request.
  struct Match {
    std::shared_ptr<const Plan> plan;
    RealSizes real;
    double growth = 1;
    bool is_exact = false;
  };

  std::optional<Match> FindMatch(const PlanKey& key, const PlanRequest& request);
  Match Make(const PlanKey& key, const PlanRequest& request, bool exact);
  void Drop(std::list<Bound>::iterator old);
  std::shared_ptr<const BoundPlan> KeepBound(PlanKey key, const Match& match);

  const Program& program_;
  FreeAxes free_axes_;
  Trace* trace_ = nullptr;
  std::string inner_loop_;
  ForkSafeMutex mutex_;
  // Both lists start with the last that was used.
  std::list<Kept> plans_;
  std::list<Bound> bound_;
  std::unordered_map<size_t, std::list<Bound>::iterator> bound_by_hash_;
  size_t plan_bytes_ = 0, bound_bytes_ = 0;
};

}  // namespace ort_recurrent::program
