// Runs a session's only node without going through ONNX Runtime. On a small model, ORT's own work
// for each call takes a quarter of the time.
//
// Streams in Python and in C take their steps with this, and the provider its calls. So it names
// none of ORT's types but these three, and its functions are exported.
#pragma once

#include <memory>

#include "base/attributes.h"
#include "base/exported.h"
#include "base/loans.h"
#include "base/tensor.h"

struct OrtApi;
struct OrtKernelContext;
struct OrtStatus;

namespace ort_recurrent {

class ThreadPool;

namespace program {
class Reserve;
class TensorIterator;
}  // namespace program

namespace ort {

// A TensorIterator, and its place in the graph. It lasts as long as its session.
struct ProgramNode {
  const program::TensorIterator* iterator;
  std::string subject;  // opens its errors
  // By run-time input. A constant is absent unless the input never changes.
  Strings input_names;
  std::vector<Tensor> constants;
  Strings output_names;
};

// Sees the programs that this thread loads or runs while it exists.
class ORT_RECURRENT_EXPORT NodeWatch {
 public:
  NodeWatch();
  NodeWatch(const NodeWatch&) = delete;
  ~NodeWatch();

  static void Note(const ProgramNode& node);
  // Null unless it has seen one, once.
  const ProgramNode* only() const { return count_ == 1 ? last_ : nullptr; }

 private:
  NodeWatch* const outer_;
  const ProgramNode* last_ = nullptr;
  size_t count_ = 0;
};

class ORT_RECURRENT_EXPORT DirectCall {
 public:
  // Returns null unless there is a node, which gives all of the session's outputs and reads only
  // its inputs. Tensors are given to the call in the order of these names.
  static std::unique_ptr<DirectCall> Of(const ProgramNode* node, const Strings& inputs,
                                        const Strings& outputs);

  // Runs on this thread alone. Only one thread may do so at a time.
  void Run(std::span<const Tensor> inputs, Outputs& outputs, program::Reserve* reserve = nullptr);
  // Runs as another node's kernel, on the threads of that node's session. Many may do so at once.
  OrtStatus* Compute(const OrtApi* api, OrtKernelContext* context) const noexcept;

  // Returns whether the call is long enough to gain from threads, which only ORT has.
  bool IsWorthThreads(std::span<const Tensor> inputs);
  // Returns whether the node's runs so far have met more than one thread.
  bool HasMetThreads() const;

 private:
  explicit DirectCall(const ProgramNode& node) : node_(node) {}
  void Gather(std::span<const Tensor> inputs);

  const ProgramNode& node_;
  // For each of the node's inputs and outputs, its place among the session's, if it has one.
  std::vector<std::optional<size_t>> input_places_, output_places_;
  std::vector<Tensor> arguments_;
};

// Offers caches to the programs that this thread runs from now on, through ORT. Null ends that.
ORT_RECURRENT_EXPORT void Lend(Lending* lending);

// Under the provider, a session's own metadata is the original's, which records no state. Setting
// this dynamic option makes the provider put the rewritten model's in this thread's answer.
inline constexpr char kAskStateOption[] = "ort_recurrent.ask_state";
ORT_RECURRENT_EXPORT std::string& StateAnswer();

}  // namespace ort
}  // namespace ort_recurrent
