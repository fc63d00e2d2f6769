#include "hosts/fused_model.h"

#include <algorithm>
#include <cstring>

#include "hosts/graph_writer.h"
#include "hosts/outcome.h"
#include "hosts/probes.h"
#include "hosts/resolver.h"

namespace ort_recurrent::hosts {
namespace {

using ort::api;
using ort::Get;
using ort::Owned;
using ort::PointersTo;

void CheckOptions(const OuterSession& outer, const OrtGraph* graph, const GraphWriter& written) {
  for (const OrtNode* node : NodesOf(graph)) {
    const char* const taker = Get<const char*>(api->Node_GetEpName, node);
    if (taker && *taker) throw LeftAlone(Join(taker, " comes first in the options"));
  }
  if (written.has_input_of_subgraphs_alone && !outer.passes_inputs_of_subgraphs)
    Fail("it has an input that only subgraphs read, which needs ONNX Runtime 1.27 or later");
  CheckOptionsOfProvider(outer.environment, outer.options,
                         {written.initializers.begin(), written.initializers.end()});
}

}  // namespace

FusedModel::FusedModel(const OuterSession& outer, const OrtGraph* graph) {
  const Settings settings(outer.options);
  const fs::path path = Get<const char*>(api->Graph_GetModelPath, graph);
  settings.CheckSelected(path);
  GraphWriter writer;
  const auto write = [&] {
    Message model = writer.Write(graph);
    CheckOptions(outer, graph, writer);
    return model;
  };
  const auto check_files = [&] { CheckHoldsNoFiles(outer.environment, outer.options); };
  const Rewritten rewritten = Resolve({path, true, write, check_files}, settings);
  is_cached_ = rewritten.is_cached;
  inputs_ = writer.inputs;
  outputs_ = writer.outputs;

  if (rewritten.is_one_node) {
    const Owned<OrtSessionOptions> options = HiddenCopyOf(outer.options);
    UseNoThreads(options.get());
    const ort::NodeWatch watch;
    session_ = rewritten.Load(outer.environment, options.get());
    if (ort::DirectCall::Of(watch.only(), inputs_, outputs_)) only_node_ = watch.only();
  }
  if (!only_node_) session_ = rewritten.Load(outer.environment, HiddenCopyOf(outer.options).get());
}

void FusedModel::Attach(const OrtNode* fused) {
  const Strings given = InputNamesOf(fused);
  outputs_ = OutputNamesOf(fused);
  for (const std::string& name : inputs_) {
    input_places_.push_back(size_t(std::ranges::find(given, name) - given.begin()));
    if (input_places_.back() == given.size()) Fail("ORT does not pass on the input ", Quoted(name));
  }
  direct_ = ort::DirectCall::Of(only_node_, given, outputs_);
}

OrtStatus* FusedModel::Compute(OrtKernelContext* context,
                               const OrtRunOptions* run_options) const noexcept {
  if (direct_) return direct_->Compute(table_, context);
  api = table_;
  OrtStatus* of_the_run = nullptr;
  OrtStatus* const of_ours =
      ort::Guarded("ort_recurrent", [&] { of_the_run = RunSession(context, run_options); });
  return of_ours ? of_ours : of_the_run;
}

OrtStatus* FusedModel::RunSession(OrtKernelContext* context,
                                  const OrtRunOptions* run_options) const {
  std::vector<const OrtValue*> inputs;
  for (const size_t place : input_places_)
    inputs.push_back(Get<const OrtValue*>(api->KernelContext_GetInput, context, place));
  std::vector<OrtValue*> results(outputs_.size());
  std::vector<Owned<OrtValue>> owned;
  owned.reserve(results.size());
  OrtStatus* const status =
      api->Run(session_.get(), run_options, PointersTo(inputs_).data(), inputs.data(),
               inputs.size(), PointersTo(outputs_).data(), results.size(), results.data());
  if (status) return status;
  for (OrtValue* result : results) owned.emplace_back(result, api->ReleaseValue);
  for (size_t i = 0; i < results.size(); ++i) {
    const Tensor result = ort::Describe(results[i]);
    OrtValue* const output = Get<OrtValue*>(api->KernelContext_GetOutput, context, i,
                                            result.dims.data(), result.dims.size());
    const size_t bytes = Get<size_t>(api->GetTensorSizeInBytes, results[i]);
    if (bytes != Get<size_t>(api->GetTensorSizeInBytes, output))
      Fail(Quoted(outputs_[i]), " has changed its type");
    if (bytes) std::memmove(Get<void*>(api->GetTensorMutableData, output), result.data, bytes);
  }
  return nullptr;
}

}  // namespace ort_recurrent::hosts
