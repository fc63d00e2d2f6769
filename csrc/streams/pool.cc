#include "streams/pool.h"

#include "program/slices.h"

namespace ort_recurrent::streams {
namespace {

void CheckRows(const char* name, const Tensor& rows, size_t count) {
  if (!rows.dims.empty() && rows.dims[0] == int64_t(count)) return;
  Fail(Quoted(name), " has shape ", ToString(rows.dims), ", but there are ", count, " callers");
}

Tensor RowOf(const Tensor& rows, size_t index) {
  const Dims shape = rows.dims.subspan(1);
  return {rows.type,
          static_cast<const std::byte*>(rows.data) + index * CheckedBytes(rows.type, shape), shape};
}

// The first row decides the shape.
void PutRow(HeldTensor& rows, size_t index, size_t count, const HeldTensor& row, const Port& port) {
  const Tensor given = row.view();
  if (index == 0) {
    program::CallShape shape(given.dims.begin(), given.dims.end());
    shape.insert(shape.begin(), int64_t(count));
    rows.Resize(given.type, shape);
  }
  const Dims wanted = rows.view().dims.subspan(1);
  if (!std::ranges::equal(given.dims, wanted)) {
    Fail("callers that step together must agree on the shape of ", Quoted(port.name), ", but have ",
         ToString(wanted), " and ", ToString(given.dims));
  }
  std::memcpy(rows.data() + index * row.bytes(), row.data(), row.bytes());
}

}  // namespace

Named Pool::Step(std::span<const uint64_t> ids, Named inputs) {
  if (ids.empty()) Fail("a step needs at least one caller");
  std::vector<uint64_t> sorted(ids.begin(), ids.end());
  std::ranges::sort(sorted);
  if (const auto twice = std::ranges::adjacent_find(sorted); twice != sorted.end())
    Fail("caller ", *twice, " is in the step twice");
  stepping_.clear();
  try {
    for (const uint64_t id : ids)
      stepping_.push_back(&callers_.try_emplace(id, model_.ports()).first->second);
    model_.has_rows() ? RunTogether(inputs) : RunInTurn(inputs);
  } catch (...) {
    std::erase_if(callers_, [](const auto& entry) { return !entry.second.has_state(); });
    throw;
  }
  for (Caller* caller : stepping_) caller->Advance(false);
  all_.Advance(false);
  return model_.OutputsOf(all_);
}

void Pool::RunTogether(Named inputs) {
  const Ports& ports = model_.ports();
  const size_t count = stepping_.size();
  model_.TakeInputs(inputs);
  for (const OrtRecurrentTensor& input : inputs) {
    const Strings& axes = ports.inputs[ports.InputNamed(input.name)].axis_names;
    if (!axes.empty() && axes[0] == kAxisOfCallers) CheckRows(input.name, TensorOf(input), count);
  }
  for (size_t row = 0; row < count; ++row) {
    model_.Start(*stepping_[row]);
    for (size_t pair = 0; pair < ports.pairs.size(); ++pair) {
      PutRow(all_.Present(pair), row, count, stepping_[row]->Present(pair),
             ports.inputs[ports.pairs[pair].input]);
    }
  }
  model_.Run(all_);
  for (size_t row = 0; row < count; ++row) {
    for (size_t pair = 0; pair < ports.pairs.size(); ++pair) {
      const Tensor rows = all_.Next(pair).view();
      CheckRows(ports.outputs[ports.pairs[pair].output].name.c_str(), rows, count);
      stepping_[row]->Next(pair).Assign(RowOf(rows, row));
    }
    model_.CheckGuesses(*stepping_[row]);
  }
}

void Pool::RunInTurn(Named inputs) {
  const Ports& ports = model_.ports();
  const size_t count = stepping_.size();
  std::vector<size_t> with_rows;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Port& port = ports.inputs[ports.InputNamed(inputs[i].name)];
    if (inputs[i].rank <= port.sizes.size()) continue;
    CheckRows(inputs[i].name, TensorOf(inputs[i]), count);
    port.Check(RowOf(TensorOf(inputs[i]), 0));
    with_rows.push_back(i);
  }
  std::vector<OrtRecurrentTensor> own(inputs.begin(), inputs.end());
  const std::span<HeldTensor> stacked = all_.BeginStep();
  for (size_t row = 0; row < count; ++row) {
    for (const size_t i : with_rows) {
      const Tensor part = RowOf(TensorOf(inputs[i]), row);
      own[i] = {inputs[i].name, inputs[i].type, part.dims.data(), part.dims.size(), part.data};
    }
    Caller& caller = *stepping_[row];
    model_.Rehearse(caller, own);
    for (const size_t output : ports.plain_outputs)
      PutRow(stacked[output], row, count, caller.NextResult(output), ports.outputs[output]);
  }
}

Named Pool::StateOf(uint64_t id) {
  const auto found = callers_.find(id);
  return found == callers_.end() ? Named{} : model_.StateOf(found->second);
}

void Pool::SetState(uint64_t id, Named state) {
  Caller fresh(model_.ports());
  model_.SetState(fresh, state);
  callers_.erase(id);
  if (fresh.has_state()) callers_.emplace(id, std::move(fresh));
}

}  // namespace ort_recurrent::streams
