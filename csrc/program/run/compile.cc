// From tasks to calls. A shared loop becomes one call, which moves some bases and runs its body.
#include <algorithm>
#include <chrono>
#include <cstring>

#include "program/plan/stages.h"
#include "program/run/kernel_makers.h"
#include "program/run/shared_iterations.h"

namespace ort_recurrent::program {
namespace {

struct LoopBody {
  // A base that follows another, by `stride` bytes more in each iteration.
  struct Cursor {
    size_t slot, parent;
    uintptr_t stride;
  };

  void RunIteration(int64_t iteration, RunContext& context) const {
    for (const Cursor& cursor : cursors) {
      context.bases[cursor.slot] =
          context.bases[cursor.parent] + uintptr_t(iteration) * cursor.stride;
    }
    RunCalls(calls, context);
    context.backwards = !context.backwards;
  }

  std::vector<Cursor> cursors;
  std::vector<KernelCall> calls;
};

void RunOnWorkers(int64_t count, size_t workers, size_t wanted, const LoopBody& body,
                  RunContext& context) {
  SharedIterations iterations(count, workers);
  iterations.Share(context.pool, context.pool_size, wanted, [&](size_t worker) {
    RunContext own = context.routine.BeginWorker(context, worker);
    iterations.Take(worker, [&](int64_t iteration) { body.RunIteration(iteration, own); });
  });
}

KernelCall Timed(KernelCall call, TaskRecord& record) {
  return {[calls = std::vector{std::move(call)}, &record](kernels::Operands, RunContext& context) {
    const auto start = std::chrono::steady_clock::now();
    RunCalls(calls, context);
    record.nanoseconds +=
        std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
    ++record.runs;
  }};
}

// What is left over after some blocks may be nothing.
bool IsEmpty(const Task& task, const RealSizes& real) {
  const SizeSpan loops = SizeSpan(task.operands[0].dims).first(task.loop_axes);
  return std::ranges::any_of(loops, [&](const Size& count) { return real(count) == 0; });
}

// Returns a task's kernel and loops, without addresses. With 0 threads it uses no pool.
KernelCall CallOf(const Task& task, const Work& work, const RealSizes& real, size_t threads,
                  Routine& routine) {
  const auto is_shared = [&](size_t loop) { return work.loops[loop].wanted > 1; };
  const bool has_pool = threads > 0 && std::ranges::none_of(task.within, is_shared);
  KernelRequest request{task,     work,   real, Nest(task, real), has_pool ? threads : 1,
                        has_pool, routine};
  KernelCall call{std::visit([&](const auto& operation) { return MakeKernel(operation, request); },
                             task.operation),
                  task.operands.size()};
  for (const Nest::Loop& left : request.nest.loops) {
    KernelCall::Loop& loop = call.loops.emplace_back(KernelCall::Loop{left.count, {}});
    for (size_t i = 0; i < task.operands.size(); ++i) {
      loop.strides[i] = uintptr_t(left.strides[i]) * SizeOf(work.ArrayOf(task.operands[i]).type);
    }
  }
  return call;
}

class Compiler {
 public:
  Compiler(const Blueprint& blueprint, const RealSizes& real, Routine& routine)
      : blueprint_(blueprint), work_(blueprint.work), real_(real), routine_(routine) {}

  std::vector<KernelCall> CompileAll(std::span<const Task> tasks) {
    std::vector<KernelCall> calls;
    calls.reserve(tasks.size());
    const size_t depth = open_loops_.size();
    while (!tasks.empty()) {
      size_t count = 1;
      if (tasks[0].within.size() == depth) {
        if (!IsEmpty(tasks[0], real_)) calls.push_back(CompileTask(tasks[0]));
      } else {
        const size_t loop = tasks[0].within[depth];
        while (count < tasks.size() && tasks[count].within.size() > depth &&
               tasks[count].within[depth] == loop)
          ++count;
        if (real_(work_.loops[loop].count) > 0)
          calls.push_back(CompileLoop(work_.loops[loop], tasks.first(count)));
      }
      tasks = tasks.subspan(count);
    }
    return calls;
  }

 private:
  KernelCall CompileLoop(const SharedLoop& loop, std::span<const Task> tasks) {
    const bool on_workers = loop.wanted > 1;
    LoopBody body;
    open_loops_.push_back(&body);
    body.calls = CompileAll(tasks);
    open_loops_.pop_back();
    if (loop.guard) {
      const auto run_if = [wanted = loop.guard->wanted, body = std::move(body)](
                              kernels::Operands flag, RunContext& context) {
        if ((*static_cast<const float*>(flag[0]) != 0) == wanted) RunCalls(body.calls, context);
      };
      return {run_if,
              1,
              {{{kSharedArena, uintptr_t(real_(work_.arrays[loop.guard->flag].arena_offset))}}}};
    }
    const int64_t count = real_(loop.count);
    if (on_workers) {
      const size_t workers = std::min(loop.workers, size_t(count));
      routine_.workers = std::max(routine_.workers, workers);
      return {[count, workers, wanted = loop.wanted, body = std::move(body)](kernels::Operands,
                                                                             RunContext& context) {
        RunOnWorkers(count, workers, wanted, body, context);
      }};
    }
    return {[count, body = std::move(body)](kernels::Operands, RunContext& context) {
      for (int64_t iteration = 0; iteration < count; ++iteration)
        body.RunIteration(iteration, context);
    }};
  }

