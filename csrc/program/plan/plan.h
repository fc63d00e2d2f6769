// Makes plans. A plan is a program specialised for one set of shapes and one length of chunk. It is
// immutable, so concurrent calls share it.
#pragma once

#include "program/program.h"
#include "program/run/routine.h"

namespace ort_recurrent::program {

struct PlanRequest {
  std::span<const Tensor> inputs;  // the run-time ones
  int64_t steps;                   // of the whole call
  int64_t chunk_steps;
  size_t threads;
  int64_t first_step = 0;  // of those that the plan is for
};

// A summary holds what a call must know before it can choose its chunks.
struct Summary {
  std::vector<Ints> output_shapes;  // for a concatenated one, of one step's part
  std::vector<Ints> state_shapes;   // after a step
  // False if a step changes a state's shape, or is told that it is the first. Then a plan serves
  // for one step only.
  bool is_steady = true;
  // False if some port's strides depend on the number of steps.
  bool fits_any_length = true;
  int64_t best_chunk_steps = 1;
  // Rough counts, which only EstimatePlan gives.
  double step_cycles = 0;
  double weight_bytes = 0;
};

// A plan's ports are the run-time inputs, the outputs, where each state is carried to, and a bool
// for continue_while.
struct Plan {
  Summary summary;
  Routine routine;
};

// Works out the shapes and the rough cost of a step, and the best length of chunk. It reads neither
// `chunk_steps` nor `threads`.
Summary EstimatePlan(const Program& program, const PlanRequest& request);

// Runs the passes. `record` may be null. If not, it must outlive the plan, whose tasks add their
// times to it.
Plan MakePlan(const Program& program, const PlanRequest& request, PlanRecord* record);

}  // namespace ort_recurrent::program
