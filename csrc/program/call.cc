#include "program/call.h"

#include <algorithm>
#include <cstring>

#include "base/cost.h"
#include "program/run/kernel_makers.h"
#include "program/run/shared_iterations.h"
#include "program/slices.h"

namespace ort_recurrent::program {
namespace {

size_t BytesOf(const Tensor& tensor) { return size_t(CountOf(tensor.dims)) * SizeOf(tensor.type); }

uintptr_t AddressOf(const void* data) { return reinterpret_cast<uintptr_t>(data); }

bool FillsLanes(const Summary& summary, size_t steps) {
  return summary.gains_from_lanes && int64_t(steps) >= Lanes();
}

CallShape WholeShape(const OutputPort& port, const Ints& part, int64_t steps) {
  return ConcatenatedShape(port, CallShape(part.begin(), part.end()), steps);
}

}  // namespace

Call::Call(const Program& program, CallMemory& memory, std::span<Tensor> inputs, Outputs& outputs,
           ThreadPool* pool, Reserve* reserve)
    : program_(program),
      memory_(memory),
      inputs_(inputs),
      outputs_(outputs),
      pool_(pool),
      reserve_(reserve),
      threads_(pool ? memory.pool_size.Counted(*pool) : 1),
      steps_(CountSteps(program, inputs)),
      output_data_(program.outputs.size(), nullptr, MemoryOf(reserve)) {}

void Call::Run() {
  if (steps_ == 0) return RunNoSteps();
  if (steps_ == 1) return RunRound(PlanFor(1, false), 1, 1);
  while (done_ < steps_) {
    const std::shared_ptr<const BoundPlan> estimate =
        Find({inputs_, PlannedSteps(), 0, 1, done_}, true);
    const Summary& summary = estimate->summary;
    const size_t left =
        summary.is_steady ? size_t(StepsWithSameKeys(program_, inputs_, done_, steps_)) : 1;
    const size_t chunks = CeilDiv(left, size_t(summary.best_chunk_steps));
    if (const size_t wanted = WorkersForChunks(summary, left); wanted > 1) {
      ShareRound(summary, left, chunks, wanted);
      continue;
    }
    const size_t chunk_steps = FillsLanes(summary, left) ? size_t(Lanes()) : CeilDiv(left, chunks);
    RunRound(PlanFor(int64_t(chunk_steps), summary.fits_any_length), int64_t(chunk_steps),
             int64_t(left / chunk_steps));
  }
}

void Call::RunOnLoans(std::span<const LentPort> ports, std::span<Loan> loans) {
  for (Loan& loan : loans) loan.answer = Loan::kRefused;
  if (steps_ != 1) return;
  lent_ = ports;
  loans_ = loans;
  std::shared_ptr<const BoundPlan> plan = PlanFor(1, false);
  for (size_t i = 0; i < loans.size(); ++i) {
    const Ints& change = plan->summary.cache_changes[i];
    if (change.empty()) continue;
    Loan& loan = loans[i];
    loan.dropped = change[0];
    loan.length = change[1];
    loan.reach = change[2];
    loan.answer = loan.reach > loan.room ? Loan::kTooShort : Loan::kTaken;
  }
  if (std::ranges::count(loans, Loan::kTaken, &Loan::answer) == std::ssize(loans))
    RunRound(std::move(plan), 1, 1);
}

size_t Call::WorkersForChunks(const Summary& summary, size_t steps) const {
  if (!pool_ || !program_.back_edges.empty() || program_.continue_while) return 1;
  for (size_t i = 0; i < program_.outputs.size(); ++i) {
    if (!IsConcatenated(i)) return 1;
  }
  const double most =
      double(steps / size_t(std::min(summary.best_chunk_steps, cost::kStepsPerChunkWorker)));
  const double worth = double(steps) * summary.step_cycles / cost::kCyclesPerChunkWorker;
  const size_t wanted = size_t(std::min({most, worth, double(MostWorkers())}));
  return wanted < threads_ && summary.step_cycles > cost::kCyclesOfLongStep ? 1 : wanted;
}

void Call::ShareRound(const Summary& summary, size_t steps, size_t chunks, size_t wanted) {
  const size_t workers = std::min(wanted, threads_);
  // Rounding down keeps what is left over small, since the workers may not share that.
  size_t chunk_steps =
      workers == 1 ? CeilDiv(steps, chunks) : std::max<size_t>(1, steps / RoundUp(chunks, workers));
  if (FillsLanes(summary, steps / workers)) chunk_steps = size_t(Lanes());
  std::shared_ptr<const BoundPlan> plan =
      Find({inputs_, steps_, int64_t(chunk_steps), 1, done_}, summary.fits_any_length);
  const Routine& routine = plan->routine;
  AllocateConcatenated(plan->summary);
  FindMovingPorts(plan->summary);
  SharedIterations iterations(int64_t(steps / chunk_steps), workers);
  iterations.Share(pool_, &memory_.pool_size, wanted, [&](size_t worker) {
    const Scratch scratch(routine.ScratchBytes());
    RunContext context = routine.Begin(scratch.data(), nullptr, nullptr, false);
    BindPorts(context);
    RunCalls(routine.stages[size_t(Stage::kFirst)], context);
    iterations.Take(worker, [&](int64_t chunk) {
      RunChunk(routine, done_ + chunk * int64_t(chunk_steps), context);
    });
  });
  done_ += int64_t(steps / chunk_steps * chunk_steps);
  previous_ = std::move(plan);
}

// Before an exit, the count is only a bound, and may be vast.
int64_t Call::PlannedSteps() const {
  return program_.continue_while ? std::min<int64_t>(steps_, 2) : steps_;
}

std::shared_ptr<const BoundPlan> Call::Find(const PlanRequest& request, bool any_length) const {
  if (reserve_) return reserve_->Find(memory_.plans, request, any_length);
  return memory_.plans.Find(request, any_length);
}

std::shared_ptr<const BoundPlan> Call::PlanFor(int64_t chunk_steps, bool any_length) const {
  return Find({inputs_, PlannedSteps(), chunk_steps, threads_, done_, lent_}, any_length);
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
    const Buffer& saved = saved_inputs_.emplace_back(BytesOf(input), reserve_);
    if (saved.size()) std::memcpy(saved.data(), input.data, saved.size());
    input.data = saved.data();
  }
}

