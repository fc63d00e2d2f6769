// Runs one call of a program, in one or more rounds. A round runs one plan over chunks of equal
// length. A further round takes the steps that are left over, or follows a step that changed a
// state's shape or a keyed input (one whose values the plan is specialised on).
#pragma once

#include "program/reserve.h"

namespace ort_recurrent::program {

// The calls of a node share this.
struct CallMemory {
  PlanCache plans;
  PoolSize pool_size{};
  std::atomic<bool> start_backwards{false};
};

class Call {
 public:
  // `inputs` are the run-time ones. It overwrites entries of them.
  Call(const Program& program, CallMemory& memory, std::span<Tensor> inputs, Outputs& outputs,
       ThreadPool* pool, Reserve* reserve = nullptr);

  void Run();
  void RunOnLoans(std::span<const LentPort> ports, std::span<Loan> loans);

 private:
  // A port whose address advances with the steps. All sizes are in bytes.
  struct MovingPort {
    size_t slot;
    uintptr_t start, stride;
  };

  int64_t PlannedSteps() const;
  std::shared_ptr<const BoundPlan> Find(const PlanRequest& request, bool any_length) const;
  std::shared_ptr<const BoundPlan> PlanFor(int64_t chunk_steps, bool any_length) const;
  Tensor& StateOf(size_t back_edge) const;
  bool IsConcatenated(size_t output) const {
    return program_.outputs[output].kind == OutputPort::kConcatenated;
  }

  void Allocate(size_t output, Dims shape);
  void AllocateConcatenated(const Summary& summary);
  void AllocateFinal(const Summary& summary);
  void GrowHeldOutputs(const Summary& summary);
  void ReleaseHeldOutputs(const Summary& summary);

  void BindPorts(RunContext& context);
  void FindMovingPorts(const Summary& summary);
  void MoveTo(int64_t step, RunContext& context) const;
  void RunChunk(const Routine& routine, int64_t first_step, RunContext& context) const;
  void Carry(const BoundPlan& plan, RunContext& context);
  void RunRound(std::shared_ptr<const BoundPlan> plan, int64_t chunk_steps, int64_t chunks);
  // Steps that carry no state can run in any order, so each worker may take whole chunks. These
  // say how many workers that is worth, and run such a round.
  size_t WorkersForChunks(const Summary& summary, size_t steps) const;
  void ShareRound(const Summary& summary, size_t steps, size_t chunks, size_t wanted);
  void RunNoSteps();

  const Program& program_;
  CallMemory& memory_;
  const std::span<Tensor> inputs_;
  Outputs& outputs_;
  ThreadPool* const pool_;
  Reserve* const reserve_;
  const size_t threads_;
  std::span<const LentPort> lent_;
  std::span<const Loan> loans_;

  int64_t steps_;  // an exit lowers it
  int64_t done_ = 0;
  uint8_t goes_on_ = 1;
  std::pmr::vector<void*> output_data_;
  std::pmr::vector<MovingPort> moving_{MemoryOf(reserve_)};
  std::shared_ptr<const BoundPlan> previous_;  // it owns the shapes of the carried states
  std::pmr::vector<Buffer> carried_{MemoryOf(reserve_)}, saved_inputs_{MemoryOf(reserve_)};
  // With an exit, concatenated outputs wait here until their length is known.
  std::pmr::vector<Buffer> held_{MemoryOf(reserve_)};
  int64_t held_steps_ = 0;  // that there is room for
};

}  // namespace ort_recurrent::program
