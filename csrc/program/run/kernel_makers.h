// Makes the kernel for each kind of operation. A maker takes from the task's loop nest the loops
// that its kernel runs itself, and the KernelCall runs the rest around it.
#pragma once

#include <algorithm>

#include "base/cost.h"
#include "program/run/routine.h"

namespace ort_recurrent::program {

struct Nest {
  struct Loop {
    int64_t count = 1;
    std::array<int64_t, kMaxOperands> strides{};  // by operand
  };

  Nest(const Task& task, const RealSizes& real) {
    for (size_t axis = task.within.size(); axis < task.loop_axes; ++axis) {
      loops.push_back({real(task.operands[0].dims[axis])});
      Loop& loop = loops.back();
      for (size_t i = 0; i < task.operands.size(); ++i)
        loop.strides[i] = real(task.operands[i].strides[axis]);
    }
  }

  // Takes the innermost loop that suits. If none does, these return a loop of one iteration.
  template <class Suits>
  Loop Take(Suits suits) {
    const auto found = std::find_if(loops.rbegin(), loops.rend(), suits);
    if (found == loops.rend()) return {};
    const Loop loop = *found;
    loops.erase(std::next(found).base());
    return loop;
  }
  template <class Suits>
  Loop TakeLongest(Suits suits, int64_t enough = INT64_MAX) {
    int64_t wanted = 1;
    for (const Loop& loop : loops) {
      if (suits(loop)) wanted = std::max(wanted, std::min(loop.count, enough));
    }
    return Take([&](const Loop& loop) { return suits(loop) && loop.count >= wanted; });
  }
  static bool Any(const Loop&) { return true; }
  Loop TakeInnermost() { return Take(Any); }
  // Calls cost more than strides do, unless the innermost loop is long enough.
  Loop TakeRows() { return TakeLongest(Any, cost::kLongLoop); }

  ShortList<Loop, 6> loops;  // the outermost first
};

// Makes the list that of an outer loop around it. `shifted` moves an entry on by so many
// iterations.
template <class Entry, class Shift>
void Repeat(std::vector<Entry>& list, int64_t count, Shift shifted) {
  const size_t size = list.size();
  list.resize(size * size_t(count));
  for (int64_t iteration = 1; iteration < count; ++iteration) {
    for (size_t i = 0; i < size; ++i)
      list[size_t(iteration) * size + i] = shifted(list[i], iteration);
  }
}

struct KernelRequest {
  void NeedWorkspace(size_t bytes) {
    routine.workspace_bytes = std::max(routine.workspace_bytes, bytes);
  }

  const Task& task;
  const Work& work;
  const RealSizes& real;
  Nest nest;
  size_t threads;
  bool has_pool;
  Routine& routine;
};

Kernel MakeKernel(const Copying&, KernelRequest& request);
Kernel MakeKernel(const CopyingWithGaps&, KernelRequest& request);
Kernel MakeKernel(const Zipping&, KernelRequest& request);
Kernel MakeKernel(const Gathering&, KernelRequest& request);
Kernel MakeKernel(const Scattering& scattering, KernelRequest& request);

Kernel MakeKernel(const Elementwise& elementwise, KernelRequest& request);
Kernel MakeKernel(const ScalarWork& work, KernelRequest& request);
Kernel MakeKernel(const Repairing& repairing, KernelRequest& request);
Kernel MakeKernel(const RowReducing& reducing, KernelRequest& request);
Kernel MakeKernel(const ReducingInLanes& in_lanes, KernelRequest& request);
Kernel MakeKernel(const TapReducing& reducing, KernelRequest& request);

Kernel MakeKernel(const WindowReducing& reducing, KernelRequest& request);

Kernel MakeKernel(const Convolving& convolving, KernelRequest& request);

Kernel MakeKernel(const Contracting& contracting, KernelRequest& request);
Kernel MakeKernel(const Dotting&, KernelRequest& request);
Kernel MakeKernel(const Multiplying& product, KernelRequest& request);

Kernel MakeKernel(const Recurring& layer, KernelRequest& request);
Kernel MakeKernel(const RecurringInLanes& in_lanes, KernelRequest& request);
Kernel MakeKernel(const Attending& attending, KernelRequest& request);

Kernel MakeKernel(const Sampling& sampling, KernelRequest& request);
Kernel MakeKernel(const Resizing& resizing, KernelRequest& request);

Kernel MakeKernel(const Calling& call, KernelRequest& request);

// Converts as a copy between such arrays does.
void ConvertValues(const Tensor& from, DataType type, void* to);

}  // namespace ort_recurrent::program
