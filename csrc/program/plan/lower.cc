// From a program to the tasks of one step, with the copies to and from its ports and states.
#include <algorithm>
#include <utility>

#include "base/cost.h"
#include "program/evaluation.h"
#include "program/instructions/sweeps.h"
#include "program/plan/passes.h"
#include "program/plan/states.h"
#include "program/slices.h"

namespace ort_recurrent::program {
namespace {

// The first finds the parts of the states, and the second which of those are only delays.
constexpr int kMaxTrials = 2;

// By back edge.
using PartsOfStates = std::vector<std::vector<StatePart>>;

class ProgramLowering {
 public:
  ProgramLowering(const Program& program, const PlanSizes& request, Builder& builder)
      : program_(program),
        request_(request),
        builder_(builder),
        step_(program, builder, [this](size_t input) { return InRegister(input, Input(input)); }) {}

  Outline Lower(const PartsOfStates& parts) {
    builder_.has_cycles = !program_.back_edges.empty();
    builder_.is_first_step = request_.is_first_step;
    builder_.work.has_far_weights = program_.packed_bytes > cost::WeightsFarBeyondL2();
    builder_.caches.Expect(request_.lent);
    for (const SlicedInput& port : program_.sliced) BindSlices(port);
    for (size_t i = 0; i < parts.size(); ++i) BindState(program_.back_edges[i], parts[i]);
    for (const BackEdge& edge : program_.back_edges) step_.Require(edge.source);
    outline_.output_shapes.resize(program_.outputs.size());
    for (size_t i = 0; i < program_.outputs.size(); ++i) {
      if (program_.outputs[i].kind != OutputPort::kState) BindOutput(i);
    }
    if (program_.continue_while) BindExit(step_.Require(*program_.continue_while));
    outline_.is_steady = !builder_.holds_for_one_step;
    CloseBackEdges();
    outline_.cache_changes = builder_.caches.Changes(builder_.work);
    // With a loan refused, the plan will never run.
    if (std::ranges::any_of(outline_.cache_changes, &Sizes::empty)) builder_.work.tasks.clear();
    return outline_;
  }

  // Replaces `parts` if another lowering would do better with others.
  bool Improve(PartsOfStates& parts) {
    if (!builder_.batches_steps || RunsOnce() || !outline_.is_steady) return false;
    if (!ImproveParts(builder_.work, states_, nexts_)) return false;
    for (size_t i = 0; i < parts.size(); ++i) parts[i] = states_[i].parts();
    return true;
  }

 private:
  bool RunsOnce() const { return request_.steps == 1; }
  // With one step there is no need to wait, and so results can be computed in their place.
  Stage LastStage() const { return RunsOnce() ? Stage::kChunk : Stage::kLast; }
  size_t OutputPortNumber(size_t output) const { return request_.inputs.size() + output; }

  View Port(size_t port, DataType type, const Sizes& shape) {
    const Array array{
        .home = Array::kPort, .type = type, .changes = Changes::kByCall, .port = port};
    return View::Dense(builder_.Add(array), shape, PlainOrder(shape.size()));
  }

  // The first step's part of a port.
  View PartOf(View whole, const Slices<Size>& slices, const Size& size) {
    Array& array = builder_.work.arrays[whole.array];
    array.changes = Changes::kByStep;
    array.step_stride = slices.stride;
    if (CountOf(SizeSpan(whole.dims).first(slices.axis)) > 1) outline_.fits_any_length = false;
    whole.dims[slices.axis] = size;
    return whole;
  }

  View Input(size_t index) {
    const InputPort& input = program_.inputs[index];
    const Tensor& tensor = input.kept ? input.kept : request_.inputs[input.place].sample;
    if (tensor.dims.size() > kMaxRank) {
      Fail("input ", index, " has rank ", tensor.dims.size(), ", past the limit of ", kMaxRank);
    }
    if (!IsProgramType(tensor.type)) {
      Fail("input ", index, " must be float32, float16, int8, uint8, int32, int64 or bool, but is ",
           ToString(tensor.type));
    }
    if (input.kept) return builder_.Constant(tensor);
    const auto& [sample, shape, keyed_values] = request_.inputs[input.place];
    if (!input.is_keyed) {
      const View port = Port(input.place, tensor.type, shape);
      if (input.is_constant && sample.data && port.is_fixed()) {
        builder_.work.arrays[port.array].changes = Changes::kNever;
        builder_.work.arrays[port.array].data = sample.data;
      }
      // A call moves a sliced port to its part, as if the input were dense. So its loan is refused.
      const bool is_sliced = std::ranges::count(program_.sliced, index, &SlicedInput::input) > 0;
      return is_sliced ? port : builder_.caches.Open(builder_.work, input.place, port);
    }
    if (StorageOf(tensor.type) == DataType::kInt64)
      return builder_.LiteralSizes(keyed_values, shape);
    Pinned(keyed_values);
    return builder_.Literal(sample.data, shape, sample.type);
  }

