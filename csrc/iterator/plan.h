// A program worked out for one set of input shapes: its tasks, its arena and its ports' strides.
// Immutable, and shared by concurrent calls.
#pragma once

#include "iterator/builder.h"
#include "iterator/program.h"

namespace ort_recurrent::iterator {

// Inputs of these types become float32 on their way in.
constexpr bool IsConverted(DataType type) {
  return type == DataType::kInt32 || type == DataType::kInt64 || type == DataType::kBool;
}

// What a plan depends on.
struct PlanRequest {
  std::span<const Tensor> inputs;
  const std::vector<bool>& has_slack;  // by input
  size_t threads;
};

struct Plan {
  // Where step k of an input or output starts: offset + k * stride elements in.
  struct Port {
    int64_t offset = 0;
    int64_t stride = 0;
  };

  struct State {
    Address address;  // of its contiguous values after any step
    Ints shape;
  };

  int64_t steps = 1;
  int64_t chunk_steps = 1;
  // False if a step changes a state's shape. Then the plan serves for one step only.
  bool is_steady = true;
  size_t arena_bytes = 0;
  std::array<std::vector<Task>, 3> tasks;  // by stage
  std::vector<Task> last_tasks;            // write the last-value outputs
  std::vector<Port> ports;                 // inputs, then outputs
  // By input: where in the arena one that is not float32 is converted to.
  std::vector<Address> converted;
  std::vector<State> states;        // by back edge
  std::vector<Ints> output_shapes;  // except for states
};

Plan MakePlan(const Program& program, const PlanRequest& request, PoolSize& pool_size);

}  // namespace ort_recurrent::iterator
