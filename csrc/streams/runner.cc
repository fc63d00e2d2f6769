#include "streams/runner.h"

namespace ort_recurrent::streams {
namespace {

using ort::api;
using ort::Get;
using ort::Owned;

class HeldOutputs final : public Outputs {
 public:
  explicit HeldOutputs(std::span<HeldTensor> results) : results_(results) {}

  void* Allocate(size_t index, DataType type, Dims dims) override {
    return results_[index].Resize(type, dims);
  }

 private:
  std::span<HeldTensor> results_;
};

Owned<OrtValue> ValueOver(const Tensor& tensor, const OrtMemoryInfo* memory) {
  return {
      Get<OrtValue*>(api->CreateTensorWithDataAsOrtValue, memory, const_cast<void*>(tensor.data),
                     CheckedBytes(tensor.type, tensor.dims), tensor.dims.data(), tensor.dims.size(),
                     ONNXTensorElementDataType(tensor.type)),
      api->ReleaseValue};
}

}  // namespace

Runner::Runner(const OrtApi* api, OrtSession* session, const Ports& ports)
    : api_(api), session_(session), ports_(ports) {}

void Runner::Run(std::span<const Tensor> feeds, std::span<HeldTensor> results) {
  if (!direct_) return RunThroughOrt(feeds, results);
  try {
    HeldOutputs outputs(results);
    if (CanRunDirectly(feeds)) return direct_->Run(feeds, outputs, reserve_.get());
  } catch (const std::invalid_argument&) {
    // ORT's run gives the same error, and names the node.
    if (reserve_ && reserve_->is_filling) throw;
  }
  RunThroughOrt(feeds, results);
}

bool Runner::CanRunDirectly(std::span<const Tensor> feeds) {
  for (size_t i = 0; i < feeds.size(); ++i) {
    if (was_fed_[i] && !feeds[i]) return false;
  }
  return reserve_ || !direct_->HasMetThreads() || !direct_->IsWorthThreads(feeds);
}

void Runner::RunThroughOrt(std::span<const Tensor> feeds, std::span<HeldTensor> results) {
  api = api_;
  const Owned<OrtMemoryInfo> memory(
      Get<OrtMemoryInfo*>(api->CreateCpuMemoryInfo, OrtDeviceAllocator, OrtMemTypeDefault),
      api->ReleaseMemoryInfo);
  std::vector<Owned<OrtValue>> owned;
  owned.reserve(feeds.size() + results.size());
  std::vector<const char*> input_names, output_names;
  std::vector<const OrtValue*> inputs;
  for (size_t i = 0; i < feeds.size(); ++i) {
    if (!feeds[i]) continue;
    input_names.push_back(ports_.inputs[i].name.c_str());
    inputs.push_back(owned.emplace_back(ValueOver(feeds[i], memory.get())).get());
  }
  for (const Port& port : ports_.outputs) output_names.push_back(port.name.c_str());

  std::vector<OrtValue*> outputs(results.size());
  const ort::NodeWatch watch;
  ort::Check(api->Run(session_, nullptr, input_names.data(), inputs.data(), inputs.size(),
                      output_names.data(), outputs.size(), outputs.data()));
  for (OrtValue* output : outputs) owned.emplace_back(output, api->ReleaseValue);
  for (size_t i = 0; i < outputs.size(); ++i) results[i].Assign(ort::Describe(outputs[i]));

  if (!was_fed_.empty()) return;
  Strings fed;
  for (size_t i = 0; i < feeds.size(); ++i) {
    was_fed_.push_back(bool(feeds[i]));
    fed.push_back(feeds[i] ? ports_.inputs[i].name : "");
  }
  direct_ =
      ort::DirectCall::Of(watch.only(), fed, Strings(output_names.begin(), output_names.end()));
}

program::Reserve* Runner::GoRealTime() {
  if (direct_ && !reserve_) reserve_ = std::make_unique<program::Reserve>();
  return reserve_.get();
}

}  // namespace ort_recurrent::streams
