#include "program/tensor_iterator.h"

#include <algorithm>
#include <cstring>

#include "program/run/kernel_makers.h"
#include "program/slices.h"

namespace ort_recurrent::program {
namespace {

size_t BytesOf(const Tensor& tensor) { return size_t(CountOf(tensor.dims)) * SizeOf(tensor.type); }

uintptr_t AddressOf(const void* data) { return reinterpret_cast<uintptr_t>(data); }

}  // namespace

// A call is one round, or a few: a round runs one plan, over chunks of equal length. Another round
// takes the steps that are left over, or follows a step that changed a state's shape.
class TensorIterator::Call {
 public:
  Call(const TensorIterator& op, std::span<Tensor> inputs, Outputs& outputs, ThreadPool* pool)
      : op_(op),
        program_(op.program_),
        inputs_(inputs),
        outputs_(outputs),
        pool_(pool),
        threads_(pool ? op.pool_size_.Expected() : 1),
        steps_(CountSteps(program_, inputs)),
        output_data_(program_.outputs.size()) {}

  void Run() {
    if (steps_ == 0) return RunNoSteps();
    if (steps_ == 1) return RunRound(PlanFor(1, false), 1, 1);
    while (done_ < steps_) {
      const std::shared_ptr<const Plan> sketch = PlanFor(0, true);
      const Outline& outline = sketch->outline;
      const size_t left = outline.is_steady ? size_t(steps_ - done_) : 1;
      const size_t chunk_steps = CeilDiv(left, CeilDiv(left, size_t(outline.best_chunk_steps)));
      RunRound(PlanFor(int64_t(chunk_steps), outline.fits_any_length), int64_t(chunk_steps),
               int64_t(left / chunk_steps));
    }
  }

 private:
  // A port that moves on with the steps. All is in bytes.
  struct MovingPort {
    size_t slot;
    uintptr_t start, stride;
  };

  std::shared_ptr<const Plan> PlanFor(int64_t chunk_steps, bool any_length) const {
    return op_.plans_.Find({inputs_, steps_, chunk_steps, threads_}, any_length);
  }

  Tensor& StateOf(size_t back_edge) const {
    return inputs_[program_.inputs[program_.back_edges[back_edge].input].place];
  }

  Ints ConcatenatedShape(const OutputPort& port, Ints part) const {
    int64_t& size = part[AxisOf(part, port.axis)];
    size = int64_t(CheckedProduct(size_t(size), size_t(steps_)));
    return part;
  }

