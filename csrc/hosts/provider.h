// The execution provider that takes a session's whole graph, and runs its rewritten form.
#pragma once

#include "hosts/fused_model.h"
#include "hosts/outcome.h"

namespace ort_recurrent::hosts {

// What became of the last graph that a provider was shown on this thread.
inline thread_local Outcome last_outcome;

class Provider : public OrtEp {
 public:
  // It copies the options.
  Provider(const OuterSession& outer, const OrtLogger* logger);

 private:
  struct NodeCompute;

  template <class Body>
  static OrtStatus* Entered(OrtEp* self, const Body& body) noexcept;
  std::vector<const OrtNode*> NodesToTake(const OrtGraph* graph);
  bool Rewrites(const OrtGraph* graph);
  void Tell(const OrtGraph* graph, const Outcome& outcome) const;

  const OrtApi* const table_ = ort::api;
  const ort::Owned<OrtSessionOptions> options_;
  OuterSession outer_;
  const OrtLogger* const logger_;
  const std::string role_;
  bool has_decided_ = false;
  std::shared_ptr<FusedModel> model_;
};

}  // namespace ort_recurrent::hosts
