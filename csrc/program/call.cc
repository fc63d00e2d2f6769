#include "program/call.h"

#include <algorithm>
#include <cstring>

#include "program/run/kernel_makers.h"
#include "program/run/turns.h"
#include "program/slices.h"

namespace ort_recurrent::program {
namespace {

// A worker that takes whole chunks reads all of the weights, which needs this many steps to repay.
constexpr int64_t kStepsPerWorker = 16;
// It must also be worth several times what waking it costs.
constexpr double kCyclesPerWorker = 30000;
// A step as long as this has work for many threads within it.
constexpr double kCyclesOfLongStep = 500000;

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
    const std::shared_ptr<const Outline> estimate =
        memory_.plans.Estimate(inputs_, PlannedSteps(), done_, true);
    const Outline& outline = *estimate;
    const size_t left =
        outline.is_steady ? size_t(StepsWithSameKeys(program_, inputs_, done_, steps_)) : 1;
    const size_t chunks = CeilDiv(left, size_t(outline.best_chunk_steps));
    if (const size_t wanted = WorkersForChunks(outline, left); wanted > 1) {
      ShareRound(outline, left, chunks, wanted);
      continue;
    }
    const size_t chunk_steps = CeilDiv(left, chunks);
    RunRound(PlanFor(int64_t(chunk_steps), outline.fits_any_length), int64_t(chunk_steps),
             int64_t(left / chunk_steps));
  }
}

size_t Call::WorkersForChunks(const Outline& outline, size_t steps) const {
  if (!pool_ || !program_.back_edges.empty() || program_.continue_while) return 1;
  for (size_t i = 0; i < program_.outputs.size(); ++i) {
    if (!IsConcatenated(i)) return 1;
  }
  const double most = double(steps / size_t(std::min(outline.best_chunk_steps, kStepsPerWorker)));
  const double worth = double(steps) * outline.step_cycles / kCyclesPerWorker;
  const size_t wanted = size_t(std::min({most, worth, double(MostWorkers())}));
  return wanted < threads_ && outline.step_cycles > kCyclesOfLongStep ? 1 : wanted;
}

void Call::ShareRound(const Outline& outline, size_t steps, size_t chunks, size_t wanted) {
  const size_t workers = std::min(wanted, threads_);
  // Rounding down keeps what is left over small, since the workers may not share that.
  const size_t chunk_steps =
      workers == 1 ? CeilDiv(steps, chunks) : std::max<size_t>(1, steps / RoundUp(chunks, workers));
  std::shared_ptr<const Plan> plan = memory_.plans.Find(
      {inputs_, steps_, int64_t(chunk_steps), 1, done_}, outline.fits_any_length);
  const Routine& routine = plan->routine;
  AllocateConcatenated(plan->outline);
  FindMovingPorts(plan->outline);
  Turns turns(int64_t(steps / chunk_steps), workers);
  turns.Share(pool_, &memory_.pool_size, wanted, [&](size_t worker) {
    const Scratch scratch(routine.ScratchBytes());
    Frame frame = routine.Begin(scratch.data(), nullptr, nullptr, false);
    BindPorts(frame);
    RunSteps(routine.stages[size_t(Stage::kFirst)], frame);
    turns.Take(worker, [&](int64_t chunk) {
      RunChunk(routine, done_ + chunk * int64_t(chunk_steps), frame);
    });
  });
  done_ += int64_t(steps / chunk_steps * chunk_steps);
  previous_ = std::move(plan);
}

// Before an exit, the count is only a bound, and may be vast.
int64_t Call::PlannedSteps() const {
  return program_.continue_while ? std::min<int64_t>(steps_, 2) : steps_;
}

