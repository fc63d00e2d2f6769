#include "program/plan/passes.h"
#include "program/plan/print.h"

namespace ort_recurrent::program {
namespace {

// Notes the work as each pass leaves it, if the plan is traced.
struct Recorder {
  void After(const char* pass) const {
    if (record && record->wants_every_pass) Snapshot(pass);
  }

  void Finish(const char* last_pass, const Arenas& arenas) const {
    if (!record) return;
    Snapshot(last_pass);
    record->snapshots.back().text += ArenasText(arenas);
    for (const Task& task : work.tasks) {
      TaskRecord& entry = record->tasks.emplace_back();
      entry.kind = TraitsOf(task).name;
      entry.instruction = task.instruction ? int64_t(*task.instruction) : -1;
      entry.estimated_cycles = EstimatedCycles(task);
    }
  }

  void Snapshot(const char* pass) const {
    record->snapshots.push_back({pass, WorkText(work, program)});
  }

  const Program& program;
  const Work& work;
  PlanRecord* record;
};

}  // namespace

Summary EstimatePlan(const Program& program, const PlanRequest& request) {
  Builder builder(true);
  Summary summary = LowerProgram(program, request, builder);
  Work& work = builder.work;
  RemoveDeadTasks(work);
  const bool has_guards = SpreadGuards(work);
  FuseEpilogues(work);
  if (request.steps != 1) HoistInvariants(work);
  for (const Task& task : work.tasks) {
    if (task.stage != Stage::kChunk) continue;
    summary.step_cycles += EstimatedCycles(task);
    summary.weight_bytes += double(PackedBytes(task));
  }
  // Nothing may run ahead of an exit or of a guard.
  if (has_guards || program.continue_while) return summary;
  BatchSteps(work, 2);
  summary.best_chunk_steps = BestChunkSteps(work);
  return summary;
}

Plan MakePlan(const Program& program, const PlanRequest& request, PlanRecord* record) {
  Builder builder(request.chunk_steps != 1);
  Work& work = builder.work;
  const Recorder recorder{program, work, record};

  Summary summary = LowerProgram(program, request, builder);
  recorder.After("lowering");
  RemoveDeadTasks(work);
  recorder.After("dead tasks");
  const bool has_guards = SpreadGuards(work);
  recorder.After("guards");
  builder.FoldAllConstants();
  recorder.After("constants");
  FuseEpilogues(work);
  recorder.After("epilogues");
  if (request.steps != 1) HoistInvariants(work);
  recorder.After("invariants");
  if (request.chunk_steps > 1) BatchSteps(work, request.chunk_steps);
  recorder.After("segments");
  RemoveCopies(work);
  recorder.After("copies");
  if (has_guards) NestGuards(work);
  recorder.After("branches");
  SplitIntoBlocks(work, request.threads);
  recorder.After("blocks");
  const Arenas arenas = PlaceArrays(work);
  recorder.Finish("memory", arenas);

  const size_t ports =
      request.inputs.size() + program.outputs.size() + program.back_edges.size() + 1;
  return {std::move(summary), Compile(work, arenas, ports, request.threads, record)};
}

}  // namespace ort_recurrent::program
