#include "program/run/routine.h"

#include <algorithm>
#include <cstring>

namespace ort_recurrent::program {
namespace {

using Pointers = std::array<void*, kMaxOperands>;

void RunLoops(const KernelCall& call, size_t depth, Pointers pointers, RunContext& context) {
  const KernelCall::Loop& loop = call.loops[depth];
  for (int64_t i = 0; i < loop.count; ++i) {
    if (depth + 1 == call.loops.size()) {
      call.kernel(pointers.data(), context);
    } else {
      RunLoops(call, depth + 1, pointers, context);
    }
    for (size_t k = 0; k < call.operand_count; ++k) {
      pointers[k] =
          reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(pointers[k]) + loop.strides[k]);
    }
  }
}

}  // namespace

void RunCalls(const std::vector<KernelCall>& calls, RunContext& context) {
  Pointers pointers{};
  for (const KernelCall& call : calls) {
    // Many weights push even the list of calls out of the caches.
    if (&calls.back() - &call >= 2) {
      (&call)[1].kernel.Prefetch();
      for (size_t line = 0; line < sizeof(KernelCall); line += kCacheLine)
        __builtin_prefetch(reinterpret_cast<const std::byte*>(&call + 2) + line);
    }
    for (size_t k = 0; k < call.operand_count; ++k) {
      pointers[k] =
          reinterpret_cast<void*>(context.bases[call.addresses[k].slot] + call.addresses[k].offset);
    }
    if (call.loops.empty()) {
      call.kernel(pointers.data(), context);
    } else {
      RunLoops(call, 0, pointers, context);
    }
  }
}

// Scratch holds the caller's context and the shared arena, then a context and an arena for each
// worker.
size_t Routine::ScratchBytes() const {
  return ContextBytes() + shared_bytes + workers * (ContextBytes() + worker_bytes);
}

RunContext Routine::Begin(std::byte* scratch, ThreadPool* pool, PoolSize* pool_size,
                          bool backwards) const {
  uintptr_t* const bases = reinterpret_cast<uintptr_t*>(scratch);
  std::byte* const arena = scratch + ContextBytes();
  bases[kAbsolute] = 0;
  bases[kSharedArena] = reinterpret_cast<uintptr_t>(arena);
  return {*this, bases, scratch + BasesBytes(), arena + shared_bytes, pool, pool_size, backwards};
}

void Routine::RewindDelayLines(const RunContext& context) const {
  std::byte* const arena = reinterpret_cast<std::byte*>(context.bases[kSharedArena]);
  for (const DelayLine& line : delay_lines) {
    std::memmove(arena + line.start, arena + line.remembered_start,
                 line.end - line.remembered_start);
  }
}

RunContext Routine::BeginWorker(const RunContext& caller, size_t worker) const {
  std::byte* const own = caller.workers + worker * (ContextBytes() + worker_bytes);
  uintptr_t* const bases = reinterpret_cast<uintptr_t*>(own);
  std::copy_n(caller.bases, slot_count, bases);
  bases[kPrivateArena] = reinterpret_cast<uintptr_t>(own + ContextBytes());
  return {*this,   bases,   own + BasesBytes(), nullptr,
          nullptr, nullptr, caller.backwards,   caller.loans};
}

}  // namespace ort_recurrent::program
