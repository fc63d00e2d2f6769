// The rewritten model that takes the place of a session's whole graph.
#pragma once

#include "base/attributes.h"
#include "hosts/settings.h"
#include "ort/direct_call.h"

namespace ort_recurrent::hosts {

// The host's session, as its provider knows it.
struct OuterSession {
  const OrtEnv* environment;
  const OrtSessionOptions* options;
  bool passes_inputs_of_subgraphs;  // to a fused node, as ORT does from 1.27
};

class FusedModel {
 public:
  // Rewrites the graph and loads the result. Throws if the graph is to stay as it is.
  FusedModel(const OuterSession& outer, const OrtGraph* graph);

  // Learns the order of the inputs and outputs from the node that ORT has made.
  void Attach(const OrtNode* fused);
  // `run_options` may be null.
  OrtStatus* Compute(OrtKernelContext* context, const OrtRunOptions* run_options) const noexcept;

  bool is_cached() const { return is_cached_; }
  const OrtSession* session() const { return session_.get(); }

 private:
  OrtStatus* RunSession(OrtKernelContext* context, const OrtRunOptions* run_options) const;

  const OrtApi* const table_ = ort::api;
  ort::Owned<OrtSession> session_{nullptr, nullptr};
  bool is_cached_;
  Strings inputs_, outputs_;          // of the session
  std::vector<size_t> input_places_;  // among the fused node's
  // If the session is one node, that runs on the host's threads, and the session only holds it.
  const ort::ProgramNode* only_node_ = nullptr;
  std::unique_ptr<ort::DirectCall> direct_;
};

}  // namespace ort_recurrent::hosts
