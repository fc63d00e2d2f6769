#include "base/weight_slabs.h"

#include <cstring>
#include <list>

#include "base/free_list.h"
#include "base/mutex.h"

namespace ort_recurrent {
namespace {

constexpr size_t kSlabBytes = 4 * kHugePage;
constexpr size_t kSmallestInSlab = 64 << 10;

struct Slab {
  Buffer memory{kSlabBytes};
  FreeList ranges{kSlabBytes};
  size_t live_bytes = 0;
  // Once it is mostly gaps, it gives their pages back to the system and takes no more matrices.
  bool is_retired = false;
};

struct Place {
  std::list<Slab>::iterator slab;
  size_t offset, bytes;
};

class Slabs {
 public:
  Place Take(size_t bytes) {
    const std::lock_guard lock(mutex_);
    for (auto slab = slabs_.begin();; ++slab) {
      if (slab == slabs_.end()) slab = slabs_.emplace(slab);
      if (slab->is_retired) continue;
      if (const std::optional<size_t> offset = slab->ranges.Take(bytes)) {
        slab->live_bytes += bytes;
        return {slab, *offset, bytes};
      }
    }
  }

  void Return(const Place& place) {
    const std::lock_guard lock(mutex_);
    Slab& slab = *place.slab;
    slab.live_bytes -= place.bytes;
    if (slab.live_bytes == 0) return void(slabs_.erase(place.slab));
    slab.ranges.Return(place.offset, place.bytes);
    const size_t wasted = slab.ranges.high_water() - slab.live_bytes;
    slab.is_retired |= wasted > std::max(slab.live_bytes, kHugePage / 2);
    if (!slab.is_retired) return;
    for (const auto& [offset, bytes] : slab.ranges.gaps()) slab.memory.Discard(offset, bytes);
  }

 private:
  ForkSafeMutex mutex_;
  std::list<Slab> slabs_;
};

// Never destroyed: a session may outlive the static objects.
Slabs& slabs = *new Slabs;

}  // namespace

std::shared_ptr<std::byte> KeepAsWeights(Buffer packed) {
  if (packed.size() < kSmallestInSlab || packed.size() > kHugePage) {
    const auto own = std::make_shared<Buffer>(std::move(packed));
    return {own, own->data()};
  }
  const Place place = slabs.Take(RoundUp(packed.size(), kCacheLine));
  std::byte* const data = place.slab->memory.data() + place.offset;
  std::memcpy(data, packed.data(), packed.size());
  return {data, [place](std::byte*) { slabs.Return(place); }};
}

}  // namespace ort_recurrent
