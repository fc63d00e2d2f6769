// Makes plans. A plan is a program specialised for a class of sizes, which may have just one
// member. Binding it to the sizes of a call gives the kernel calls to make. Both forms are
// immutable, so concurrent calls share them.
#pragma once

#include "program/lent_caches.h"
#include "program/program.h"
#include "program/run/routine.h"

namespace ort_recurrent::program {

// What a call asks for.
struct PlanRequest {
  std::span<const Tensor> inputs;  // the run-time ones
  int64_t steps;                   // of the whole call
  int64_t chunk_steps;             // 0 asks only for a Summary
  size_t threads;
  int64_t first_step = 0;  // of those that the plan is for
  std::span<const LentPort> lent{};
};

// A request as the planner sees it, with formulas for the sizes that may vary.
struct PlanSizes {
  struct Input {
    Tensor sample;  // of a keyed input, the part that this step sees
    Sizes shape, keyed_values;
  };

  std::vector<Input> inputs;
  Size steps, chunk_steps;
  size_t threads;
  bool is_first_step;
  std::span<const LentPort> lent;
};

// A summary holds what a call must know before it can choose its chunks.
template <class Shape>
struct SummaryOf {
  std::vector<Shape> output_shapes;  // for a concatenated one, of one step's part
  std::vector<Shape> state_shapes;   // after a step
  std::vector<Shape> cache_changes;  // see LentCaches::Changes
  // False if a step changes a state's shape, or is told that it is the first. Then a plan serves
  // for one step only.
  bool is_steady = true;
  // False if some port's strides depend on the number of steps.
  bool fits_any_length = true;
  int64_t best_chunk_steps = 1;
  // Then chunks with a step for each lane are better still; see lanes.h.
  bool gains_from_lanes = false;
  // Rough counts.
  double step_cycles = 0;
  double weight_bytes = 0;
};
using Outline = SummaryOf<Sizes>;
using Summary = SummaryOf<Ints>;

// Its ports are the run-time inputs, the outputs, where each state is carried to, and a bool for
// continue_while.
struct Plan {
  // Roughly what it holds.
  size_t Bytes() const;

  SizeClass sizes;
  Outline outline;
  Blueprint blueprint;
  double planning_cycles = 0;
  double deferred_cycles = 0;  // of a step's work on constants alone, which an exact plan may save
  Size free_elements;          // in all of a step's arrays whose sizes vary
};

struct BoundPlan {
  std::shared_ptr<const Plan> plan;
  Summary summary;
  Routine routine;
};

// Works out the shapes and the rough cost of a step, and the best length of chunk. It leaves no
// tasks, and reads neither `chunk_steps` nor `threads`.
void EstimatePlan(const Program& program, const PlanSizes& request, Plan& plan);

// Runs the passes.
void MakePlan(const Program& program, const PlanSizes& request, Plan& plan);

// `growth` is how many times the sample's work a step has with these sizes.
BoundPlan Bind(std::shared_ptr<const Plan> plan, const RealSizes& real, double growth);

}  // namespace ort_recurrent::program