std::shared_ptr<const Plan> Call::PlanFor(int64_t chunk_steps, bool any_length) const {
  return memory_.plans.Find({inputs_, PlannedSteps(), chunk_steps, threads_, done_}, any_length);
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
    const Buffer& saved = saved_inputs_.emplace_back(BytesOf(input));
    if (saved.size()) std::memcpy(saved.data(), input.data, saved.size());
    input.data = saved.data();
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
    const size_t each = BytesOf({program_.outputs[i].type, nullptr, outline.output_shapes[i]});
    Buffer larger(CheckedProduct(each, size_t(held_steps_)));
    if (held_[i].size()) std::memcpy(larger.data(), held_[i].data(), held_[i].size());
    held_[i] = std::move(larger);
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

void Call::BindPorts(Frame& frame) {
  const size_t first_output = kFirstPort + inputs_.size(), outputs = program_.outputs.size();
  for (size_t i = 0; i < inputs_.size(); ++i)
    frame.bases[kFirstPort + i] = AddressOf(inputs_[i].data);
  for (size_t i = 0; i < outputs; ++i) frame.bases[first_output + i] = AddressOf(output_data_[i]);
  frame.bases[first_output + outputs + program_.back_edges.size()] = AddressOf(&goes_on_);
}

void Call::FindMovingPorts(const Outline& outline) {
  moving_.clear();
  const auto add = [&](size_t port, const void* data, const Slices& slices, DataType type) {
    moving_.push_back({kFirstPort + port, AddressOf(data) + uintptr_t(slices.offset) * SizeOf(type),
                       uintptr_t(slices.stride) * SizeOf(type)});
  };
  for (const SlicedInput& port : program_.sliced) {
    const size_t place = program_.inputs[port.input].place;
    add(place, inputs_[place].data, SlicesOf(port, inputs_[place].dims), inputs_[place].type);
  }
  for (size_t i = 0; i < program_.outputs.size(); ++i) {
    if (!IsConcatenated(i)) continue;
    const OutputPort& port = program_.outputs[i];
    add(inputs_.size() + i, output_data_[i],
        SlicesOf(port, outline.output_shapes[i], program_.continue_while ? held_steps_ : steps_),
        port.type);
  }
}

void Call::MoveTo(int64_t step, Frame& frame) const {
  for (const MovingPort& port : moving_)
    frame.bases[port.slot] = port.start + uintptr_t(step) * port.stride;
}

void Call::RunChunk(const Routine& routine, int64_t first_step, Frame& frame) const {
  MoveTo(first_step, frame);
  const bool backwards = frame.backwards;
  RunSteps(routine.stages[size_t(Stage::kChunk)], frame);
  frame.backwards = !backwards;
}

// The states become the next round's inputs.
void Call::Carry(const Plan& plan, Frame& frame) {
  carried_.resize(program_.back_edges.size());
  for (size_t i = 0; i < carried_.size(); ++i) {
    Tensor& state = StateOf(i);
    state = {StorageOf(program_.inputs[program_.back_edges[i].input].type), nullptr,
             plan.outline.state_shapes[i]};
    carried_[i] = Buffer(BytesOf(state));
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
  BindPorts(frame);
  FindMovingPorts(outline);
  RunSteps(routine.stages[size_t(Stage::kFirst)], frame);
  for (int64_t chunk = 0; chunk < chunks && goes_on_; ++chunk, done_ += chunk_steps) {
    if (program_.continue_while && done_ == held_steps_) {
      GrowHeldOutputs(outline);
      FindMovingPorts(outline);
    }
    if (chunk > 0) routine.RewindDelayLines(frame);
    RunChunk(routine, done_, frame);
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
    BindPorts(frame);
    FindMovingPorts(outline);
    MoveTo(done_ - chunk_steps, frame);
    RunSteps(routine.stages[size_t(Stage::kLast)], frame);
  }
  ReleaseHeldOutputs(outline);
}

void Call::RunNoSteps() {
  std::shared_ptr<const Outline> estimate;
  try {
    estimate = memory_.plans.Estimate(inputs_, 0);
  } catch (const std::invalid_argument&) {
    // A body that never runs cannot fail.
  }
  for (size_t i = 0; i < program_.outputs.size(); ++i) {
    const OutputPort& port = program_.outputs[i];
    if (port.kind == OutputPort::kLast) Fail("output ", i, " has no last step to come from");
    if (port.kind == OutputPort::kConcatenated) {
      Allocate(
          i, estimate ? ConcatenatedShape(port, estimate->output_shapes[i], 0) : port.empty_shape);
      continue;
    }
    const Tensor& state = StateOf(port.source);
    if (!IsProgramType(state.type)) Fail("a state cannot be ", ToString(state.type));
    Allocate(i, state.dims);
    ConvertValues(state, port.type, output_data_[i]);
  }
}

}  // namespace ort_recurrent::program