void Call::AllocateConcatenated(const Summary& summary) {
  for (size_t i = 0; i < program_.outputs.size(); ++i) {
    if (!IsConcatenated(i)) continue;
    const Ints& part = summary.output_shapes[i];
    if (previous_ && part != previous_->summary.output_shapes[i]) {
      Fail("the parts of output ", i, " change their shape at step ", done_);
    }
    if (!previous_ && !program_.continue_while)
      Allocate(i, WholeShape(program_.outputs[i], part, steps_));
  }
}

void Call::AllocateFinal(const Summary& summary) {
  for (size_t i = 0; i < program_.outputs.size(); ++i) {
    const bool is_lent = std::ranges::count(lent_, i, &LentPort::output) > 0;
    if (!IsConcatenated(i) && !is_lent) Allocate(i, summary.output_shapes[i]);
  }
}

void Call::GrowHeldOutputs(const Summary& summary) {
  held_steps_ = std::max<int64_t>(2 * held_steps_, 1);
  held_.resize(program_.outputs.size());
  for (size_t i = 0; i < held_.size(); ++i) {
    if (!IsConcatenated(i)) continue;
    const size_t each = BytesOf({program_.outputs[i].type, nullptr, summary.output_shapes[i]});
    Buffer larger(CheckedProduct(each, size_t(held_steps_)), reserve_);
    if (held_[i].size()) std::memcpy(larger.data(), held_[i].data(), held_[i].size());
    held_[i] = std::move(larger);
    output_data_[i] = held_[i].data();
  }
}

void Call::ReleaseHeldOutputs(const Summary& summary) {
  for (size_t i = 0; i < held_.size(); ++i) {
    if (!IsConcatenated(i)) continue;
    const OutputPort& port = program_.outputs[i];
    const CallShape shape = WholeShape(port, summary.output_shapes[i], steps_);
    void* const data = outputs_.Allocate(i, port.type, shape);
    if (CountOf(shape)) std::memcpy(data, held_[i].data(), BytesOf({port.type, nullptr, shape}));
  }
}

