#include "program/call.h"

#include <algorithm>
#include <cstring>

#include "program/run/kernel_makers.h"
#include "program/slices.h"

namespace ort_recurrent::program {
namespace {

size_t BytesOf(const Tensor& tensor) { return size_t(CountOf(tensor.dims)) * SizeOf(tensor.type); }

uintptr_t AddressOf(const void* data) { return reinterpret_cast<uintptr_t>(data); }

}  // namespace

Call::Call(const Program& program, CallMemory& memory, std::span<Tensor> inputs, Outputs& outputs,
           ThreadPool* pool)
    : program_(program),
      memory_(memory),
      inputs_(inputs),
      outputs_(outputs),
      pool_(pool),
      threads_(pool ? memory.pool_size.Expected() : 1),
      steps_(CountSteps(program, inputs)),
      output_data_(program.outputs.size()) {}

void Call::Run() {
  if (steps_ == 0) return RunNoSteps();
  if (steps_ == 1) return RunRound(PlanFor(1, false), 1, 1);
  while (done_ < steps_) {
    const std::shared_ptr<const Plan> sketch = PlanFor(0, true);
    const Outline& outline = sketch->outline;
    const size_t left =
        outline.is_steady ? size_t(StepsWithSameKeys(program_, inputs_, done_, steps_)) : 1;
    const size_t chunk_steps = CeilDiv(left, CeilDiv(left, size_t(outline.best_chunk_steps)));
    RunRound(PlanFor(int64_t(chunk_steps), outline.fits_any_length), int64_t(chunk_steps),
             int64_t(left / chunk_steps));
  }
}

std::shared_ptr<const Plan> Call::PlanFor(int64_t chunk_steps, bool any_length) const {
  // Before an exit, the count is only a bound, and may be vast.
  const int64_t steps = program_.continue_while ? std::min<int64_t>(steps_, 2) : steps_;
  return memory_.plans.Find({inputs_, steps, chunk_steps, threads_, done_}, any_length);
}

Tensor& Call::StateOf(size_t back_edge) const {
  return inputs_[program_.inputs[program_.back_edges[back_edge].input].place];
}

void Call::Allocate(size_t output, Dims shape) {
  const DataType type = program_.outputs[output].type;
  output_data_[output] = outputs_.Allocate(output, type, shape);
  // A host may bind an output to an input's memory, and we write long before we are done reading.
  const uintptr_t start = AddressOf(output_data_[output]), bytes = BytesOf({type, nullptr, shape});
  for (Tensor& input : inputs_) {
    const uintptr_t own = AddressOf(input.data);
    if (own >= start ? own - start >= bytes : start - own >= BytesOf(input)) continue;
    const std::byte* data = static_cast<const std::byte*>(input.data);
    input.data = saved_inputs_.emplace_back(data, data + BytesOf(input)).data();
  }
}

void Call::AllocateConcatenated(const Outline& outline) {
  for (size_t i = 0; i < program_.outputs.size(); ++i) {
    if (!IsConcatenated(i)) continue;
    const Ints& part = outline.output_shapes[i];
    if (previous_ && part != previous_->outline.output_shapes[i]) {
      Fail("the parts of output ", i, " change their shape at step ", done_);
    }
    if (!previous_ && !program_.continue_while)
      Allocate(i, ConcatenatedShape(program_.outputs[i], part, steps_));
  }
}

void Call::AllocateFinal(const Outline& outline) {
  for (size_t i = 0; i < program_.outputs.size(); ++i) {
    if (!IsConcatenated(i)) Allocate(i, outline.output_shapes[i]);
  }
}

void Call::GrowHeldOutputs(const Outline& outline) {
  held_steps_ = std::max<int64_t>(2 * held_steps_, 1);
  held_.resize(program_.outputs.size());
  for (size_t i = 0; i < held_.size(); ++i) {
    if (!IsConcatenated(i)) continue;
    held_[i].resize(
        CheckedProduct(BytesOf({program_.outputs[i].type, nullptr, outline.output_shapes[i]}),
                       size_t(held_steps_)));
    output_data_[i] = held_[i].data();
  }
}

void Call::ReleaseHeldOutputs(const Outline& outline) {
  for (size_t i = 0; i < held_.size(); ++i) {
    if (!IsConcatenated(i)) continue;
    const OutputPort& port = program_.outputs[i];
    const Ints shape = ConcatenatedShape(port, outline.output_shapes[i], steps_);
    void* const data = outputs_.Allocate(i, port.type, shape);
    if (CountOf(shape)) std::memcpy(data, held_[i].data(), BytesOf({port.type, nullptr, shape}));
  }
}

void Call::BindPorts(const Outline& outline, Frame& frame) {
  const size_t first_output = kFirstPort + inputs_.size(), outputs = program_.outputs.size();
  for (size_t i = 0; i < inputs_.size(); ++i)
    frame.bases[kFirstPort + i] = AddressOf(inputs_[i].data);
  for (size_t i = 0; i < outputs; ++i) frame.bases[first_output + i] = AddressOf(output_data_[i]);
  frame.bases[first_output + outputs + program_.back_edges.size()] = AddressOf(&goes_on_);

  moving_.clear();
  const auto add = [&](size_t slot, const Slices& slices, DataType type) {
    moving_.push_back({slot, frame.bases[slot] + uintptr_t(slices.offset) * SizeOf(type),
                       uintptr_t(slices.stride) * SizeOf(type)});
  };
  for (const SlicedInput& port : program_.sliced) {
    const size_t place = program_.inputs[port.input].place;
    add(kFirstPort + place, SlicesOf(port, inputs_[place].dims), inputs_[place].type);
  }
  for (size_t i = 0; i < outputs; ++i) {
    if (!IsConcatenated(i)) continue;
    const OutputPort& port = program_.outputs[i];
    add(first_output + i,
        SlicesOf(port, outline.output_shapes[i], program_.continue_while ? held_steps_ : steps_),
        port.type);
  }
}

void Call::MoveTo(int64_t step, Frame& frame) const {
  for (const MovingPort& port : moving_)
    frame.bases[port.slot] = port.start + uintptr_t(step) * port.stride;
}

// The states become the next round's inputs.
void Call::Carry(const Plan& plan, Frame& frame) {
  carried_.resize(program_.back_edges.size());
  for (size_t i = 0; i < carried_.size(); ++i) {
    Tensor& state = StateOf(i);
    state = {StorageOf(program_.inputs[program_.back_edges[i].input].type), nullptr,
             plan.outline.state_shapes[i]};
    carried_[i].resize(BytesOf(state));
    state.data = carried_[i].data();
    frame.bases[kFirstPort + inputs_.size() + program_.outputs.size() + i] = AddressOf(state.data);
  }
  RunSteps(plan.routine.stages[size_t(Stage::kCarry)], frame);
}

void Call::RunRound(std::shared_ptr<const Plan> plan, int64_t chunk_steps, int64_t chunks) {
  const Outline& outline = plan->outline;
  const Routine& routine = plan->routine;
  const bool runs_once = steps_ == 1;  // then every output is computed in its place
  AllocateConcatenated(outline);
  if (runs_once) AllocateFinal(outline);
  const Scratch scratch(routine.ScratchBytes());
  Frame frame = routine.Begin(scratch.data(), pool_, &memory_.pool_size,
                              memory_.start_backwards.load(std::memory_order_relaxed));
  BindPorts(outline, frame);
  RunSteps(routine.stages[size_t(Stage::kFirst)], frame);
  for (int64_t chunk = 0; chunk < chunks && goes_on_; ++chunk, done_ += chunk_steps) {
    if (program_.continue_while && done_ == held_steps_) {
      GrowHeldOutputs(outline);
      BindPorts(outline, frame);
    }
    MoveTo(done_, frame);
    if (chunk > 0) routine.RewindDelayLines(frame);
    const bool backwards = frame.backwards;
    RunSteps(routine.stages[size_t(Stage::kChunk)], frame);
    frame.backwards = !backwards;
  }
  memory_.start_backwards.store(frame.backwards, std::memory_order_relaxed);
  if (!goes_on_) steps_ = done_;
  if (done_ < steps_) {
    Carry(*plan, frame);
    previous_ = std::move(plan);
    return;
  }
  if (!runs_once) {
    AllocateFinal(outline);
    BindPorts(outline, frame);
    MoveTo(done_ - chunk_steps, frame);
    RunSteps(routine.stages[size_t(Stage::kLast)], frame);
  }
  ReleaseHeldOutputs(outline);
}

void Call::RunNoSteps() {
  std::shared_ptr<const Plan> sketch;
  try {
    sketch = PlanFor(0, false);
  } catch (const std::invalid_argument&) {
    // A body that never runs cannot fail.
  }
  for (size_t i = 0; i < program_.outputs.size(); ++i) {
    const OutputPort& port = program_.outputs[i];
    if (port.kind == OutputPort::kLast) Fail("output ", i, " has no last step to come from");
    if (port.kind == OutputPort::kConcatenated) {
      Allocate(i, sketch ? ConcatenatedShape(port, sketch->outline.output_shapes[i], 0)
                         : port.empty_shape);
      continue;
    }
    const Tensor& state = StateOf(port.source);
    if (!IsProgramType(state.type)) Fail("a state cannot be ", ToString(state.type));
    Allocate(i, state.dims);
    ConvertValues(state, port.type, output_data_[i]);
  }
}

}  // namespace ort_recurrent::program
