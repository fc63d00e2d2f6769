#include "hosts/provider.h"

#include "hosts/graph_writer.h"
#include "hosts/probes.h"
#include "ort/metadata.h"

namespace ort_recurrent::hosts {
namespace {

using ort::api;
using ort::Check;
using ort::Get;

// The host's options for the run that this thread is in, through which it can stop a long loop.
thread_local const OrtRunOptions* present_run = nullptr;

}  // namespace

struct Provider::NodeCompute : OrtNodeComputeInfo {
  explicit NodeCompute(std::shared_ptr<const FusedModel> own)
      : OrtNodeComputeInfo{}, model(std::move(own)) {
    ort_version_supported = ort::kApiVersion;
    CreateState = [](OrtNodeComputeInfo*, OrtNodeComputeContext*, void** state) -> OrtStatus* {
      *state = nullptr;
      return nullptr;
    };
    Compute = [](OrtNodeComputeInfo* self, void*, OrtKernelContext* context) {
      const FusedModel* const fused = static_cast<NodeCompute*>(self)->model.get();
      return fused ? fused->Compute(context, present_run) : nullptr;
    };
    ReleaseState = [](OrtNodeComputeInfo*, void*) {};
  }

  std::shared_ptr<const FusedModel> model;  // null in a probe, where nothing reads its result
};

template <class Body>
OrtStatus* Provider::Entered(OrtEp* self, const Body& body) noexcept {
  Provider& provider = *static_cast<Provider*>(self);
  api = provider.table_;
  return ort::Guarded("ort_recurrent", [&] { body(provider); });
}

Provider::Provider(const OuterSession& outer, const OrtLogger* logger)
    : OrtEp{},
      options_(CopyOf(outer.options)),
      outer_{outer.environment, options_.get(), outer.passes_inputs_of_subgraphs},
      logger_(logger),
      role_(ort::ConfigEntry(outer.options, kRoleEntry).value_or("")) {
  ort_version_supported = ort::kApiVersion;
  GetName = [](const OrtEp*) noexcept -> const char* { return kProviderName; };
  GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* support) noexcept {
    return Entered(self, [&](Provider& provider) {
      const std::vector<const OrtNode*> nodes = provider.NodesToTake(graph);
      if (nodes.empty()) return;
      const OrtNodeFusionOptions fusion{ort::kApiVersion, /*drop_constant_initializers=*/true};
      Check(api->GetEpApi()->EpGraphSupportInfo_AddNodesToFuse(support, nodes.data(), nodes.size(),
                                                               &fusion));
    });
  };
  Compile = [](OrtEp* self, const OrtGraph**, const OrtNode** fused, size_t count,
               OrtNodeComputeInfo** computes, OrtNode**) noexcept {
    return Entered(self, [&](Provider& provider) {
      if (count != 1) Fail("ORT has divided the graph into ", count, " parts");
      if (provider.model_) provider.model_->Attach(fused[0]);
      computes[0] = new NodeCompute(provider.model_);
    });
  };
  ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo** computes, size_t count) noexcept {
    for (size_t i = 0; i < count; ++i) delete static_cast<NodeCompute*>(computes[i]);
  };
  GetPreferredDataLayout = [](OrtEp*, OrtEpDataLayout* layout) noexcept -> OrtStatus* {
    *layout = OrtEpDataLayout_NCHW;
    return nullptr;
  };
  if (!role_.empty()) return;

  OnRunStart = [](OrtEp*, const OrtRunOptions* options) noexcept -> OrtStatus* {
    present_run = options;
    return nullptr;
  };
  OnRunEnd = [](OrtEp*, const OrtRunOptions*, bool) noexcept -> OrtStatus* {
    present_run = nullptr;
    return nullptr;
  };
  SetDynamicOptions = [](OrtEp* self, const char* const* keys, const char* const*,
                         size_t count) noexcept {
    return Entered(self, [&](Provider& provider) {
      if (count != 1 || keys[0] != std::string_view(ort::kAskStateOption) || !provider.model_)
        return;
      ort::StateAnswer() =
          ort::MetadataEntry(provider.model_->session(), ort::kStateKey).value_or("");
    });
  };
}

std::vector<const OrtNode*> Provider::NodesToTake(const OrtGraph* graph) {
  if (role_.empty() ? !Rewrites(graph) : role_ != kTakesProbe) return {};
  std::vector<const OrtNode*> nodes = NodesOf(graph);
  std::erase_if(nodes, [&](const OrtNode* node) {
    return !model_ &&
           Get<const char*>(api->Node_GetOperatorType, node) != std::string_view(kProbeOp);
  });
  return nodes;
}

bool Provider::Rewrites(const OrtGraph* graph) {
  if (has_decided_ || Get<const OrtNode*>(api->Graph_GetParentNode, graph)) return false;
  has_decided_ = true;
  const Outcome outcome = OutcomeOf([&] {
    if (const std::optional<std::string> domain = OtherDomainIn(graph)) {
      if (domain == "ort_recurrent") throw LeftAlone("it has been rewritten already");
      // They may be the model's own functions. ORT then inlines them, and asks again.
      has_decided_ = false;
      throw LeftAlone(Join("it has ops of the domain ", Quoted(*domain)));
    }
    model_ = std::make_shared<FusedModel>(outer_, graph);
    return model_->is_cached();
  });
  Tell(graph, outcome);
  return outcome.is_rewritten;
}

void Provider::Tell(const OrtGraph* graph, const Outcome& outcome) const {
  last_outcome = outcome;
  const std::string path = Get<const char*>(api->Graph_GetModelPath, graph);
  const std::string model = path.empty() ? "a model given as bytes" : path;
  if (Report(model, outcome)) return;
  const OrtLoggingLevel level =
      outcome.is_warning ? ORT_LOGGING_LEVEL_WARNING : ORT_LOGGING_LEVEL_INFO;
  const std::string line = Escaped(Join("ort-recurrent: ", model, ": ", outcome.summary));
  Check(api->Logger_LogMessage(logger_, level, line.c_str(), "provider.cc", __LINE__, __func__));
}

}  // namespace ort_recurrent::hosts
