#include "base/memory.h"

#include <algorithm>
#include <atomic>
#include <cstdint>

#if defined(__linux__)
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace ort_recurrent {
namespace {

constexpr std::align_val_t kAlignment{kCacheLine};
#if defined(ORT_RECURRENT_SANITIZED)
constexpr size_t kLargestKeptScratch = 0;  // a roomy old buffer would hide an overrun
#else
constexpr size_t kLargestKeptScratch = size_t{32} << 20;
#endif

// No lock, so a process may fork at any moment.
struct ScratchShelf {
  std::atomic<Buffer*> slots[32] = {};

  ~ScratchShelf() {
    for (auto& slot : slots) delete slot.exchange(nullptr);
  }
} shelf;

}  // namespace

// Large buffers are mapped afresh: memory that the heap has used before keeps its small pages.
#if defined(MADV_HUGEPAGE) && !defined(ORT_RECURRENT_SANITIZED)
#define ORT_RECURRENT_MAPS_HUGE_PAGES
#endif

Buffer::Buffer(size_t bytes, std::pmr::memory_resource* source) : size_(bytes) {
  if (source) {
    data_ = {static_cast<std::byte*>(source->allocate(bytes, kCacheLine)),
             {nullptr, bytes, source}};
    return;
  }
#if defined(ORT_RECURRENT_MAPS_HUGE_PAGES)
  if (bytes >= kHugePage) {
    // The last part gets a huge page too, if that wastes little of the buffer and of the page.
    const size_t whole = RoundUp(bytes, kHugePage);
    const size_t allowed_waste = std::min(bytes / 8, kHugePage / 4);
    const size_t huge = whole - bytes <= allowed_waste ? whole : whole - kHugePage;
    void* mapping = mmap(nullptr, whole + kHugePage, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED)
      throw std::runtime_error(Join("could not allocate ", bytes, " bytes"));
    data_ = {reinterpret_cast<std::byte*>(RoundUp(reinterpret_cast<uintptr_t>(mapping), kHugePage)),
             {mapping, whole + kHugePage, nullptr}};
    madvise(data(), huge, MADV_HUGEPAGE);
    madvise(data() + huge, whole - huge, MADV_NOHUGEPAGE);  // some systems give them unasked
    return;
  }
#endif
  data_ = {static_cast<std::byte*>(::operator new(bytes, kAlignment, std::nothrow)), {}};
  if (!data_) throw std::runtime_error(Join("could not allocate ", bytes, " bytes"));
}

void Buffer::Free::operator()(std::byte* data) const {
  if (source) return source->deallocate(data, bytes, kCacheLine);
#if defined(ORT_RECURRENT_MAPS_HUGE_PAGES)
  if (mapping) return void(munmap(mapping, bytes));
#endif
  ::operator delete(data, kAlignment);
}

void Buffer::Discard([[maybe_unused]] size_t offset, [[maybe_unused]] size_t bytes) {
#if defined(ORT_RECURRENT_MAPS_HUGE_PAGES)
  const size_t page = size_t(getpagesize());
  const size_t start = RoundUp(offset, page), end = (offset + bytes) / page * page;
  if (!data_.get_deleter().mapping || start >= end) return;
  madvise(data(), size_, MADV_NOHUGEPAGE);  // or the system would fill the gaps in again
  madvise(data() + start, end - start, MADV_DONTNEED);
#endif
}

Scratch::Scratch(size_t bytes, std::pmr::memory_resource* source) {
  if (source) {
    from_source_ = Buffer(bytes, source);
    return;
  }
  for (auto& slot : shelf.slots) {
    if (slot.load(std::memory_order_relaxed)) buffer_.reset(slot.exchange(nullptr));
    if (buffer_) break;
  }
  if (!buffer_ || buffer_->size() < bytes) {
    // Sizes that grow a little with each call must not cost fresh pages each time.
    const size_t ample = buffer_ ? std::min(buffer_->size() / 2 * 3, kLargestKeptScratch) : 0;
    buffer_.reset();
    buffer_ = std::make_unique<Buffer>(std::max(bytes, ample));
  }
}

Scratch::~Scratch() {
  if (!buffer_ || buffer_->size() > kLargestKeptScratch) return;
  for (auto& slot : shelf.slots) {
    Buffer* empty = nullptr;
    if (slot.compare_exchange_strong(empty, buffer_.get())) {
      static_cast<void>(buffer_.release());
      return;
    }
  }
}

}  // namespace ort_recurrent
