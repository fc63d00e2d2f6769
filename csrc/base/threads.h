// Running on the host's thread pool, which has an unknown size and may run our tasks in turn.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "base/memory.h"

namespace ort_recurrent {

inline constexpr size_t kMaxWorkers = 64;

// One for each core, up to kMaxWorkers.
size_t MostWorkers();

class ThreadPool {
 public:
  // Returns once task(context, i) has run for each i below count. Tasks do not throw.
  virtual void Run(size_t count, void (*task)(void* context, size_t i), void* context) = 0;

 protected:
  ~ThreadPool() = default;
};

// Learns a pool's size from how many threads have turned up for one call.
class PoolSize {
 public:
  // How many workers to plan for.
  size_t Expected() const;
  // Likewise, but the first time it waits a moment for the pool's threads to turn up. That is for a
  // caller whose plans cost more than the wait.
  size_t Counted(ThreadPool& pool);
  // Runs `count` tasks. If the work could use more, `wanted`, a few empty ones go along to see
  // whether the pool has threads for them.
  void Run(ThreadPool& pool, size_t count, size_t wanted, void (*task)(void*, size_t),
           void* context);
  template <class Task>
  void Run(ThreadPool& pool, size_t count, size_t wanted, Task task) {
    Run(pool, count, wanted, [](void* self, size_t i) { (*static_cast<Task*>(self))(i); }, &task);
  }

 private:
  std::atomic<size_t> most_seen_{0};
  std::atomic<uint32_t> calls_{0};
};

// Work in phases, each of the same parts, where a phase needs all of the one before. A barrier
// would hang when the tasks run in turn. Instead a member runs its own part, so that the part's
// weights stay in one core's cache, then any part that nobody has claimed, and waits only for
// parts that are running.
class TeamMember {
 public:
  // Both count phases. They are on separate lines, so waiting on one does not slow the other.
  struct Part {
    alignas(kCacheLine) std::atomic<uint64_t> claimed{0};
    alignas(kCacheLine) std::atomic<uint64_t> done{0};
  };

  // If every part has an owner, a member gives the owner a moment before it takes the part.
  TeamMember(Part* parts, size_t count, size_t own, bool parts_have_owners)
      : parts_(parts), count_(count), own_(own), parts_have_owners_(parts_have_owners) {}

  // `backwards` orders the parts for a member that finds itself alone.
  template <class Work>
  void RunPhase(bool backwards, const Work& work) {
    if (count_ == 1) return work(0);
    const auto attempt = [&](size_t part) {
      if (!Claim(part)) return false;
      work(part);
      parts_[part].done.store(phase_ + 1, std::memory_order_release);
      return true;
    };
    const bool own_last = backwards && phases_alone_ >= kPhasesBeforeGivingUp;
    if (!own_last) attempt(own_);
    size_t taken = 0;
    for (size_t i = 1; i < count_; ++i) {
      const size_t part = (own_ + (backwards ? count_ - i : i)) % count_;
      const uint64_t bit = uint64_t{1} << part;
      if (parts_have_owners_ && !(ownerless_ & bit) && FinishesSoon(part)) continue;
      const bool ours = attempt(part);
      ownerless_ = ours ? ownerless_ | bit : ownerless_ & ~bit;
      taken += ours;
    }
    if (own_last) attempt(own_);
    phases_alone_ = taken + 1 == count_ ? phases_alone_ + 1 : 0;
    for (size_t part = 0; part < count_; ++part) WaitFor(part);
    ++phase_;
  }

 private:
  static constexpr size_t kPhasesBeforeGivingUp = 4;

  bool Claim(size_t part) {
    uint64_t expected = phase_;
    std::atomic<uint64_t>& claimed = parts_[part].claimed;
    return claimed.load(std::memory_order_relaxed) == expected &&
           claimed.compare_exchange_strong(expected, phase_ + 1, std::memory_order_relaxed);
  }
  bool IsDone(size_t part) const {
    return parts_[part].done.load(std::memory_order_acquire) > phase_;
  }
  bool FinishesSoon(size_t part) const;
  void WaitFor(size_t part) const;

  Part* parts_;
  size_t count_;
  size_t own_;
  bool parts_have_owners_;
  uint64_t phase_ = 0;
  uint64_t ownerless_ = 0;  // parts that this member ran last time
  size_t phases_alone_ = 0;
};

}  // namespace ort_recurrent
