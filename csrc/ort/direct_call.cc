#include "ort/direct_call.h"

#include <algorithm>
#include <utility>

#include "base/cost.h"
#include "ort/node.h"
#include "program/tensor_iterator.h"

namespace ort_recurrent::ort {
namespace {

thread_local NodeWatch* watching = nullptr;

std::optional<size_t> PlaceOf(const std::string& name, const Strings& names) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) return std::nullopt;
  return size_t(found - names.begin());
}

class ReorderedOutputs final : public Outputs {
 public:
  ReorderedOutputs(Outputs& outputs, std::span<const std::optional<size_t>> places)
      : outputs_(outputs), places_(places) {}

  void* Allocate(size_t index, DataType type, Dims dims) override {
    return outputs_.Allocate(*places_[index], type, dims);
  }

 private:
  Outputs& outputs_;
  std::span<const std::optional<size_t>> places_;
};

}  // namespace

NodeWatch::NodeWatch() : outer_(std::exchange(watching, this)) {}

NodeWatch::~NodeWatch() { watching = outer_; }

void NodeWatch::Note(const ProgramNode& node) {
  if (!watching) return;
  watching->last_ = &node;
  ++watching->count_;
}

std::unique_ptr<DirectCall> DirectCall::Of(const ProgramNode* node, const Strings& inputs,
                                           const Strings& outputs) {
  if (!node || !std::ranges::is_permutation(node->output_names, outputs)) return nullptr;
  std::unique_ptr<DirectCall> call(new DirectCall(*node));
  for (size_t i = 0; i < node->input_names.size(); ++i) {
    const std::string& name = node->input_names[i];
    const bool varies = !name.empty() && !node->constants[i];
    call->input_places_.push_back(varies ? PlaceOf(name, inputs) : std::nullopt);
    if (varies && !call->input_places_.back()) return nullptr;
  }
  for (const std::string& name : node->output_names)
    call->output_places_.push_back(PlaceOf(name, outputs));
  call->arguments_.resize(node->input_names.size());
  return call;
}

void DirectCall::Gather(std::span<const Tensor> inputs) {
  for (size_t i = 0; i < arguments_.size(); ++i)
    arguments_[i] = input_places_[i] ? inputs[*input_places_[i]] : node_.constants[i];
}

void DirectCall::Run(std::span<const Tensor> inputs, Outputs& outputs, program::Reserve* reserve) {
  Gather(inputs);
  ReorderedOutputs reordered(outputs, output_places_);
  node_.iterator->Run(arguments_, reordered, nullptr, reserve);
}

OrtStatus* DirectCall::Compute(const OrtApi* table, OrtKernelContext* context) const noexcept {
  api = table;
  return Guarded(node_.subject, [&] {
    NodeWatch::Note(node_);
    Call call(context, output_places_.size());
    std::vector<Tensor> arguments = node_.constants;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (input_places_[i]) arguments[i] = call.Input(*input_places_[i]);
    }
    ReorderedOutputs reordered(call, output_places_);
    node_.iterator->Run(arguments, reordered, &call);
  });
}

bool DirectCall::IsWorthThreads(std::span<const Tensor> inputs) {
  Gather(inputs);
  return node_.iterator->RoughCycles(arguments_) > cost::kCyclesWorthOrtsThreads;
}

bool DirectCall::HasMetThreads() const { return node_.iterator->ExpectedThreads() > 1; }

std::string& StateAnswer() {
  thread_local std::string answer;
  return answer;
}

}  // namespace ort_recurrent::ort
