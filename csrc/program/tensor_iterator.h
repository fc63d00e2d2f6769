// Implements the TensorIterator op: it holds a program, and the plans that its calls have made.
#pragma once

#include "program/call.h"

namespace ort_recurrent::program {

class TensorIterator {
 public:
  // `constants` has an entry for each input: its value if that never changes, or else absent.
  TensorIterator(const Attributes& attributes, std::span<const Tensor> constants, size_t outputs)
      : program_(attributes, constants, outputs), memory_{PlanCache(program_)} {}

  const Program& program() const { return program_; }
  // The inputs that Run takes, in its order.
  const std::vector<size_t>& run_time_inputs() const { return program_.run_time_inputs; }

  // Runs the program, and overwrites entries of `inputs`. Safe to call from many threads.
  void Run(std::span<Tensor> inputs, Outputs& outputs, ThreadPool* pool,
           Reserve* reserve = nullptr) const;
  // Answers the loans, whose data are among the inputs, and runs only if it takes them all.
  void RunOnLoans(std::span<Tensor> inputs, std::span<const LentPort> ports, std::span<Loan> loans,
                  Outputs& outputs, ThreadPool* pool) const;

  // Lets even the first plan serve other sizes of these axes. Call it before the first run.
  void ExpectToVary(FreeAxes axes) const { memory_.plans.ExpectToVary(std::move(axes)); }
  // Records its plans, and those of its inner loops. Call it before the first run.
  void TraceInto(Trace& trace, const std::string& inner_loop = {}) const;

  size_t ExpectedThreads() const { return memory_.pool_size.Expected(); }
  // Estimates the cycles of a call on one thread, with weights that come from L3.
  double RoughCycles(std::span<const Tensor> inputs) const;

  // A loop inside a program must have results whose shapes depend on no value. CheckNestable throws
  // if that is not so. FixedOutputShapes returns those shapes, and reads no data.
  void CheckNestable() const;
  std::vector<Ints> FixedOutputShapes(std::span<const Tensor> inputs) const;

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
