// The TensorIterator op: a program, and what its calls remember.
#pragma once

#include "program/call.h"

namespace ort_recurrent::program {

class TensorIterator {
 public:
  // `constants` has an entry for each input: its value if that never changes, or else absent.
  TensorIterator(const Attributes& attributes, std::span<const Tensor> constants, size_t outputs)
      : program_(attributes, constants, outputs), memory_{PlanCache(program_)} {}

  // The inputs that Run takes, in its order.
  const std::vector<size_t>& run_time_inputs() const { return program_.run_time_inputs; }

  // Safe to call from many threads. Overwrites entries of `inputs`.
  void Run(std::span<Tensor> inputs, Outputs& outputs, ThreadPool* pool) const;

  // Records its plans, and those of its inner loops. Call it before the first run.
  void TraceInto(Trace& trace, const std::string& inner_loop = {}) const;

  // For a call on one thread, with weights that come from L3.
  double RoughCycles(std::span<const Tensor> inputs) const;

  // For a loop inside a program, whose results must have shapes that no value decides. The first
  // throws if that is not so. The second needs no data.
  void CheckNestable() const;
  std::vector<std::pair<DataType, Ints>> FixedOutputs(std::span<const Tensor> inputs) const;

 private:
  size_t PlaceOfState(size_t back_edge) const {
    return program_.inputs[program_.back_edges[back_edge].input].place;
  }
  std::shared_ptr<const Summary> EstimateLastStep(std::span<const Tensor> first_inputs,
                                                  int64_t steps) const;

  Program program_;
  mutable CallMemory memory_;
};

}  // namespace ort_recurrent::program
