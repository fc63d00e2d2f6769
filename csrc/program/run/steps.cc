#include "program/run/steps.h"

#include <algorithm>
#include <cstring>

namespace ort_recurrent::program {
namespace {

using Pointers = std::array<void*, kMaxOperands>;

void RunLoops(const Step& step, size_t depth, Pointers pointers, Frame& frame) {
  const Step::Loop& loop = step.loops[depth];
  for (int64_t i = 0; i < loop.count; ++i) {
    if (depth + 1 == step.loops.size()) {
      step.kernel(pointers.data(), frame);
    } else {
      RunLoops(step, depth + 1, pointers, frame);
    }
    for (size_t k = 0; k < step.operand_count; ++k) {
      pointers[k] =
          reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(pointers[k]) + loop.strides[k]);
    }
  }
}

}  // namespace

void RunSteps(const std::vector<Step>& steps, Frame& frame) {
  Pointers pointers{};
  for (const Step& step : steps) {
    for (size_t k = 0; k < step.operand_count; ++k) {
      pointers[k] =
          reinterpret_cast<void*>(frame.bases[step.addresses[k].slot] + step.addresses[k].offset);
    }
    if (step.loops.empty()) {
      step.kernel(pointers.data(), frame);
    } else {
      RunLoops(step, 0, pointers, frame);
    }
  }
}

// Scratch holds the caller's frame and the shared arena, then a frame and an arena for each worker.
size_t Routine::ScratchBytes() const {
  return FrameBytes() + arenas.shared + workers * (FrameBytes() + arenas.each_worker);
}

Frame Routine::Begin(std::byte* scratch, ThreadPool* pool, PoolSize* pool_size,
                     bool backwards) const {
  uintptr_t* const bases = reinterpret_cast<uintptr_t*>(scratch);
  std::byte* const arena = scratch + FrameBytes();
  bases[kAbsolute] = 0;
  bases[kSharedArena] = reinterpret_cast<uintptr_t>(arena);
  return {*this, bases, scratch + BasesBytes(), arena + arenas.shared, pool, pool_size, backwards};
}

void Routine::RewindDelayLines(const Frame& frame) const {
  std::byte* const arena = reinterpret_cast<std::byte*>(frame.bases[kSharedArena]);
  for (const DelayLine& line : delay_lines) {
    std::memmove(arena + line.start, arena + line.remembered_start,
                 line.end - line.remembered_start);
  }
}

Frame Routine::BeginWorker(const Frame& caller, size_t worker) const {
  std::byte* const own = caller.workers + worker * (FrameBytes() + arenas.each_worker);
  uintptr_t* const bases = reinterpret_cast<uintptr_t*>(own);
  std::copy_n(caller.bases, slot_count, bases);
  bases[kPrivateArena] = reinterpret_cast<uintptr_t>(own + FrameBytes());
  return {*this, bases, own + BasesBytes(), nullptr, nullptr, nullptr, caller.backwards};
}

}  // namespace ort_recurrent::program