void Call::BindPorts(RunContext& context) {
  const size_t first_output = kFirstPort + inputs_.size(), outputs = program_.outputs.size();
  for (size_t i = 0; i < inputs_.size(); ++i)
    context.bases[kFirstPort + i] = AddressOf(inputs_[i].data);
  for (size_t i = 0; i < outputs; ++i) context.bases[first_output + i] = AddressOf(output_data_[i]);
  context.bases[first_output + outputs + program_.back_edges.size()] = AddressOf(&goes_on_);
}

void Call::FindMovingPorts(const Summary& summary) {
  moving_.clear();
  const auto add = [&](size_t port, const void* data, const Slices<int64_t>& slices,
                       DataType type) {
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
        SlicesOf(port, summary.output_shapes[i], program_.continue_while ? held_steps_ : steps_),
        port.type);
  }
}

void Call::MoveTo(int64_t step, RunContext& context) const {
  for (const MovingPort& port : moving_)
    context.bases[port.slot] = port.start + uintptr_t(step) * port.stride;
}

void Call::RunChunk(const Routine& routine, int64_t first_step, RunContext& context) const {
  MoveTo(first_step, context);
  const bool backwards = context.backwards;
  RunCalls(routine.stages[size_t(Stage::kChunk)], context);
  context.backwards = !backwards;
}

// The states become the next round's inputs.
void Call::Carry(const BoundPlan& plan, RunContext& context) {
  carried_.resize(program_.back_edges.size());
  for (size_t i = 0; i < carried_.size(); ++i) {
    Tensor& state = StateOf(i);
    state = {StorageOf(program_.inputs[program_.back_edges[i].input].type), nullptr,
             plan.summary.state_shapes[i]};
    carried_[i] = Buffer(BytesOf(state), reserve_);
    state.data = carried_[i].data();
    context.bases[kFirstPort + inputs_.size() + program_.outputs.size() + i] =
        AddressOf(state.data);
  }
  RunCalls(plan.routine.stages[size_t(Stage::kCarry)], context);
}

void Call::RunRound(std::shared_ptr<const BoundPlan> plan, int64_t chunk_steps, int64_t chunks) {
  const Summary& summary = plan->summary;
  const Routine& routine = plan->routine;
  const bool runs_once = steps_ == 1;  // then every output is computed in its place
  AllocateConcatenated(summary);
  if (runs_once) AllocateFinal(summary);
  const Scratch scratch(routine.ScratchBytes(), reserve_);
  RunContext context = routine.Begin(scratch.data(), pool_, &memory_.pool_size,
                                     memory_.start_backwards.load(std::memory_order_relaxed));
  context.loans = loans_.data();
  context.reserve = reserve_;
  BindPorts(context);
  FindMovingPorts(summary);
  RunCalls(routine.stages[size_t(Stage::kFirst)], context);
  for (int64_t chunk = 0; chunk < chunks && goes_on_; ++chunk, done_ += chunk_steps) {
    if (program_.continue_while && done_ == held_steps_) {
      GrowHeldOutputs(summary);
      FindMovingPorts(summary);
    }
    if (chunk > 0) routine.RewindDelayLines(context);
    RunChunk(routine, done_, context);
  }
  memory_.start_backwards.store(context.backwards, std::memory_order_relaxed);
  if (!goes_on_) steps_ = done_;
  if (done_ < steps_) {
    Carry(*plan, context);
    previous_ = std::move(plan);
    return;
  }
  if (!runs_once) {
    AllocateFinal(summary);
    BindPorts(context);
    FindMovingPorts(summary);
    MoveTo(done_ - chunk_steps, context);
    RunCalls(routine.stages[size_t(Stage::kLast)], context);
  }
  ReleaseHeldOutputs(summary);
}

void Call::RunNoSteps() {
  std::shared_ptr<const Summary> estimate;
  try {
    estimate = memory_.plans.Estimate(inputs_, 0);
  } catch (const std::invalid_argument&) {
    // A body that never runs cannot fail.
  }
  for (size_t i = 0; i < program_.outputs.size(); ++i) {
    const OutputPort& port = program_.outputs[i];
    if (port.kind == OutputPort::kLast) Fail("output ", i, " has no last step to come from");
    if (port.kind == OutputPort::kConcatenated) {
      Allocate(i, estimate ? ConcatenatedShape(port, estimate->output_shapes[i], int64_t{0})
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
