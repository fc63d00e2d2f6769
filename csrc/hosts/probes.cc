#include "hosts/probes.h"

#include <array>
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

constexpr char kInput[] = "ort_recurrent.x";
constexpr std::array<int64_t, 4> kShape = {1, 1, 1, 1};
constexpr float kMark = std::numbers::pi_v<float>;

// Every value in it is one float32 of rank 4.
class Probe {
 public:
  void AddInput(const std::string& name) { graph_.Nested(onnx::Graph::kInput, ValueNamed(name)); }
  void AddOutput(const std::string& name) { graph_.Nested(onnx::Graph::kOutput, ValueNamed(name)); }
  void AddWeight(const std::string& name) {
    const std::string_view data(reinterpret_cast<const char*>(&kMark), sizeof kMark);
    graph_.Nested(onnx::Graph::kInitializer,
                  onnx::TensorOf(name, DataType::kFloat32, kShape, data));
  }
  void AddExternalWeight(const std::string& name) {
    graph_.Nested(onnx::Graph::kInitializer, onnx::ExternalTensorOf(name, name));
    graph_.Nested(onnx::Graph::kOutput,
                  onnx::ValueOf(name, onnx::TensorTypeOf(DataType::kFloat32, nullptr)));
  }
  void AddNode(const char* op, const Strings& inputs, Message node = {}) {
    for (const std::string& input : inputs) node.Text(onnx::Node::kInput, input);
    const std::string result = Join("ort_recurrent.", op);
    graph_.Nested(onnx::Graph::kNode,
                  node.Text(onnx::Node::kOutput, result).Text(onnx::Node::kOp, op));
    AddOutput(result);
  }

  // Returns null if it does not start, and then sets `error`.
  Owned<OrtSession> Start(const OrtEnv* environment, OrtSessionOptions* options) {
    UseNoThreads(options);
    Check(api->SetSessionGraphOptimizationLevel(options, ORT_DISABLE_ALL));
    constexpr char kRecords[] = "session.record_ep_graph_assignment_info";
    if (ort::ConfigEntry(options, kRecords) != "1")
      Check(api->AddSessionConfigEntry(options, kRecords, "1"));
    const std::string model = Message()
                                  .Number(onnx::Model::kIrVersion, 8)
                                  .Nested(onnx::Model::kOpset, onnx::OpsetOf("", 17))
                                  .Nested(onnx::Model::kGraph, graph_)
                                  .Joined();
    OrtSession* session = nullptr;
    const Owned<OrtStatus> status(
        api->CreateSessionFromArray(environment, model.data(), model.size(), options, &session),
        api->ReleaseStatus);
    if (status) error = api->GetErrorMessage(status.get());
    return {session, api->ReleaseSession};
  }

  std::string error;

 private:
  Message ValueNamed(const std::string& name) const {
    const Ints shape(kShape.begin(), kShape.end());
    return onnx::ValueOf(name, onnx::TensorTypeOf(DataType::kFloat32, &shape));
  }

  Message graph_ = Message().Text(onnx::Graph::kName, "probe");
};

Owned<OrtSessionOptions> SilentCopyOf(const OrtSessionOptions* options, const char* role) {
  Owned<OrtSessionOptions> copy = CopyOf(options);
  Check(api->AddSessionConfigEntry(copy.get(), kRoleEntry, role));
  Check(api->DisableProfiling(copy.get()));
  Check(api->SetSessionLogSeverityLevel(copy.get(), ORT_LOGGING_LEVEL_FATAL));
  return copy;
}

// Another provider is seen if it takes one of these.
Probe WithCommonNodes() {
  const std::string weight = "ort_recurrent.weight";
  Probe probe;
  probe.AddInput(kInput);
  probe.AddWeight(weight);
  for (const char* op : {"Conv", "MatMul", "Add", "Mul"}) probe.AddNode(op, {kInput, weight});
  for (const char* op : {"Relu", "Sigmoid", "Softmax"}) probe.AddNode(op, {kInput});
  return probe;
}

void CheckWhoTookNodes(const OrtSession* probe) {
  const OrtEpAssignedSubgraph* const* parts;
  size_t count;
  Check(api->Session_GetEpGraphAssignmentInfo(probe, &parts, &count));
  for (size_t i = 0; i < count; ++i) {
    const std::string_view name = Get<const char*>(api->EpAssignedSubgraph_GetEpName, parts[i]);
    if (name != "CPUExecutionProvider" && name != kProviderName)
      throw LeftAlone(Join("the options have a provider other than the CPU: ", name));
  }
}

// Runs the probe, and returns whether these weights are still what it gave them.
bool AreMarks(OrtSession* probe, const Strings& weights) {
  if (weights.empty()) return true;
  const Owned<OrtValue> input(
      Get<OrtValue*>(api->CreateTensorAsOrtValue,
                     Get<OrtAllocator*>(api->GetAllocatorWithDefaultOptions), kShape.data(),
                     kShape.size(), ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT),
      api->ReleaseValue);
  *static_cast<float*>(Get<void*>(api->GetTensorMutableData, input.get())) = 0;
  const char* const input_name = kInput;
  const OrtValue* const input_value = input.get();
  std::vector<OrtValue*> values(weights.size());
  bool are_marks =
      ort::Succeeded(api->Run(probe, nullptr, &input_name, &input_value, 1,
                              ort::PointersTo(weights).data(), values.size(), values.data()));
  for (OrtValue* const value : values) {
    const Owned<OrtValue> owner(value, api->ReleaseValue);
    are_marks = are_marks && Get<size_t>(api->GetTensorSizeInBytes, value) == sizeof kMark &&
                std::memcmp(ort::Describe(value).data, &kMark, sizeof kMark) == 0;
  }
  return are_marks;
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

void CheckOnlyCpu(const OrtEnv* environment, const OrtSessionOptions* options) {
  const Owned<OrtSession> session =
      WithCommonNodes().Start(environment, HiddenCopyOf(options).get());
  if (!session) throw LeftAlone("the options do not suit any other model");
  CheckWhoTookNodes(session.get());
}

void CheckOptionsOfProvider(const OrtEnv* environment, const OrtSessionOptions* options,
                            const Strings& initializers) {
  Probe probe = WithCommonNodes();
  for (const std::string& name : initializers) {
    probe.AddWeight(name);
    probe.AddOutput(name);
  }
  // ORT cannot save a node that a provider has compiled, and no kernel of its own accepts this one.
  // So if the options ask for a file, the probe fails before it writes one.
  Probe unsavable = probe;
  const Message no_size =
      onnx::AttributeOf("size", onnx::Attribute::kInt).Number(onnx::Attribute::kInt, 0);
  unsavable.AddNode(kProbeOp, {kInput}, Message().Nested(onnx::Node::kAttribute, no_size));
  const Owned<OrtSession> session =
      unsavable.Start(environment, SilentCopyOf(options, kTakesProbe).get());
  if (!session)
    throw LeftAlone(probe.Start(environment, HiddenCopyOf(options).get()) ? kSavesModel
                                                                          : kOwnWeights);
  CheckWhoTookNodes(session.get());
  if (!AreMarks(session.get(), initializers)) throw LeftAlone(kOwnWeights);
}

// With any such files, ORT looks for no other on disk.
void CheckHoldsNoFiles(const OrtEnv* environment, const OrtSessionOptions* options) {
  Probe probe;
  probe.AddExternalWeight("ort_recurrent.absent");
  probe.Start(environment, HiddenCopyOf(options).get());
  if (probe.error.find("not found from the table") != std::string::npos)
    throw LeftAlone(kOwnWeights);
}

}  // namespace ort_recurrent::hosts