  // Gives an input its register's type and layout. A state keeps that layout from step to step.
  View InRegister(size_t input, const View& given) {
    const View view = CastTo(builder_, given, program_.inputs[input].type);
    const bool is_transposed = program_.layouts[input] == ImageLayout::kChannelsLast &&
                               view.rank() == 4 && !builder_.IsFromConstants(view) &&
                               view.dims[kChannels] > cost::kFewChannels && view.dims[kHeight] > 1;
    return is_transposed ? InLayout(builder_, view, kChannelsLast) : view;
  }

  void BindSlices(const SlicedInput& port) {
    if (program_.inputs[port.input].is_keyed) {
      step_.registers[port.input] = InRegister(port.input, Input(port.input));
      return;
    }
    const View whole = Input(port.input);
    const Slices<Size> slices = SlicesOf(port, SizeSpan(whole.dims));
    const View part = PartOf(whole, slices, port.part_size);
    step_.registers[port.input] =
        InRegister(port.input, port.keeps_axis ? part : part.WithoutAxis(slices.axis));
  }

  void BindState(const BackEdge& edge, const std::vector<StatePart>& parts) {
    const View initial = InRegister(edge.input, Input(edge.input));
    step_.registers[edge.input] = initial;
    if (!RunsOnce())
      step_.registers[edge.input] = states_.emplace_back(builder_, initial, parts).current();
  }

  void WriteWhole(size_t output, const Value& value) {
    outline_.output_shapes[output] = value.shape;
    if (builder_.caches.Close(output, value)) return;
    builder_.Copy(value, Port(OutputPortNumber(output), program_.outputs[output].type, value.shape),
                  LastStage());
  }

  void BindOutput(size_t output) {
    const OutputPort& port = program_.outputs[output];
    Value value = step_.Require(port.source);
    if (port.kind == OutputPort::kLast) return WriteWhole(output, value);
    if (port.adds_axis) value = value.WithAxis(AxisOf(value.WithAxis(0).shape, port.axis));
    outline_.output_shapes[output] = value.shape;
    const Slices<Size> slices = SlicesOf(port, value.shape, request_.steps);
    const View whole = Port(OutputPortNumber(output), port.type,
                            ConcatenatedShape(port, value.shape, request_.steps));
    builder_.Copy(value, PartOf(whole, slices, value.shape[slices.axis]));
  }

  void BindExit(const Value& condition) {
    if (CountOf(condition.shape) != 1)
      Fail("continue_while must be one value, but has shape ", ToString(condition.shape));
    const View port = Port(OutputPortNumber(program_.outputs.size()) + program_.back_edges.size(),
                           DataType::kBool, condition.shape);
    builder_.work.arrays[port.array].changes = Changes::kByStep;
    builder_.Copy(condition, port);
  }

  void CloseBackEdges() {
    for (const BackEdge& edge : program_.back_edges) {
      const Value &old = *step_.registers[edge.input], &next = *step_.registers[edge.source];
      if (builder_.TypeOf(next) != builder_.TypeOf(old))
        Fail("the state of input ", edge.input, " changes its type");
      if (next.shape != old.shape) outline_.is_steady = false;
      outline_.state_shapes.push_back(next.shape);
      nexts_.push_back(next);
    }
    std::vector<Value> finals = nexts_;
    for (size_t i = 0; i < states_.size(); ++i) {
      if (outline_.is_steady) finals[i] = states_[i].Replace(builder_, nexts_[i]);
      const size_t port = OutputPortNumber(program_.outputs.size()) + i;
      builder_.Copy(finals[i], Port(port, builder_.TypeOf(finals[i]), finals[i].shape),
                    Stage::kCarry);
    }
    for (size_t i = 0; i < program_.outputs.size(); ++i) {
      if (program_.outputs[i].kind == OutputPort::kState)
        WriteWhole(i, finals[program_.outputs[i].source]);
    }
  }

  const Program& program_;
  const PlanSizes& request_;
  Builder& builder_;
  Evaluation step_;
  std::vector<State> states_;  // by back edge, unless there is one step
  std::vector<Value> nexts_;   // by back edge
  Outline outline_;
};

}  // namespace

Outline LowerProgram(const Program& program, const PlanSizes& request, Builder& builder) {
  PartsOfStates parts(program.back_edges.size());
  for (int trial = 0;; ++trial) {
    ProgramLowering lowering(program, request, builder);
    Outline outline = lowering.Lower(parts);
    if (trial == kMaxTrials || !lowering.Improve(parts)) return outline;
    builder = Builder(builder.batches_steps);
  }
}

}  // namespace ort_recurrent::program