  void RunNoSteps() {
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
        outputs_.Allocate(
            i, port.type,
            sketch ? ConcatenatedShape(port, sketch->outline.output_shapes[i]) : port.empty_shape);
        continue;
      }
      const Tensor& state = StateOf(port.source);
      if (!IsProgramType(state.type)) Fail("a state cannot be ", ToString(state.type));
      ConvertValues(state, port.type, outputs_.Allocate(i, port.type, state.dims));
    }
  }

  void Allocate(size_t output, Dims shape) {
    const DataType type = program_.outputs[output].type;
    output_data_[output] = outputs_.Allocate(output, type, shape);
    // A host may bind an output to an input's memory, and we write long before we are done reading.
    const uintptr_t start = AddressOf(output_data_[output]),
                    bytes = BytesOf({type, nullptr, shape});
    for (Tensor& input : inputs_) {
      const uintptr_t own = AddressOf(input.data);
      if (own >= start ? own - start >= bytes : start - own >= BytesOf(input)) continue;
      const std::byte* data = static_cast<const std::byte*>(input.data);
      input.data = saved_inputs_.emplace_back(data, data + BytesOf(input)).data();
    }
  }

  void AllocateOutputs(const Outline& outline, bool is_last_round) {
    for (size_t i = 0; i < program_.outputs.size(); ++i) {
      const OutputPort& port = program_.outputs[i];
      const Ints& shape = outline.output_shapes[i];
      if (port.kind != OutputPort::kConcatenated) {
        if (is_last_round) Allocate(i, shape);
      } else if (!previous_) {
        Allocate(i, ConcatenatedShape(port, shape));
      } else if (shape != previous_->outline.output_shapes[i]) {
        Fail("the parts of output ", i, " change their shape at step ", done_);
      }
    }
  }

  std::vector<MovingPort> BindPorts(const Outline& outline, Frame& frame) const {
    const size_t first_output = kFirstPort + inputs_.size();
    for (size_t i = 0; i < inputs_.size(); ++i)
      frame.bases[kFirstPort + i] = AddressOf(inputs_[i].data);
    std::vector<MovingPort> moving;
    const auto add = [&](size_t slot, const Slices& slices, DataType type) {
      moving.push_back({slot, frame.bases[slot] + uintptr_t(slices.offset) * SizeOf(type),
                        uintptr_t(slices.stride) * SizeOf(type)});
    };
    for (const SlicedInput& port : program_.sliced) {
      const size_t place = program_.inputs[port.input].place;
      add(kFirstPort + place, SlicesOf(port, inputs_[place].dims), inputs_[place].type);
    }
    for (size_t i = 0; i < program_.outputs.size(); ++i) {
      const OutputPort& port = program_.outputs[i];
      frame.bases[first_output + i] = AddressOf(output_data_[i]);
      if (port.kind == OutputPort::kConcatenated)
        add(first_output + i, SlicesOf(port, outline.output_shapes[i], steps_), port.type);
    }
    return moving;
  }

  // The states become the next round's inputs.
  void Carry(const Plan& plan, Frame& frame) {
    carried_.resize(program_.back_edges.size());
    for (size_t i = 0; i < carried_.size(); ++i) {
      Tensor& state = StateOf(i);
      state = {StorageOf(program_.inputs[program_.back_edges[i].input].type), nullptr,
               plan.outline.state_shapes[i]};
      carried_[i].resize(BytesOf(state));
      state.data = carried_[i].data();
      frame.bases[kFirstPort + inputs_.size() + program_.outputs.size() + i] =
          AddressOf(state.data);
    }
    RunSteps(plan.routine.stages[size_t(Stage::kCarry)], frame);
  }

  void RunRound(std::shared_ptr<const Plan> plan, int64_t chunk_steps, int64_t chunks) {
    const bool is_last_round = done_ + chunks * chunk_steps == steps_;
    AllocateOutputs(plan->outline, is_last_round);
    const Routine& routine = plan->routine;
    const Scratch scratch(routine.ScratchBytes());
    Frame frame = routine.Begin(scratch.data(), pool_, &op_.pool_size_,
                                op_.start_backwards_.load(std::memory_order_relaxed));
    const std::vector<MovingPort> moving = BindPorts(plan->outline, frame);
    RunSteps(routine.stages[size_t(Stage::kFirst)], frame);
    for (int64_t chunk = 0; chunk < chunks; ++chunk, done_ += chunk_steps) {
      for (const MovingPort& port : moving)
        frame.bases[port.slot] = port.start + uintptr_t(done_) * port.stride;
      const bool backwards = frame.backwards;
      RunSteps(routine.stages[size_t(Stage::kChunk)], frame);
      frame.backwards = !backwards;
    }
    op_.start_backwards_.store(frame.backwards, std::memory_order_relaxed);
    if (is_last_round) return RunSteps(routine.stages[size_t(Stage::kLast)], frame);
    Carry(*plan, frame);
    previous_ = std::move(plan);
  }

  const TensorIterator& op_;
  const Program& program_;
  const std::span<Tensor> inputs_;
  Outputs& outputs_;
  ThreadPool* const pool_;
  const size_t threads_;
  const int64_t steps_;
  int64_t done_ = 0;
  std::vector<void*> output_data_;
  std::shared_ptr<const Plan> previous_;  // it owns the shapes of the carried states
  std::vector<std::vector<std::byte>> carried_, saved_inputs_;
};

void TensorIterator::Run(std::span<Tensor> inputs, Outputs& outputs, ThreadPool* pool) const {
  Call(*this, inputs, outputs, pool).Run();
}

}  // namespace ort_recurrent::program
