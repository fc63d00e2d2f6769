#include "streams/step_model.h"

#include "program/slices.h"

namespace ort_recurrent::streams {

StepModel::StepModel(const OrtApi* api, OrtSession* session,
                     const OrtRecurrentStateOptions& options, bool may_have_rows)
    : ports_(session, ListOf(options.pairs, options.pair_count)),
      runner_(api, session, ports_),
      initial_(ports_.pairs.size()),
      is_state_(ports_.inputs.size()),
      feeds_(ports_.inputs.size()),
      shown_outputs_(ports_.plain_outputs.size()),
      shown_state_(ports_.pairs.size()) {
  row_axes_ = may_have_rows && !ports_.pairs.empty();
  for (const StatePair& pair : ports_.pairs) {
    is_state_[pair.input] = true;
    const Strings& axes = ports_.inputs[pair.input].axis_names;
    if (axes.empty() || axes[0] != kAxisOfCallers) row_axes_ = 0;
  }
  const std::vector<Tensor> initial = ByPair(ListOf(options.initial, options.initial_count));
  for (size_t pair = 0; pair < initial.size(); ++pair) {
    const Port& port = ports_.inputs[ports_.pairs[pair].input];
    if (initial[pair]) {
      initial_[pair].Assign(initial[pair]);
    } else if (!port.has_shape || port.is_optional) {
      Fail("the state ", Quoted(port.name), " needs an initial value");
    }
  }
}

std::vector<Tensor> StepModel::ByPair(Named state) const {
  std::vector<Tensor> values(ports_.pairs.size());
  for (const OrtRecurrentTensor& named : state) {
    const size_t input = ports_.InputNamed(named.name);
    const std::optional<size_t> pair = ports_.PairOfInput(input);
    if (!pair) Fail(Quoted(named.name), " is not state");
    values[*pair] = TensorOf(named);
    ports_.inputs[input].Check(values[*pair], row_axes_);
  }
  return values;
}

void StepModel::Rehearse(Caller& caller, Named inputs) {
  TakeInputs(inputs);
  Start(caller);
  Run(caller);
  CheckGuesses(caller);
}

void StepModel::TakeInputs(Named inputs) {
  std::ranges::fill(feeds_, Tensor{});
  for (const OrtRecurrentTensor& named : inputs) {
    const size_t input = ports_.InputNamed(named.name);
    if (is_state_[input]) Fail(Quoted(named.name), " is state, so a step must not give it");
    if (feeds_[input]) Fail("the step gives ", Quoted(named.name), " twice");
    feeds_[input] = TensorOf(named);
    ports_.inputs[input].Check(feeds_[input]);
  }
  for (size_t input = 0; input < feeds_.size(); ++input) {
    const Port& port = ports_.inputs[input];
    if (!feeds_[input] && !is_state_[input] && !port.is_optional)
      Fail("the step lacks input ", Quoted(port.name), ". If it is state, give its pair");
  }
  for (const auto& [input, axis] : ports_.time_axes) {
    const Dims shape = feeds_[input].dims;
    if (axis >= shape.size() || shape[axis] % ports_.stride == 0) continue;
    Fail("a block must be a multiple of the model's stride of ", ports_.stride, " frames, but ",
         Quoted(ports_.inputs[input].name), " has ", shape[axis]);
  }
}

int64_t StepModel::SizeOfAxisNamed(const std::string& name) const {
  for (size_t input = 0; input < feeds_.size() && !name.empty(); ++input) {
    const Strings& axes = ports_.inputs[input].axis_names;
    const auto axis = std::ranges::find(axes, name);
    if (!is_state_[input] && feeds_[input] && axis != axes.end())
      return feeds_[input].dims[size_t(axis - axes.begin())];
  }
  return 1;
}

void StepModel::Start(Caller& caller) {
  for (size_t pair = 0; pair < initial_.size() && !caller.has_state(); ++pair) {
    HeldTensor& state = caller.Present(pair);
    if (const Tensor initial = initial_[pair].view()) {
      state.Assign(initial);
      continue;
    }
    const Port& port = ports_.inputs[ports_.pairs[pair].input];
    program::CallShape shape;
    for (size_t axis = row_axes_; axis < port.sizes.size(); ++axis) {
      const int64_t size = port.sizes[axis];
      shape.push_back(size < 0 ? SizeOfAxisNamed(port.axis_names[axis]) : size);
    }
    state.Resize(port.type, shape);
    std::memset(state.data(), 0, state.bytes());
  }
}

void StepModel::Run(Caller& caller) {
  for (size_t pair = 0; pair < initial_.size(); ++pair)
    feeds_[ports_.pairs[pair].input] = caller.Present(pair).view();
  runner_.Run(feeds_, caller.BeginStep());
  caller.SpreadResults();
  for (size_t pair = 0; pair < initial_.size(); ++pair) {
    const Tensor next = caller.Next(pair).view();
    if (!std::ranges::equal(next.dims, caller.Present(pair).view().dims))
      ports_.inputs[ports_.pairs[pair].input].Check(next);
  }
}

void StepModel::CheckGuesses(Caller& caller) const {
  for (size_t pair = 0; pair < initial_.size() && !caller.has_state(); ++pair) {
    const Dims guess = caller.Present(pair).view().dims, next = caller.Next(pair).view().dims;
    if (initial_[pair].view() || std::ranges::equal(guess, next)) continue;
    Fail("the state ", Quoted(ports_.inputs[ports_.pairs[pair].input].name),
         " needs an initial value: the first step turns zeros of shape ", ToString(guess), " into ",
         ToString(next));
  }
}

Named StepModel::OutputsOf(const Caller& caller) {
  for (size_t i = 0; i < shown_outputs_.size(); ++i) {
    const size_t output = ports_.plain_outputs[i];
    shown_outputs_[i] = WithName(ports_.outputs[output].name, caller.Result(output).view());
  }
  return shown_outputs_;
}

Named StepModel::StateOf(Caller& caller) {
  if (!caller.has_state()) return {};
  for (size_t pair = 0; pair < shown_state_.size(); ++pair) {
    shown_state_[pair] =
        WithName(ports_.inputs[ports_.pairs[pair].input].name, caller.Present(pair).view());
  }
  return shown_state_;
}

void StepModel::SetState(Caller& caller, Named state) {
  if (state.empty()) return caller.Reset();
  const std::vector<Tensor> values = ByPair(state);
  for (size_t pair = 0; pair < values.size(); ++pair) {
    if (!values[pair])
      Fail("the state lacks ", Quoted(ports_.inputs[ports_.pairs[pair].input].name));
  }
  caller.BeginStep();
  for (size_t pair = 0; pair < values.size(); ++pair) caller.Next(pair).Assign(values[pair]);
  caller.Advance(false);
}

}  // namespace ort_recurrent::streams
