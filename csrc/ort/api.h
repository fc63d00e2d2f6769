// ORT's C API, and the two-way translation between its statuses and our exceptions.
#pragma once

#include <onnxruntime_c_api.h>

#include <exception>
#include <new>
#include <optional>
#include <string>

#include "base/error.h"

namespace ort_recurrent::ort {

// The first with KernelInfoGetAttributeArray_string. Asking for no more lets one binary serve
// every later release.
inline constexpr uint32_t kApiVersion = 25;

// Set at registration, before any other use.
inline const OrtApi* api = nullptr;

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

// ORT's getters of text are asked once for the size, with its NUL, and again for the bytes.
template <class Get>
std::optional<std::string> ReadText(const Get& get) {
  size_t size = 0;
  if (!Succeeded(get(nullptr, &size))) return std::nullopt;
  std::string text(size, '\0');
  Check(get(text.data(), &size));
  text.resize(size ? size - 1 : 0);
  return text;
}

// No exception may cross into ORT. `subject` opens the message.
template <class Body>
OrtStatus* Guarded(const std::string& subject, const Body& body) noexcept {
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
