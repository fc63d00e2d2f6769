// Turns planned work into a routine: a list of kernel calls with every size and offset worked out.
#pragma once

#include <array>
#include <functional>

#include "base/threads.h"
#include "program/task.h"
#include "program/trace.h"

namespace ort_recurrent::program {

struct Routine;

// An address is a base, which a call of the node or a loop sets, and an offset.
enum Slot : size_t { kAbsolute, kSharedArena, kPrivateArena, kFirstPort };

// Each worker passes its own context to the kernels that it runs.
struct RunContext {
  const Routine& routine;
  uintptr_t* bases;
  std::byte* workspace;  // for use within one kernel call
  std::byte* workers;    // their memory
  ThreadPool* pool;      // null on a worker
  PoolSize* pool_size;
  bool backwards;  // the order to read weights in, which alternates
};

using Kernel = std::function<void(kernels::Operands, RunContext&)>;

struct KernelCall {
  struct Address {
    size_t slot;
    uintptr_t offset;  // it wraps, so it may be negative
  };
  // A loop around the kernel. The strides are in bytes.
  struct Loop {
    int64_t count;
    std::array<uintptr_t, kMaxOperands> strides;
  };

  Kernel kernel;
  size_t operand_count = 0;
  std::array<Address, kMaxOperands> addresses{};
  std::vector<Loop> loops{};
};

void RunCalls(const std::vector<KernelCall>& calls, RunContext& context);

// The sizes of a plan's scratch memory, in bytes.
struct Arenas {
  Size shared, each_worker;
};

struct Routine {
  // Offsets in the shared arena, in bytes.
  struct DelayLine {
    size_t start, remembered_start, end;
  };

  size_t ScratchBytes() const;
  RunContext Begin(std::byte* scratch, ThreadPool* pool, PoolSize* pool_size, bool backwards) const;
  RunContext BeginWorker(const RunContext& caller, size_t worker) const;
  // Between chunks: moves what each line must remember to its start.
  void RewindDelayLines(const RunContext& context) const;

  std::array<std::vector<KernelCall>, kStageCount> stages;
  std::vector<DelayLine> delay_lines;
  size_t slot_count = kFirstPort;
  size_t workspace_bytes = 0;
  size_t workers = 0;
  size_t shared_bytes = 0, worker_bytes = 0;  // of the arenas
  std::vector<std::shared_ptr<const Buffer>> constants;
  size_t kept_bytes = 0;  // roughly what it holds

 private:
  size_t BasesBytes() const { return RoundUp(slot_count * sizeof(uintptr_t), kCacheLine); }
  size_t ContextBytes() const { return BasesBytes() + RoundUp(workspace_bytes, kCacheLine); }
};

// Makes the routine. If there is a `record`, each task adds its time to its entry there.
Routine Compile(const Work& work, const RealSizes& real, const Arenas& arenas, size_t ports,
                size_t threads, PlanRecord* record);

// Runs a task at once. All of its arrays must be constants.
void RunOnConstants(Task task, const Work& work);

}  // namespace ort_recurrent::program