  size_t CursorSlot(LoopBody& body, size_t parent, uintptr_t stride) {
    for (const LoopBody::Cursor& cursor : body.cursors) {
      if (cursor.parent == parent && cursor.stride == stride) return cursor.slot;
    }
    body.cursors.push_back({routine_.slot_count, parent, stride});
    return routine_.slot_count++;
  }

  // Returns a constant's address.
  const void* DataOf(size_t index) {
    const Array& array = work_.arrays[index];
    if (!array.formulas.empty() && !real_.is_sample()) return WithRealSizes(index);
    return array.data;
  }

  // Returns a copy of a constant that follows from sizes, as it is in this call.
  const void* WithRealSizes(size_t index) {
    const void*& data = bound_constants_[index];
    if (data) return data;
    const Array& array = work_.arrays[index];
    const auto copy = std::make_shared<const Buffer>(array.owner->size());
    std::memcpy(copy->data(), array.data, copy->size());
    for (const auto& [place, size] : array.formulas)
      reinterpret_cast<int64_t*>(copy->data())[place] = real_(size);
    routine_.constants.push_back(copy);
    routine_.kept_bytes += copy->size();
    return data = copy->data();
  }

  KernelCall::Address AddressOf(const View& view) {
    const Array& array = work_.ArrayOf(view);
    const uintptr_t size = SizeOf(array.type);
    KernelCall::Address address{array.is_private ? kPrivateArena : kSharedArena,
                                uintptr_t(real_(array.arena_offset))};
    if (array.home == Array::kPort) address = {kFirstPort + array.port, 0};
    if (array.home == Array::kConstant)
      address = {kAbsolute, reinterpret_cast<uintptr_t>(DataOf(view.array))};
    address.offset += uintptr_t(real_(view.offset)) * size;
    for (size_t axis = 0; axis < open_loops_.size(); ++axis) {
      const int64_t stride = real_(view.strides[axis]);
      if (stride == 0 || real_(view.dims[axis]) <= 1) continue;
      address.slot = CursorSlot(*open_loops_[axis], address.slot, uintptr_t(stride) * size);
    }
    return address;
  }

  KernelCall CompileTask(const Task& task) {
    const size_t index = size_t(&task - work_.tasks.data());
    const std::optional<KernelCall>& fixed = blueprint_.fixed_calls[index];
    KernelCall call = fixed ? *fixed : CallOf(task, work_, real_, blueprint_.threads, routine_);
    for (size_t i = 0; i < task.operands.size(); ++i)
      call.addresses[i] = AddressOf(task.operands[i]);
    routine_.kept_bytes += (fixed ? 1 : 2) * sizeof(KernelCall);
    if (!blueprint_.record) return call;
    return Timed(std::move(call), blueprint_.record->tasks[index]);
  }

  const Blueprint& blueprint_;
  const Work& work_;
  const RealSizes& real_;
  Routine& routine_;
  std::vector<LoopBody*> open_loops_;
  std::map<size_t, const void*> bound_constants_;  // by array
};

}  // namespace

void Blueprint::MakeFixedKernels() {
  Routine needs;
  fixed_calls.resize(work.tasks.size());
  for (size_t t = 0; t < work.tasks.size(); ++t) {
    if (HasFixedKernel(work.tasks[t]) && !IsEmpty(work.tasks[t], {}))
      fixed_calls[t] = CallOf(work.tasks[t], work, {}, threads, needs);
  }
  fixed_workspace_bytes = needs.workspace_bytes;
}

Routine Compile(const Blueprint& blueprint, const RealSizes& real) {
  const Work& work = blueprint.work;
  Routine routine;
  routine.shared_bytes = size_t(real(blueprint.arenas.shared));
  routine.worker_bytes = size_t(real(blueprint.arenas.each_worker));
  routine.workspace_bytes = blueprint.fixed_workspace_bytes;
  routine.slot_count += blueprint.ports;
  for (const Array& array : work.arrays) {
    if (array.home != Array::kDelayLine) continue;
    const size_t start = size_t(real(array.arena_offset));
    const size_t end = start + size_t(real(array.count)) * SizeOf(array.type);
    routine.delay_lines.push_back(
        {start, end - size_t(real(array.remembered)) * SizeOf(array.type), end});
  }
  Compiler compiler(blueprint, real, routine);
  for (size_t stage = 0; stage < kStageCount; ++stage) {
    const std::span<const Task> tasks = TasksOf(std::span(work.tasks), Stage(stage));
    routine.stages[stage] = compiler.CompileAll(tasks);
  }
  return routine;
}

void RunOnConstants(Task task, const Work& work) {
  MergeLoops(task);
  Routine routine;
  std::vector<KernelCall> calls = {CallOf(task, work, {}, 0, routine)};
  for (size_t i = 0; i < task.operands.size(); ++i) {
    const Array& array = work.ArrayOf(task.operands[i]);
    const uintptr_t offset = uintptr_t(task.operands[i].offset.sample()) * SizeOf(array.type);
    calls[0].addresses[i] = {kAbsolute, reinterpret_cast<uintptr_t>(array.data) + offset};
  }
  const Scratch scratch(routine.ScratchBytes());
  RunContext context = routine.Begin(scratch.data(), nullptr, nullptr, false);
  RunCalls(calls, context);
}

}  // namespace ort_recurrent::program
