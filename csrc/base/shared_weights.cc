#include "base/shared_weights.h"

#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/mutex.h"
#include "base/weight_slabs.h"

namespace ort_recurrent {
namespace {

struct Copy;

struct Registry {
  ForkSafeMutex mutex;
  std::unordered_multimap<size_t, std::weak_ptr<Copy>> copies;  // by the hash of their bytes
};

// Never destroyed: a session may outlive the static objects.
Registry& registry = *new Registry;

struct Copy {
  ~Copy() {
    const std::lock_guard lock(registry.mutex);
    auto [entry, end] = registry.copies.equal_range(hash);
    while (entry != end) {
      entry = entry->second.expired() ? registry.copies.erase(entry) : std::next(entry);
    }
  }

  size_t hash = 0;
  size_t size = 0;
  std::shared_ptr<std::byte> data;
};

std::string_view BytesOf(const std::byte* data, size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

// Returns the copy of these bytes. If there is none, it enters and returns `added`, which may be
// null.
std::shared_ptr<Copy> FindOrAdd(size_t hash, std::string_view bytes,
                                const std::shared_ptr<Copy>& added) {
  // A copy's destructor takes the lock, so these must outlive it.
  std::vector<std::shared_ptr<Copy>> candidates;
  const std::lock_guard lock(registry.mutex);
  for (auto [entry, end] = registry.copies.equal_range(hash); entry != end; ++entry) {
    std::shared_ptr<Copy>& copy = candidates.emplace_back();
    copy = entry->second.lock();
    if (copy && BytesOf(copy->data.get(), copy->size) == bytes) return copy;
  }
  if (added) registry.copies.emplace(hash, added);
  return added;
}

}  // namespace

std::shared_ptr<std::byte> ShareWeights(Buffer packed) {
  const std::string_view bytes = BytesOf(packed.data(), packed.size());
  const size_t hash = std::hash<std::string_view>()(bytes);

  if (const auto known = FindOrAdd(hash, bytes, nullptr)) return {known, known->data.get()};
  const auto added = std::make_shared<Copy>();
  added->hash = hash;
  added->size = packed.size();
  added->data = KeepAsWeights(std::move(packed));
  // Another thread may have added the same meanwhile.
  const auto kept = FindOrAdd(hash, BytesOf(added->data.get(), added->size), added);
  return {kept, kept->data.get()};
}

}  // namespace ort_recurrent
