#include "ort/replay.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "base/cost.h"
#include "ort/lending.h"

namespace ort_recurrent {

// One call of a program: where its tensors were, and their shapes.
class Replay final : public Outputs {
 public:
  void Record(const program::TensorIterator& iterator, std::span<Tensor> inputs,
              const std::vector<bool>& is_constant, Outputs& outputs, ThreadPool& pool) {
    ++calls_;
    iterator_ = &iterator;
    for (size_t i = 0; i < inputs.size(); ++i) {
      inputs_.push_back(Kept(inputs[i].type, inputs[i].data, inputs[i].dims));
      if (!is_constant[i]) variables_.insert(inputs[i].data);
    }
    recorded_outputs_ = &outputs;
    iterator.Run(inputs, *this, &pool);
    recorded_outputs_ = nullptr;
  }

  bool IsWholeRun(ReplayApi::Addresses inputs, ReplayApi::Addresses outputs) const {
    if (calls_ != 1 || recorded_outputs_) return false;
    const AddressSet bound(inputs.data, inputs.data + inputs.count);
    AddressSet written;
    for (const auto& [index, output] : outputs_) written.insert(output.data);
    return std::ranges::includes(bound, variables_, std::less<const void*>()) &&
           written == AddressSet(outputs.data, outputs.data + outputs.count);
  }

  bool IsWorthThreads() const {
    return iterator_->RoughCycles(inputs_) > cost::kCyclesWorthOrtsThreads;
  }

  void Run() {
    arguments_ = inputs_;
    iterator_->Run(arguments_, *this, nullptr);
  }

  void* Allocate(size_t index, DataType type, Dims dims) override {
    if (recorded_outputs_)
      outputs_[index] = Kept(type, recorded_outputs_->Allocate(index, type, dims), dims);
    const Tensor& output = outputs_.at(index);
    if (!std::ranges::equal(output.dims, dims)) Fail("output ", index, " has changed its shape");
    return const_cast<void*>(output.data);
  }

 private:
  using AddressSet = std::set<const void*>;

  Tensor Kept(DataType type, const void* data, Dims dims) {
    return {type, data, shapes_.emplace_back(dims.begin(), dims.end())};
  }

  size_t calls_ = 0;
  const program::TensorIterator* iterator_ = nullptr;
  Outputs* recorded_outputs_ = nullptr;  // while it records, and for good if that fails
  std::vector<Ints> shapes_;             // a list keeps its address when it moves
  std::vector<Tensor> inputs_, arguments_;
  AddressSet variables_;  // of the inputs that are not constants
  std::map<size_t, Tensor> outputs_;
};

namespace ort {
namespace {

thread_local Replay* recording = nullptr;

void StartRecording() { delete std::exchange(recording, new (std::nothrow) Replay); }

Replay* StopRecording(ReplayApi::Addresses inputs, ReplayApi::Addresses outputs, bool has_threads) {
  std::unique_ptr<Replay> replay(std::exchange(recording, nullptr));
  try {
    if (!replay || !replay->IsWholeRun(inputs, outputs)) return nullptr;
    return has_threads && replay->IsWorthThreads() ? nullptr : replay.release();
  } catch (const std::exception&) {
    return nullptr;
  }
}

bool RunAgain(Replay* replay) {
  try {
    replay->Run();
    return true;
  } catch (const std::exception&) {
    return false;  // an ordinary run will report it
  }
}

void Release(Replay* replay) { delete replay; }

}  // namespace

const ReplayApi kReplayApi = {StartRecording, StopRecording, RunAgain, Release, Lend};

void RunAndRecord(const program::TensorIterator& iterator, std::span<Tensor> inputs,
                  const std::vector<bool>& is_constant, Outputs& outputs, ThreadPool& pool) {
  if (!recording) return iterator.Run(inputs, outputs, &pool);
  recording->Record(iterator, inputs, is_constant, outputs, pool);
}

}  // namespace ort
}  // namespace ort_recurrent
