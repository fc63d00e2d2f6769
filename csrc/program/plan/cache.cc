#include "program/plan/cache.h"

#include <algorithm>
#include <cmath>

#include "base/cost.h"
#include "program/plan/print.h"

namespace ort_recurrent::program {
namespace {

constexpr size_t kMaxPlanBytes = size_t{16} << 20;
// A size that is not bound yet is tried against each.
constexpr size_t kMaxPlans = 128;
// Binding again costs little.
constexpr size_t kMaxBoundBytes = size_t{1} << 20;
// However large they are: a summary, a plan and the plan for the last chunk.
constexpr size_t kMinPlans = 3;

template <class Shape>
double CyclesOfCall(const SummaryOf<Shape>& summary, const PlanRequest& request) {
  return summary.step_cycles * double(summary.is_steady ? request.steps - request.first_step : 1);
}

// An exact plan is made once it would have repaid its making.
double CyclesUntilExact(const Plan& plan) {
  const double saved_share = plan.deferred_cycles / (plan.outline.step_cycles + 1);
  return plan.planning_cycles / (saved_share + 1 / cost::kRunsPerExactPlan);
}

}  // namespace

std::optional<PlanCache::Match> PlanCache::FindMatch(const PlanKey& key,
                                                     const PlanRequest& request) {
  const std::lock_guard lock(mutex_);
  std::optional<Match> match;
  std::list<Kept>::iterator nearest;
  double least_factor = INFINITY;  // by which a chunk's work differs from the sample's, either way
  for (auto kept = plans_.begin(); kept != plans_.end(); ++kept) {
    if (kept->is_exact ? kept->key != key : !kept->key.IsLike(key)) continue;
    std::optional<RealSizes> real = kept->plan->sizes.Bind(key.numbers);
    if (!real || !std::ranges::equal(kept->numbers, key.numbers, {}, std::cref(*real))) continue;
    const Size& elements = kept->plan->free_elements;
    const double growth = double((*real)(elements) + 1) / double(elements.sample() + 1);
    const double chunk_growth =
        growth * double(request.chunk_steps + 1) / double(kept->chunk_steps + 1);
    const double factor = kept->is_exact ? 0 : std::max(chunk_growth, 1 / chunk_growth);
    if (factor >= least_factor) continue;
    match = {kept->plan, std::move(*real), growth, kept->is_exact};
    nearest = kept;
    least_factor = factor;
  }
  if (!match) return std::nullopt;
  plans_.splice(plans_.begin(), plans_, nearest);
  const Plan& plan = *match->plan;
  if (least_factor <= cost::kFarFromSample) return match;
  nearest->cycles_far_away += CyclesOfCall(plan.outline, request) * match->growth;
  const bool may_lack_threads = request.threads > 1 && match->growth > 1;
  const double runs = may_lack_threads ? cost::kRunsPerPlanForThreads : cost::kRunsPerPlanFarAway;
  if (nearest->cycles_far_away < runs * plan.planning_cycles) return match;
  nearest->cycles_far_away = 0;
  return std::nullopt;
}

PlanCache::Match PlanCache::Make(const PlanKey& key, const PlanRequest& request, bool exact) {
  const PlanKey imagined =
      KeyWithOtherSizes(program_, request, key.is_for_any_length(), free_axes_);
  const auto plan = std::make_shared<Plan>();
  Sizes numbers;
  {
    const std::lock_guard lock(mutex_);
    std::vector<const PlanKey*> others;
    if (!exact) others.push_back(&imagined);
    for (const Kept& kept : plans_) {
      if (!exact && kept.key.IsLike(key)) others.push_back(&kept.key);
    }
    numbers = FreeWhatVaries(key, others, plan->sizes);
  }
  const bool is_exact = AreFixed(numbers);
  const PlanSizes sizes = SizesOf(program_, request, numbers);
  if (request.chunk_steps == 0) {
    EstimatePlan(program_, sizes, *plan);
  } else {
    if (trace_)
      plan->blueprint.record = &trace_->AddPlan(inner_loop_, RequestText(sizes), request.threads);
    MakePlan(program_, sizes, *plan);
  }
  plan->sizes.Close();

  const std::lock_guard lock(mutex_);
  plans_.push_front({key, std::move(numbers), request.chunk_steps, plan, plan->Bytes(), is_exact});
  plan_bytes_ += plans_.front().bytes;
  while (plans_.size() > kMaxPlans || (plan_bytes_ > kMaxPlanBytes && plans_.size() > kMinPlans)) {
    for (auto bound = bound_.begin(); bound != bound_.end();) {
      const auto old = bound++;
      if (old->plan->plan == plans_.back().plan) Drop(old);
    }
    plan_bytes_ -= plans_.back().bytes;
    plans_.pop_back();
  }
  return {plan, {}, 1, is_exact};
}

void PlanCache::Drop(std::list<Bound>::iterator old) {
  bound_bytes_ -= old->bytes;
  bound_by_hash_.erase(old->key.hash);
  bound_.erase(old);
}

std::shared_ptr<const BoundPlan> PlanCache::KeepBound(PlanKey key, const Match& match) {
  const auto plan = std::make_shared<const BoundPlan>(Bind(match.plan, match.real, match.growth));
  const size_t bytes = plan->routine.kept_bytes + sizeof(BoundPlan) + 32 * key.numbers.size();
  const double cycles_until_exact = match.is_exact ? INFINITY : CyclesUntilExact(*match.plan);
  const std::lock_guard lock(mutex_);
  if (const auto old = bound_by_hash_.find(key.hash); old != bound_by_hash_.end())
    Drop(old->second);
  bound_.push_front({std::move(key), plan, bytes, cycles_until_exact});
  bound_by_hash_[bound_.front().key.hash] = bound_.begin();
  bound_bytes_ += bytes;
  while (bound_bytes_ > kMaxBoundBytes && bound_.size() > kMinPlans) Drop(std::prev(bound_.end()));
  return plan;
}

std::shared_ptr<const BoundPlan> PlanCache::Find(const PlanRequest& request, bool any_length) {
  PlanKey key(program_, request, any_length);
  bool keeps_coming = false;
  {
    const std::lock_guard lock(mutex_);
    const auto found = bound_by_hash_.find(key.hash);
    if (found != bound_by_hash_.end() && found->second->key == key) {
      bound_.splice(bound_.begin(), bound_, found->second);
      Bound& bound = bound_.front();
      bound.cycles_until_exact -= CyclesOfCall(bound.plan->summary, request);
      if (bound.cycles_until_exact > 0) return bound.plan;
      keeps_coming = true;
    }
  }
  std::optional<Match> match = keeps_coming ? std::nullopt : FindMatch(key, request);
  if (!match) match = Make(key, request, keeps_coming);
  return KeepBound(std::move(key), *match);
}

std::shared_ptr<const BoundPlan> PlanCache::MakeExact(const PlanRequest& request, bool any_length) {
  PlanKey key(program_, request, any_length);
  const Match match = Make(key, request, true);
  return KeepBound(std::move(key), match);
}

std::shared_ptr<const Summary> PlanCache::Estimate(std::span<const Tensor> inputs, int64_t steps,
                                                   int64_t first_step) {
  const std::shared_ptr<const BoundPlan> plan = Find({inputs, steps, 0, 1, first_step}, false);
  return {plan, &plan->summary};
}

void PlanCache::TraceInto(Trace& trace, std::string inner_loop) {
  trace_ = &trace;
  inner_loop_ = std::move(inner_loop);
}

}  // namespace ort_recurrent::program
