// ORT's C API, and the two-way translation between its statuses and our exceptions.
#pragma once

#include <onnxruntime_c_api.h>

#include <exception>
#include <memory>
#include <new>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/tensor.h"

namespace ort_recurrent::ort {

// The first with KernelInfoGetAttributeArray_string. Asking for no more lets one binary serve
// every later release.
inline constexpr uint32_t kApiVersion = 25;

// A process may hold several runtimes, so each way into our code sets this to its caller's.
inline thread_local const OrtApi* api = nullptr;

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

inline bool Succeeded(OrtStatus* status) {
  if (status) api->ReleaseStatus(status);
  return !status;
}

inline void Check(OrtStatus* status) {
  if (!status) return;
  const std::string message = api->GetErrorMessage(status);
  api->ReleaseStatus(status);
  throw std::runtime_error(message);
}

// Calls a function of ORT's whose last parameter is its result.
template <class Result, class Function, class... Arguments>
Result Get(Function function, Arguments... arguments) {
  Result result{};
  Check(function(arguments..., &result));
  return result;
}

// ORT's getters of text are asked once for the size, with its NUL, and again for the bytes.
template <class Getter>
std::optional<std::string> ReadText(const Getter& get) {
  size_t size = 0;
  if (!Succeeded(get(nullptr, &size))) return std::nullopt;
  std::string text(size, '\0');
  Check(get(text.data(), &size));
  text.resize(size ? size - 1 : 0);
  return text;
}

inline std::optional<std::string> ConfigEntry(const OrtSessionOptions* options, const char* key) {
  return ReadText(
      [&](char* out, size_t* size) { return api->GetSessionConfigEntry(options, key, out, size); });
}

inline std::vector<const char*> PointersTo(const std::vector<std::string>& names) {
  std::vector<const char*> pointers;
  for (const std::string& name : names) pointers.push_back(name.c_str());
  return pointers;
}

// The result is absent for null, and lasts as long as the value.
inline Tensor Describe(const OrtValue* value) {
  if (!value) return {};
  ONNXTensorElementDataType type;
  const int64_t* dims;
  size_t rank;
  Check(api->GetTensorElementTypeAndShapeDataReference(value, &type, &dims, &rank));
  return {DataType(type), Get<const void*>(api->GetTensorData, value), {dims, rank}};
}

// No exception may cross into ORT. `subject` opens the message.
template <class Body>
OrtStatus* Guarded(std::string_view subject, const Body& body) noexcept {
  try {
    try {
      body();
      return nullptr;
    } catch (const std::invalid_argument& error) {
      return api->CreateStatus(ORT_INVALID_ARGUMENT, Join(subject, ": ", error.what()).c_str());
    } catch (const std::bad_alloc&) {
      return api->CreateStatus(ORT_FAIL, Join(subject, ": out of memory").c_str());
    } catch (const std::exception& error) {
      return api->CreateStatus(ORT_FAIL, Join(subject, ": ", error.what()).c_str());
    }
  } catch (...) {
    return api->CreateStatus(ORT_FAIL, "ort_recurrent: out of memory");
  }
}

}  // namespace ort_recurrent::ort
