#include "base/threads.h"

#include <algorithm>
#include <chrono>
#include <thread>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "base/machine.h"

namespace ort_recurrent {
namespace {

// A pause takes some 10 to 50 ns.
constexpr int kPausesForAnOwner = 64;
constexpr int kPausesBeforeYielding = 2048;

constexpr std::chrono::microseconds kTimeToWake{200};

// After the first calls, only one in this many looks for more threads.
constexpr uint32_t kCallsPerProbe = 16;

void Pause() {
#if defined(__x86_64__)
  _mm_pause();
#else
  asm volatile("isb");
#endif
}

}  // namespace

size_t MostWorkers() { return std::clamp<size_t>(ThisMachine().cores, 1, kMaxWorkers); }

size_t PoolSize::Expected() const {
  const size_t seen = most_seen_.load(std::memory_order_relaxed);
  return seen ? seen : MostWorkers();
}

size_t PoolSize::Counted(ThreadPool& pool) {
  if (most_seen_.load(std::memory_order_relaxed) || MostWorkers() == 1) return Expected();
  const auto deadline = std::chrono::steady_clock::now() + kTimeToWake;
  std::atomic<size_t> arrived{0};
  Run(pool, MostWorkers(), MostWorkers(), [&](size_t) {
    ++arrived;
    while (arrived < MostWorkers() && std::chrono::steady_clock::now() < deadline) Pause();
  });
  return Expected();
}

void PoolSize::Run(ThreadPool& pool, size_t count, size_t wanted, void (*task)(void*, size_t),
                   void* context) {
  const uint32_t calls = calls_.load(std::memory_order_relaxed);
  calls_.store(calls + 1, std::memory_order_relaxed);
  const bool probe = calls < kCallsPerProbe || calls % kCallsPerProbe == 0;
  const size_t total = std::max(count, probe ? std::min(wanted, 2 * count) : 1);
  if (total == 1) return task(context, 0);

  struct Call {
    size_t count;
    void (*task)(void*, size_t);
    void* context;
    std::thread::id threads[kMaxWorkers];
  } call{count, task, context, {}};
  pool.Run(
      total,
      [](void* data, size_t i) {
        Call& c = *static_cast<Call*>(data);
        c.threads[i] = std::this_thread::get_id();
        if (i < c.count) c.task(c.context, i);
      },
      &call);
  std::sort(call.threads, call.threads + total);
  const size_t seen = size_t(std::unique(call.threads, call.threads + total) - call.threads);
  if (seen > most_seen_.load(std::memory_order_relaxed)) {
    most_seen_.store(seen, std::memory_order_relaxed);
  }
}

bool TeamMember::FinishesSoon(size_t part) const {
  for (int i = 0; i < kPausesForAnOwner; ++i, Pause()) {
    if (IsDone(part)) return true;
  }
  return false;
}

void TeamMember::WaitFor(size_t part) const {
  for (int i = 0; i < kPausesBeforeYielding; ++i, Pause()) {
    if (IsDone(part)) return;
  }
  // The part's thread may have lost its core, perhaps to this one.
  while (!IsDone(part)) std::this_thread::yield();
}

}  // namespace ort_recurrent
