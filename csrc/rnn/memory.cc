#include "rnn/memory.h"

#include <atomic>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace ort_recurrent {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kLargestKeptScratch = size_t{32} << 20;

// No lock, so a process may fork at any moment.
struct ScratchShelf {
  std::atomic<Buffer*> slots[32] = {};

  ~ScratchShelf() {
    for (auto& slot : slots) delete slot.exchange(nullptr);
  }
} shelf;

}  // namespace

Buffer::Buffer(size_t bytes) : size_(bytes) {
  // L2 is indexed by physical address, so a matrix of about its size fits only on a huge page.
  const bool huge = bytes >= kHugePage / 3;
  const std::align_val_t alignment{huge ? kHugePage : kCacheLine};
  if (huge && bytes % kHugePage >= kHugePage / 3) bytes = RoundUp(bytes, kHugePage);
  data_ = {static_cast<std::byte*>(::operator new(bytes, alignment, std::nothrow)), {alignment}};
  if (!data_) throw std::runtime_error(Join("could not allocate ", bytes, " bytes"));
#if defined(MADV_HUGEPAGE)
  if (huge) madvise(data(), bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

Scratch::Scratch(size_t bytes) {
  if (bytes > kMaxScratchBytes) {
    Fail("it needs ", bytes, " bytes of scratch memory, past the limit of ", kMaxScratchBytes);
  }
  for (auto& slot : shelf.slots) {
    if (slot.load(std::memory_order_relaxed)) buffer_.reset(slot.exchange(nullptr));
    if (buffer_) break;
  }
  if (!buffer_ || buffer_->size() < bytes) {
    buffer_.reset();
    buffer_ = std::make_unique<Buffer>(bytes);
  }
}

Scratch::~Scratch() {
  if (buffer_->size() > kLargestKeptScratch) return;
  for (auto& slot : shelf.slots) {
    Buffer* empty = nullptr;
    if (slot.compare_exchange_strong(empty, buffer_.get())) {
      static_cast<void>(buffer_.release());
      return;
    }
  }
}

}  // namespace ort_recurrent
