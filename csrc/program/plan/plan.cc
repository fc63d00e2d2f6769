#include "base/cost.h"
#include "program/plan/accesses.h"
#include "program/plan/lanes.h"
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

void EstimateCosts(const Work& work, Plan& plan) {
  plan.planning_cycles = cost::kPlanningCyclesPerTask * double(work.tasks.size() + 1);
  for (const Array& array : work.arrays) {
    if (!array.count.is_fixed()) plan.free_elements += array.count;
  }
  for (const Task& task : work.tasks) {
    if (task.stage != Stage::kChunk) continue;
    plan.outline.step_cycles += EstimatedCycles(task);
    plan.outline.weight_bytes += double(PackedBytes(task));
    if (work.ArrayOf(task.operands[0]).is_deferred) plan.deferred_cycles += EstimatedCycles(task);
  }
}

// Keeps the work for binding, without the constants that no task reads any more.
void KeepWork(Work work, Plan& plan) {
  const auto accesses = AccessesOf(work);
  for (size_t a = 0; a < work.arrays.size(); ++a) {
    if (accesses[a].empty()) work.arrays[a].owner.reset();
  }
  plan.blueprint.work = std::move(work);
  plan.blueprint.MakeFixedKernels();
}

}  // namespace

void EstimatePlan(const Program& program, const PlanSizes& request, Plan& plan) {
  Builder builder(true);
  plan.outline = LowerProgram(program, request, builder);
  Work& work = builder.work;
  RemoveDeadTasks(work);
  const bool has_guards = SpreadGuards(work);
  FuseEpilogues(work);
  if (request.steps != 1) HoistInvariants(work);
  EstimateCosts(work, plan);
  // Nothing may run ahead of an exit or of a guard.
  if (has_guards || program.continue_while) return;
  BatchSteps(work, 2);
  plan.outline.best_chunk_steps = BestChunkSteps(work);
  plan.outline.gains_from_lanes = ChooseLanes(work).has_value();
}

void MakePlan(const Program& program, const PlanSizes& request, Plan& plan) {
  Builder builder(request.chunk_steps != 1);
  Work& work = builder.work;
  const Recorder recorder{program, work, plan.blueprint.record};

  plan.outline = LowerProgram(program, request, builder);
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
  EstimateCosts(work, plan);
  const bool has_step_axis = request.chunk_steps > 1;
  if (has_step_axis) BatchSteps(work, request.chunk_steps);
  recorder.After("segments");
  const std::optional<LaneChoice> lanes = has_step_axis ? ChooseLanes(work) : std::nullopt;
  const bool is_in_lanes = lanes && request.chunk_steps == Lanes();
  if (is_in_lanes) PutStepsInLanes(work, *lanes);
  // Such a chunk lives in one core's L2, and moving it to another costs more than that saves.
  const size_t threads = is_in_lanes ? 1 : request.threads;
  recorder.After("lanes");
  if (work.has_far_weights) LinkProducts(work);
  RemoveCopies(work);
  recorder.After("copies");
  CopyWithGaps(work, has_step_axis);
  recorder.After("gaps");
  JoinNeighbours(work);
  recorder.After("neighbours");
  PairTinyLayers(work);
  recorder.After("pairs");
  if (has_guards) NestGuards(work);
  recorder.After("branches");
  SplitIntoBlocks(work, threads);
  recorder.After("blocks");
  plan.blueprint.arenas = PlaceArrays(work);
  recorder.Finish("memory", plan.blueprint.arenas);

  plan.blueprint.ports =
      request.inputs.size() + program.outputs.size() + program.back_edges.size() + 1;
  plan.blueprint.threads = threads;
  KeepWork(std::move(work), plan);
}

size_t Plan::Bytes() const {
  const Work& work = blueprint.work;
  size_t bytes = sizeof(Plan) + sizes.bytes() + work.arrays.size() * sizeof(Array);
  for (const Array& array : work.arrays) bytes += array.owner ? array.owner->size() : 0;
  for (const Task& task : work.tasks) {
    bytes += sizeof(Task) + 2 * sizeof(KernelCall) + task.operands.size() * sizeof(View);
  }
  return bytes;
}

BoundPlan Bind(std::shared_ptr<const Plan> plan, const RealSizes& real, double growth) {
  const Outline& outline = plan->outline;
  const auto bound = [&](const std::vector<Sizes>& shapes) {
    std::vector<Ints> result;
    result.reserve(shapes.size());
    for (const Sizes& shape : shapes) result.push_back(real(shape));
    return result;
  };
  return {plan,
          {bound(outline.output_shapes), bound(outline.state_shapes), bound(outline.cache_changes),
           outline.is_steady, outline.fits_any_length, outline.best_chunk_steps,
           outline.gains_from_lanes, outline.step_cycles * growth, outline.weight_bytes},
          Compile(plan->blueprint, real)};
}

}  // namespace ort_recurrent::program
