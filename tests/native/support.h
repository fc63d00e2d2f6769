// Tensors, outputs, attributes and a thread pool for driving the core without ORT or Python.
#pragma once

#include <map>
#include <thread>
#include <vector>

#include "base/attributes.h"
#include "base/tensor.h"
#include "base/threads.h"

namespace ort_recurrent::testing {

// Exactly as large as its shape, so that a sanitizer sees any overrun.
struct OwnedTensor {
  OwnedTensor() = default;
  OwnedTensor(DataType element, Ints shape) : type(element), dims(std::move(shape)) {
    for (const int64_t dim : dims) count = CheckedProduct(count, size_t(dim));
    bytes.resize(count * SizeOf(type));
  }

  template <class T>
  T* As() {
    return reinterpret_cast<T*>(bytes.data());
  }
  operator Tensor() const { return {type, bytes.data(), dims}; }

  DataType type = DataType::kAbsent;
  Ints dims;
  size_t count = 1;
  std::vector<std::byte> bytes;
};

struct OwnedOutputs final : Outputs {
  void* Allocate(size_t index, DataType type, Dims dims) override {
    double count = 1;
    for (const int64_t dim : dims) count *= double(dim);
    if (count > 1e6) throw std::bad_alloc();
    return (tensors[index] = {type, {dims.begin(), dims.end()}}).bytes.data();
  }

  std::map<size_t, OwnedTensor> tensors;
};

using AttributeMap = std::map<std::string, Attribute>;

inline Attributes AttributesOf(const AttributeMap& given) {
  return Attributes([&given](const std::string& name) -> std::optional<Attribute> {
    const auto found = given.find(name);
    return found == given.end() ? std::nullopt : std::optional(found->second);
  });
}

// With one thread it runs its tasks in turn, as ORT's may.
struct Pool final : ThreadPool {
  explicit Pool(size_t size) : threads(size) {}

  void Run(size_t count, void (*task)(void*, size_t), void* context) override {
    std::atomic<size_t> next{0};
    const auto work = [&] {
      for (size_t i; (i = next++) < count;) task(context, i);
    };
    std::vector<std::thread> others;
    for (size_t i = 1; i < threads; ++i) others.emplace_back(work);
    work();
    for (std::thread& other : others) other.join();
  }

  size_t threads;
};

}  // namespace ort_recurrent::testing
