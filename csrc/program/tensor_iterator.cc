#include "program/tensor_iterator.h"

#include <algorithm>

#include "base/cost.h"
#include "program/call.h"
#include "program/slices.h"

namespace ort_recurrent::program {

void TensorIterator::Run(std::span<Tensor> inputs, Outputs& outputs, ThreadPool* pool,
                         Reserve* reserve) const {
  Call(program_, memory_, inputs, outputs, pool, reserve).Run();
}

void TensorIterator::RunOnLoans(std::span<Tensor> inputs, std::span<const LentPort> ports,
                                std::span<Loan> loans, Outputs& outputs, ThreadPool* pool) const {
  Call(program_, memory_, inputs, outputs, pool).RunOnLoans(ports, loans);
}

double TensorIterator::RoughCycles(std::span<const Tensor> inputs) const {
  const int64_t steps = CountSteps(program_, inputs);
  if (steps == 0) return 0;
  const std::shared_ptr<const Summary> estimate =
      memory_.plans.Estimate(inputs, std::min<int64_t>(steps, 2));
  return double(steps) * estimate->step_cycles +
         estimate->weight_bytes / cost::kBytesPerCycleFromL3;
}

void TensorIterator::TraceInto(Trace& trace, const std::string& inner_loop) const {
  memory_.plans.TraceInto(trace, inner_loop);
  for (const Instruction& instruction : program_.instructions) {
    if (instruction.name != "Loop") continue;
    static_cast<const TensorIterator*>(instruction.packed.get())
        ->TraceInto(trace,
                    Join(inner_loop, inner_loop.empty() ? "r" : " r", instruction.first_result));
  }
}

void TensorIterator::CheckNestable() const {
  for (const InputPort& port : program_.inputs) {
    if (port.is_keyed) Fail("an inner loop has no keyed inputs");
  }
  for (const OutputPort& port : program_.outputs) {
    if (port.type != StorageOf(port.type)) Fail("an inner loop gives only float32 and int64");
    if (port.kind == OutputPort::kConcatenated &&
        (program_.step_count || program_.continue_while)) {
      Fail("an inner loop concatenates outputs only if its sliced inputs alone count its steps");
    }
  }
}

std::shared_ptr<const Summary> TensorIterator::EstimateLastStep(
    std::span<const Tensor> first_inputs, int64_t steps) const {
  std::vector<Tensor> inputs(first_inputs.begin(), first_inputs.end());
  std::shared_ptr<const Summary> estimate = memory_.plans.Estimate(inputs, steps);
  if (!estimate->is_steady && (program_.step_count || program_.continue_while))
    Fail("a state of an inner loop changes its shape, and the data count its steps");
  for (int64_t step = 1; step < steps && !estimate->is_steady; ++step) {
    for (size_t i = 0; i < program_.back_edges.size(); ++i)
      inputs[PlaceOfState(i)].dims = estimate->state_shapes[i];
    estimate = memory_.plans.Estimate(inputs, steps, step);
  }
  return estimate;
}

std::vector<Ints> TensorIterator::FixedOutputShapes(std::span<const Tensor> inputs) const {
  const int64_t steps = program_.step_count ? 2 : CountSteps(program_, inputs);
  std::shared_ptr<const Summary> estimate;
  try {
    estimate = EstimateLastStep(inputs, steps);
  } catch (const std::invalid_argument&) {
    // A body that never runs cannot fail. If it does run, the call reports this.
    const auto is_state = [](const OutputPort& port) { return port.kind == OutputPort::kState; };
    if (!std::ranges::all_of(program_.outputs, is_state)) throw;
  }
  std::vector<Ints> outputs;
  for (size_t i = 0; i < program_.outputs.size(); ++i) {
    const OutputPort& port = program_.outputs[i];
    if (port.kind == OutputPort::kState && (!estimate || steps == 0)) {
      const Dims first = inputs[PlaceOfState(port.source)].dims;
      outputs.emplace_back(first.begin(), first.end());
      continue;
    }
    const Ints& shape = estimate->output_shapes[i];
    outputs.push_back(port.kind == OutputPort::kConcatenated ? ConcatenatedShape(port, shape, steps)
                                                             : shape);
  }
  return outputs;
}

}  // namespace ort_recurrent::program
