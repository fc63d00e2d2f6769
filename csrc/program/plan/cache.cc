#include "program/plan/cache.h"

#include <algorithm>
#include <cstring>
#include <string_view>

#include "program/plan/print.h"
#include "program/slices.h"

namespace ort_recurrent::program {
namespace {

// A plan for each length of chunk, twice over.
constexpr size_t kMaxPlans = 256;
constexpr size_t kMaxBytes = size_t{32} << 20;
// However large they are: a summary, a plan and the plan for the last chunk.
constexpr size_t kMinPlans = 3;

}  // namespace

Ints PlanCache::KeyOf(const PlanRequest& request, bool any_length) const {
  Ints key;
  key.reserve(64);
  key.insert(key.end(),
             {int64_t(request.threads), request.chunk_steps, any_length ? -1 : request.steps,
              program_.tests_first_step && request.first_step == 0});
  for (size_t place = 0; place < request.inputs.size(); ++place) {
    const Tensor& tensor = request.inputs[place];
    const size_t input = program_.run_time_inputs[place];
    key.insert(key.end(), {int64_t(tensor.type), int64_t(tensor.dims.size())});
    key.insert(key.end(), tensor.dims.begin(), tensor.dims.end());
    for (const SlicedInput& port : program_.sliced) {
      if (any_length && port.input == input)
        key[key.size() - tensor.dims.size() + AxisOf(tensor.dims, port.axis)] = -1;
    }
    if (!program_.inputs[input].is_keyed) continue;
    const Tensor values = KeyIn(program_, input, tensor, request.first_step);
    const size_t count = size_t(CountOf(values.dims));
    key.resize(key.size() + count);
    if (count) std::memcpy(&key[key.size() - count], values.data, count * SizeOf(values.type));
  }
  return key;
}

template <class Make>
std::shared_ptr<const Plan> PlanCache::Cached(const PlanRequest& request, bool any_length,
                                              Make make) {
  Ints key = KeyOf(request, any_length);
  const size_t hash = std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(key.data()), key.size() * sizeof(int64_t)});
  {
    const std::lock_guard lock(mutex_);
    for (Entry& entry : entries_) {
      if (entry.hash != hash || entry.key != key) continue;
      entry.last_use = ++uses_;
      return entry.plan;
    }
  }
  const auto plan = std::make_shared<const Plan>(make());
  const std::lock_guard lock(mutex_);
  entries_.push_back({hash, ++uses_, std::move(key), plan});
  bytes_ += plan->routine.kept_bytes;
  while (entries_.size() > kMaxPlans || (bytes_ > kMaxBytes && entries_.size() > kMinPlans)) {
    const auto oldest = std::ranges::min_element(entries_, {}, &Entry::last_use);
    bytes_ -= oldest->plan->routine.kept_bytes;
    entries_.erase(oldest);
  }
  return plan;
}

std::shared_ptr<const Plan> PlanCache::Find(const PlanRequest& request, bool any_length) {
  return Cached(request, any_length, [&] {
    PlanRecord* const record =
        trace_ ? &trace_->AddPlan(inner_loop_, RequestText(request), request.threads) : nullptr;
    return MakePlan(program_, request, record);
  });
}

std::shared_ptr<const Summary> PlanCache::Estimate(std::span<const Tensor> inputs, int64_t steps,
                                                   int64_t first_step, bool any_length) {
  // No real plan has chunks of no steps, so the keys differ.
  const PlanRequest request{inputs, steps, 0, 1, first_step};
  const std::shared_ptr<const Plan> plan =
      Cached(request, any_length, [&] { return Plan{EstimatePlan(program_, request), {}}; });
  return {plan, &plan->summary};
}

void PlanCache::TraceInto(Trace& trace, std::string inner_loop) {
  trace_ = &trace;
  inner_loop_ = std::move(inner_loop);
}

}  // namespace ort_recurrent::program
