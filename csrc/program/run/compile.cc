// From tasks to calls. A shared loop becomes one call, which moves some bases and runs its body.
#include <algorithm>
#include <chrono>
#include <set>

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

void RunOnWorkers(const SharedLoop& loop, const LoopBody& body, RunContext& context) {
  SharedIterations iterations(loop.count, loop.workers);
  iterations.Share(context.pool, context.pool_size, loop.wanted, [&](size_t worker) {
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

class Compiler {
 public:
  Compiler(const Work& work, Routine& routine, PlanRecord* record = nullptr)
      : work_(work), routine_(routine), record_(record) {}

  std::vector<KernelCall> CompileAll(std::span<const Task> tasks, size_t threads, bool has_pool) {
    std::vector<KernelCall> calls;
    const size_t depth = open_loops_.size();
    while (!tasks.empty()) {
      size_t count = 1;
      if (tasks[0].within.size() == depth) {
        calls.push_back(CompileTask(tasks[0], threads, has_pool));
      } else {
        const size_t loop = tasks[0].within[depth];
        while (count < tasks.size() && tasks[count].within.size() > depth &&
               tasks[count].within[depth] == loop)
          ++count;
        calls.push_back(CompileLoop(work_.loops[loop], tasks.first(count), threads, has_pool));
      }
      tasks = tasks.subspan(count);
    }
    return calls;
  }

 private:
  KernelCall CompileLoop(const SharedLoop& loop, std::span<const Task> tasks, size_t threads,
                         bool has_pool) {
    const bool on_workers = loop.wanted > 1;
    LoopBody body;
    open_loops_.push_back(&body);
    body.calls = CompileAll(tasks, on_workers ? 1 : threads, has_pool && !on_workers);
    open_loops_.pop_back();
    if (loop.guard) {
      const auto run_if = [wanted = loop.guard->wanted, body = std::move(body)](
                              kernels::Operands flag, RunContext& context) {
        if ((*static_cast<const float*>(flag[0]) != 0) == wanted) RunCalls(body.calls, context);
      };
      return {run_if, 1, {{{kSharedArena, work_.arrays[loop.guard->flag].arena_offset}}}};
    }
    if (on_workers) {
      routine_.workers = std::max(routine_.workers, loop.workers);
      return {[loop, body = std::move(body)](kernels::Operands, RunContext& context) {
        RunOnWorkers(loop, body, context);
      }};
    }
    return {[count = loop.count, body = std::move(body)](kernels::Operands, RunContext& context) {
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

  KernelCall::Address AddressOf(const View& view) {
    const Array& array = work_.ArrayOf(view);
    const uintptr_t size = SizeOf(array.type);
    KernelCall::Address address{array.is_private ? kPrivateArena : kSharedArena,
                                array.arena_offset};
    if (array.home == Array::kPort) address = {kFirstPort + array.port, 0};
    if (array.home == Array::kConstant)
      address = {kAbsolute, reinterpret_cast<uintptr_t>(array.data)};
    if (array.owner && kept_.insert(view.array).second) {
      routine_.constants.push_back(array.owner);
      routine_.kept_bytes += array.owner->size();
    }
    address.offset += uintptr_t(view.offset) * size;
    for (size_t axis = 0; axis < open_loops_.size(); ++axis) {
      if (!view.Moves(axis)) continue;
      address.slot =
          CursorSlot(*open_loops_[axis], address.slot, uintptr_t(view.strides[axis]) * size);
    }
    return address;
  }

  KernelCall CompileTask(const Task& task, size_t threads, bool has_pool) {
    KernelRequest request{task, work_, Nest(task), threads, has_pool, routine_};
    KernelCall call{
        std::visit([&](const auto& operation) { return MakeKernel(operation, request); },
                   task.operation),
        task.operands.size()};
    for (size_t i = 0; i < task.operands.size(); ++i)
      call.addresses[i] = AddressOf(task.operands[i]);
    for (const Nest::Loop& left : request.nest.loops) {
      KernelCall::Loop& loop = call.loops.emplace_back(KernelCall::Loop{left.count, {}});
      for (size_t i = 0; i < task.operands.size(); ++i) {
        loop.strides[i] = uintptr_t(left.strides[i]) * SizeOf(work_.ArrayOf(task.operands[i]).type);
      }
    }
    routine_.kept_bytes += 2 * sizeof(KernelCall);
    if (!record_) return call;
    return Timed(std::move(call), record_->tasks[size_t(&task - work_.tasks.data())]);
  }

  const Work& work_;
  Routine& routine_;
  PlanRecord* const record_;
  std::vector<LoopBody*> open_loops_;
  std::set<size_t> kept_;
};

}  // namespace

Routine Compile(const Work& work, Arenas arenas, size_t ports, size_t threads, PlanRecord* record) {
  Routine routine;
  routine.arenas = arenas;
  routine.slot_count += ports;
  for (const Array& array : work.arrays) {
    if (array.home != Array::kDelayLine) continue;
    const size_t end = array.arena_offset + array.bytes();
    routine.delay_lines.push_back(
        {array.arena_offset, end - size_t(array.remembered) * SizeOf(array.type), end});
  }
  Compiler compiler(work, routine, record);
  for (size_t stage = 0; stage < kStageCount; ++stage) {
    const std::span<const Task> tasks = TasksOf(std::span(work.tasks), Stage(stage));
    routine.stages[stage] = compiler.CompileAll(tasks, threads, true);
  }
  return routine;
}

void RunOnConstants(Task task, const Work& work) {
  MergeLoops(task);
  Routine routine;
  const std::vector<KernelCall> calls = Compiler(work, routine).CompileAll({&task, 1}, 1, false);
  const Scratch scratch(routine.ScratchBytes());
  RunContext context = routine.Begin(scratch.data(), nullptr, nullptr, false);
  RunCalls(calls, context);
}

}  // namespace ort_recurrent::program
