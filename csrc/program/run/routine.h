// Turns planned work into a routine: a list of kernel calls with every size and offset worked out.
#pragma once

#include <array>
#include <memory>

#include "base/loans.h"
#include "base/threads.h"
#include "program/task.h"
#include "program/trace.h"

namespace ort_recurrent::program {

class Reserve;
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
  const Loan* loans = nullptr;
  Reserve* reserve = nullptr;  // for inner loops
};

// A function with its geometry, which copies share.
class Kernel {
 public:
  template <class Function>
  Kernel(Function function)
      : function_(std::make_shared<const Function>(std::move(function))),
        call_([](const void* own, kernels::Operands operands, RunContext& context) {
          (*static_cast<const Function*>(own))(operands, context);
        }) {}

  void operator()(kernels::Operands operands, RunContext& context) const {
    call_(function_.get(), operands, context);
  }
  void Prefetch() const { __builtin_prefetch(function_.get()); }

 private:
  std::shared_ptr<const void> function_;
  void (*call_)(const void*, kernels::Operands, RunContext&);
};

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
  size_t shared_bytes = 0, worker_bytes = 0;             // of the arenas
  std::vector<std::shared_ptr<const Buffer>> constants;  // those that follow from sizes
  size_t kept_bytes = 0;                                 // roughly what it holds

 private:
  size_t BasesBytes() const { return RoundUp(slot_count * sizeof(uintptr_t), kCacheLine); }
  size_t ContextBytes() const { return BasesBytes() + RoundUp(workspace_bytes, kCacheLine); }
};

// Planned work, from which a routine can be made for any sizes of its class.
struct Blueprint {
  // Makes the kernels that are the same for all of those sizes, for the routines to share.
  void MakeFixedKernels();

  Work work;
  Arenas arenas;
  size_t ports = 0, threads = 1;
  // If there is one, it must outlive the routines, whose tasks add their times to it.
  PlanRecord* record = nullptr;
  std::vector<std::optional<KernelCall>> fixed_calls;  // by task; their addresses are not set
  size_t fixed_workspace_bytes = 0;
};

// The blueprint must outlive the routine.
Routine Compile(const Blueprint& blueprint, const RealSizes& real);

// Runs a task at once. All of its arrays must be constants.
void RunOnConstants(Task task, const Work& work);

}  // namespace ort_recurrent::program
