#include "program/plan/passes.h"

namespace ort_recurrent::program {

Plan MakePlan(const Program& program, const PlanRequest& request) {
  Builder builder(request.chunk_steps != 1);
  Plan plan{LowerProgram(program, request, builder), {}};
  Work& work = builder.work;
  RemoveDeadTasks(work);
  const bool has_guards = SpreadGuards(work);
  if (request.chunk_steps != 0) builder.FoldAllConstants();
  FuseRectifiers(work);
  if (request.steps != 1) HoistInvariants(work);
  if (request.chunk_steps == 0) {
    for (const Task& task : work.tasks) {
      if (task.stage != Stage::kChunk) continue;
      plan.outline.step_cycles += EstimatedCycles(task);
      plan.outline.weight_bytes += double(PackedBytes(task));
    }
    // Nothing may run ahead of an exit or of a guard.
    if (has_guards || program.continue_while) return plan;
    BatchSteps(work, 2);
    plan.outline.best_chunk_steps = BestChunkSteps(work);
    return plan;
  }
  if (request.chunk_steps > 1) BatchSteps(work, request.chunk_steps);
  RemoveCopies(work);
  if (has_guards) NestGuards(work);
  SplitIntoBlocks(work, request.threads);
  const size_t ports =
      request.inputs.size() + program.outputs.size() + program.back_edges.size() + 1;
  plan.routine = Compile(work, PlaceArrays(work), ports, request.threads);
  return plan;
}

}  // namespace ort_recurrent::program
