#include "base/shared_weights.h"

#include <mutex>
#include <string_view>
#include <unordered_map>
#include <vector>

#if !defined(_WIN32)
#include <pthread.h>
#endif

namespace ort_recurrent {
namespace {

struct Copy;

struct Registry {
  Registry();

  std::mutex mutex;
  std::unordered_multimap<size_t, std::weak_ptr<Copy>> copies;  // by the hash of their bytes
};

// Never destroyed: a session may outlive the static objects.
Registry& registry = *new Registry;

Registry::Registry() {
#if !defined(_WIN32)
  // A child must not inherit the lock from a thread that it does not have.
  const auto unlock = [] { registry.mutex.unlock(); };
  pthread_atfork([] { registry.mutex.lock(); }, unlock, unlock);
#endif
}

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

}  // namespace

std::shared_ptr<std::byte> ShareWeights(Buffer packed) {
  const std::string_view bytes = BytesOf(packed.data(), packed.size());
  const size_t hash = std::hash<std::string_view>()(bytes);

  // A copy's destructor takes the lock, so these must outlive it.
  std::vector<std::shared_ptr<Copy>> candidates;
  std::shared_ptr<Copy> added;
  const std::lock_guard lock(registry.mutex);
  for (auto [entry, end] = registry.copies.equal_range(hash); entry != end; ++entry) {
    std::shared_ptr<Copy>& copy = candidates.emplace_back();
    copy = entry->second.lock();
    if (copy && BytesOf(copy->data.get(), copy->size) == bytes) return {copy, copy->data.get()};
  }
  added = std::make_shared<Copy>();
  added->hash = hash;
  added->size = packed.size();
  added->data = KeepAsWeights(std::move(packed));
  registry.copies.emplace(hash, added);
  return {added, added->data.get()};
}

}  // namespace ort_recurrent
