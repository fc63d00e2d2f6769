#include "hosts/probes.h"

#include <cstring>
#include <numbers>

#include "hosts/onnx_fields.h"
#include "hosts/outcome.h"

namespace ort_recurrent::hosts {
namespace {

using ort::api;
using ort::Check;
using ort::Get;
using ort::Owned;

constexpr float kMark = std::numbers::pi_v<float>;

// Every value in it is one float32 of rank 4.
class Probe {
 public:
  void AddInput(const std::string& name) { graph_.Nested(onnx::Graph::kInput, ValueNamed(name)); }
  void AddOutput(const std::string& name) { graph_.Nested(onnx::Graph::kOutput, ValueNamed(name)); }
  void AddWeight(const std::string& name) {
    const std::string_view data(reinterpret_cast<const char*>(&kMark), sizeof kMark);
    graph_.Nested(onnx::Graph::kInitializer,
                  onnx::TensorOf(name, DataType::kFloat32, shape_, data));
  }
  // Its result is an output, with the name of the op.
  void AddNode(const char* op, const Strings& inputs, Message node = {}) {
    for (const std::string& input : inputs) node.Text(onnx::Node::kInput, input);
    graph_.Nested(onnx::Graph::kNode, node.Text(onnx::Node::kOutput, op).Text(onnx::Node::kOp, op));
    AddOutput(op);
  }

  // Returns null if it does not start.
  Owned<OrtSession> Start(const OrtEnv* environment, OrtSessionOptions* options) const {
    UseNoThreads(options);
    Check(api->SetSessionGraphOptimizationLevel(options, ORT_DISABLE_ALL));
    const std::string model = Message()
                                  .Number(onnx::Model::kIrVersion, 8)
                                  .Nested(onnx::Model::kOpset, onnx::OpsetOf("", 17))
                                  .Nested(onnx::Model::kGraph, graph_)
                                  .Joined();
    OrtSession* session = nullptr;
    ort::Succeeded(
        api->CreateSessionFromArray(environment, model.data(), model.size(), options, &session));
    return {session, api->ReleaseSession};
  }

 private:
  Message ValueNamed(const std::string& name) const {
    return onnx::ValueOf(name, onnx::TensorTypeOf(DataType::kFloat32, &shape_));
  }

  const Ints shape_ = {1, 1, 1, 1};
  Message graph_ = Message().Text(onnx::Graph::kName, "probe");
};

Owned<OrtSessionOptions> SilentCopyOf(const OrtSessionOptions* options, const char* role) {
  Owned<OrtSessionOptions> copy = CopyOf(options);
  Check(api->AddSessionConfigEntry(copy.get(), kRoleEntry, role));
  Check(api->DisableProfiling(copy.get()));
  Check(api->SetSessionLogSeverityLevel(copy.get(), ORT_LOGGING_LEVEL_FATAL));
  return copy;
}

}  // namespace

Owned<OrtSessionOptions> CopyOf(const OrtSessionOptions* options) {
  return {options ? Get<OrtSessionOptions*>(api->CloneSessionOptions, options)
                  : Get<OrtSessionOptions*>(api->CreateSessionOptions),
          api->ReleaseSessionOptions};
}

Owned<OrtSessionOptions> HiddenCopyOf(const OrtSessionOptions* options) {
  Owned<OrtSessionOptions> copy = SilentCopyOf(options, kTakesNothing);
  Check(api->SetOptimizedModelFilePath(copy.get(), ""));
  return copy;
}

void UseNoThreads(OrtSessionOptions* options) {
  Check(api->SetIntraOpNumThreads(options, 1));
  Check(api->SetSessionExecutionMode(options, ORT_SEQUENTIAL));
}

// A provider is seen if it takes one of these common nodes.
void CheckOnlyCpu(const OrtEnv* environment, const OrtSessionOptions* options) {
  const std::string x = "ort_recurrent.x", weight = "ort_recurrent.weight";
  Probe probe;
  probe.AddInput(x);
  probe.AddWeight(weight);
  for (const char* op : {"Conv", "MatMul", "Add", "Mul"}) probe.AddNode(op, {x, weight});
  for (const char* op : {"Relu", "Sigmoid", "Softmax"}) probe.AddNode(op, {x});
  const Owned<OrtSessionOptions> copy = HiddenCopyOf(options);
  constexpr char kRecords[] = "session.record_ep_graph_assignment_info";
  if (ort::ConfigEntry(copy.get(), kRecords) != "1")
    Check(api->AddSessionConfigEntry(copy.get(), kRecords, "1"));
  const Owned<OrtSession> session = probe.Start(environment, copy.get());
  if (!session) throw LeftAlone("the options do not suit any other model");

  const OrtEpAssignedSubgraph* const* parts;
  size_t count;
  Check(api->Session_GetEpGraphAssignmentInfo(session.get(), &parts, &count));
  for (size_t i = 0; i < count; ++i) {
    const std::string_view name = Get<const char*>(api->EpAssignedSubgraph_GetEpName, parts[i]);
    if (name != "CPUExecutionProvider") throw LeftAlone(kOtherProvider);
  }
}

void CheckSuppliesNone(const OrtEnv* environment, const OrtSessionOptions* options,
                       const Strings& initializers) {
  if (initializers.empty()) return;
  Probe probe;
  std::vector<const char*> names;
  for (const std::string& name : initializers) {
    probe.AddWeight(name);
    probe.AddOutput(name);
    names.push_back(name.c_str());
  }
  const Owned<OrtSession> session = probe.Start(environment, HiddenCopyOf(options).get());
  std::vector<OrtValue*> values(names.size());
  bool are_marks = session && ort::Succeeded(api->Run(session.get(), nullptr, nullptr, nullptr, 0,
                                                      names.data(), names.size(), values.data()));
  for (OrtValue* const value : values) {
    const Owned<OrtValue> owner(value, api->ReleaseValue);
    are_marks = are_marks && Get<size_t>(api->GetTensorSizeInBytes, value) == sizeof kMark &&
                std::memcmp(ort::Describe(value).data, &kMark, sizeof kMark) == 0;
  }
  if (!are_marks) throw LeftAlone(kOwnWeights);
}

// ORT cannot save a node that a provider has compiled, and no kernel of its own accepts this one.
// So if the options ask for a file, the probe fails before it writes one.
void CheckSavesNothing(const OrtEnv* environment, const OrtSessionOptions* options) {
  Probe probe;
  probe.AddInput("x");
  const Message no_size =
      onnx::AttributeOf("size", onnx::Attribute::kInt).Number(onnx::Attribute::kInt, 0);
  probe.AddNode("LRN", {"x"}, Message().Nested(onnx::Node::kAttribute, no_size));
  if (!probe.Start(environment, SilentCopyOf(options, kTakesProbe).get()))
    throw LeftAlone(kSavesModel);
}

}  // namespace ort_recurrent::hosts
