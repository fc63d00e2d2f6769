// Reads a model's metadata through ORT.
#pragma once

#include "ort/api.h"

namespace ort_recurrent::ort {

// The graph pass writes these. docs/streaming.md has their forms.
inline constexpr char kStateKey[] = "ort_recurrent.state";
inline constexpr char kTimingKey[] = "ort_recurrent.timing";

// Calls a getter that allocates its text, or gives null if it has none.
template <class Getter>
std::optional<std::string> TakeText(const Getter& get) {
  OrtAllocator* const allocator = Get<OrtAllocator*>(api->GetAllocatorWithDefaultOptions);
  const auto free = [&](char* text) { allocator->Free(allocator, text); };
  const std::unique_ptr<char, decltype(free)> text(Get<char*>(get, allocator), free);
  return text ? std::optional<std::string>(text.get()) : std::nullopt;
}

// Takes the metadata over.
inline std::optional<std::string> MetadataEntry(OrtModelMetadata* metadata, const char* key) {
  const Owned<OrtModelMetadata> owner(metadata, api->ReleaseModelMetadata);
  return TakeText([&](OrtAllocator* allocator, char** text) {
    return api->ModelMetadataLookupCustomMetadataMap(metadata, allocator, key, text);
  });
}

inline std::optional<std::string> MetadataEntry(const OrtSession* session, const char* key) {
  return MetadataEntry(Get<OrtModelMetadata*>(api->SessionGetModelMetadata, session), key);
}

}  // namespace ort_recurrent::ort
