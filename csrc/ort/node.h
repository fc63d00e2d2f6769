// A node as ORT shows it to a kernel, at load and at run time, in the core's own terms.
#pragma once

#include "base/attributes.h"
#include "base/tensor.h"
#include "base/threads.h"
#include "ort/api.h"

namespace ort_recurrent::ort {

class NodeInfo {
 public:
  explicit NodeInfo(const OrtKernelInfo* info) : info_(info) {}

  // Opens each of the node's errors.
  std::string Subject(const char* op_name) const;
  // Its name, or else its first output's.
  std::string Label() const;
  std::optional<std::string> SessionSetting(const char* key) const;
  size_t input_count() const;
  size_t output_count() const;
  std::string InputName(size_t index) const;         // empty for one that is left out
  std::string OutputName(size_t index) const;        // likewise
  Tensor Constant(size_t index) const;               // absent unless it never changes
  std::vector<Tensor> Constants() const;             // for every input
  std::vector<size_t> FreeAxes(size_t index) const;  // of an input, as far as ORT knows its shape
  Attributes attributes() const;

 private:
  std::string Name() const;
  std::string FirstOutputName() const;

  const OrtKernelInfo* info_;
};

class Call final : public Outputs, public ThreadPool {
 public:
  Call(OrtKernelContext* context, size_t output_count)
      : context_(context), output_count_(output_count) {}

  Tensor Input(size_t index) const;
  // ORT allocates an output as the type that the model declares, which may be a lie.
  void* Allocate(size_t index, DataType type, Dims dims) override;
  void Run(size_t count, void (*task)(void*, size_t), void* context) override;

 private:
  OrtKernelContext* context_;
  size_t output_count_;
};

}  // namespace ort_recurrent::ort
