// From tasks to steps. A shared loop becomes one step, which moves some bases and runs its body.
#include <algorithm>
#include <chrono>
#include <set>

#include "program/plan/stages.h"
#include "program/run/kernel_makers.h"
#include "program/run/turns.h"

namespace ort_recurrent::program {
namespace {

struct LoopBody {
  // A base that follows another, by `stride` bytes more in each turn.
  struct Cursor {
    size_t slot, parent;
    uintptr_t stride;
  };

  void RunTurn(int64_t turn, Frame& frame) const {
    for (const Cursor& cursor : cursors) {
      frame.bases[cursor.slot] = frame.bases[cursor.parent] + uintptr_t(turn) * cursor.stride;
    }
    RunSteps(steps, frame);
    frame.backwards = !frame.backwards;
  }

  std::vector<Cursor> cursors;
  std::vector<Step> steps;
};

void RunOnWorkers(const SharedLoop& loop, const LoopBody& body, Frame& frame) {
  Turns turns(loop.count, loop.workers);
  turns.Share(frame.pool, frame.pool_size, loop.wanted, [&](size_t worker) {
    Frame own = frame.routine.BeginWorker(frame, worker);
    turns.Take(worker, [&](int64_t turn) { body.RunTurn(turn, own); });
  });
}

Step Timed(Step step, TaskRecord& record) {
  return {[steps = std::vector{std::move(step)}, &record](kernels::Operands, Frame& frame) {
    const auto start = std::chrono::steady_clock::now();
    RunSteps(steps, frame);
    record.nanoseconds +=
        std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
    ++record.runs;
  }};
}

class Compiler {
 public:
  Compiler(const Work& work, Routine& routine, PlanRecord* record = nullptr)
      : work_(work), routine_(routine), record_(record) {}

  std::vector<Step> CompileAll(std::span<const Task> tasks, size_t threads, bool has_pool) {
    std::vector<Step> steps;
    const size_t depth = open_loops_.size();
    while (!tasks.empty()) {
      size_t count = 1;
      if (tasks[0].within.size() == depth) {
        steps.push_back(CompileTask(tasks[0], threads, has_pool));
      } else {
        const size_t loop = tasks[0].within[depth];
        while (count < tasks.size() && tasks[count].within.size() > depth &&
               tasks[count].within[depth] == loop)
          ++count;
        steps.push_back(CompileLoop(work_.loops[loop], tasks.first(count), threads, has_pool));
      }
      tasks = tasks.subspan(count);
    }
    return steps;
  }

 private:
  Step CompileLoop(const SharedLoop& loop, std::span<const Task> tasks, size_t threads,
                   bool has_pool) {
    const bool on_workers = loop.wanted > 1;
    LoopBody body;
    open_loops_.push_back(&body);
    body.steps = CompileAll(tasks, on_workers ? 1 : threads, has_pool && !on_workers);
    open_loops_.pop_back();
    if (loop.guard) {
      const auto run_if = [wanted = loop.guard->wanted, body = std::move(body)](
                              kernels::Operands flag, Frame& frame) {
        if ((*static_cast<const float*>(flag[0]) != 0) == wanted) RunSteps(body.steps, frame);
      };
      return {run_if, 1, {{{kSharedArena, work_.arrays[loop.guard->flag].arena_offset}}}};
    }
    if (on_workers) {
      routine_.workers = std::max(routine_.workers, loop.workers);
      return {[loop, body = std::move(body)](kernels::Operands, Frame& frame) {
        RunOnWorkers(loop, body, frame);
      }};
    }
    return {[count = loop.count, body = std::move(body)](kernels::Operands, Frame& frame) {
      for (int64_t turn = 0; turn < count; ++turn) body.RunTurn(turn, frame);
    }};
  }

  size_t CursorSlot(LoopBody& body, size_t parent, uintptr_t stride) {
    for (const LoopBody::Cursor& cursor : body.cursors) {
      if (cursor.parent == parent && cursor.stride == stride) return cursor.slot;
    }
    body.cursors.push_back({routine_.slot_count, parent, stride});
    return routine_.slot_count++;
  }

  Step::Address AddressOf(const View& view) {
    const Array& array = work_.ArrayOf(view);
    const uintptr_t size = SizeOf(array.type);
    Step::Address address{array.is_private ? kPrivateArena : kSharedArena, array.arena_offset};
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

  Step CompileTask(const Task& task, size_t threads, bool has_pool) {
    KernelRequest request{task, work_, Nest(task), threads, has_pool, routine_};
    Step step{std::visit([&](const auto& operation) { return MakeKernel(operation, request); },
                         task.operation),
              task.operands.size()};
    for (size_t i = 0; i < task.operands.size(); ++i)
      step.addresses[i] = AddressOf(task.operands[i]);
    for (const Nest::Loop& left : request.nest.loops) {
      Step::Loop& loop = step.loops.emplace_back(Step::Loop{left.count, {}});
      for (size_t i = 0; i < task.operands.size(); ++i) {
        loop.strides[i] = uintptr_t(left.strides[i]) * SizeOf(work_.ArrayOf(task.operands[i]).type);
      }
    }
    routine_.kept_bytes += 2 * sizeof(Step);
    if (!record_) return step;
    return Timed(std::move(step), record_->tasks[size_t(&task - work_.tasks.data())]);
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
  const std::vector<Step> steps = Compiler(work, routine).CompileAll({&task, 1}, 1, false);
  const Scratch scratch(routine.ScratchBytes());
  Frame frame = routine.Begin(scratch.data(), nullptr, nullptr, false);
  RunSteps(steps, frame);
}

}  // namespace ort_recurrent::program
