// The kernel of a recurrent layer inside a program, or of two that step together.
#include "kernels/flush_subnormals.h"
#include "program/run/kernel_makers.h"
#include "rnn/cells_in_lanes.h"
#include "rnn/driver.h"
#include "rnn/packed_cells.h"

namespace ort_recurrent::program {
namespace {

using Roles = std::vector<Recurring::Role>;

// Returns a layer with its real sizes and strides, but no data.
Sequence<float> Planned(const Recurring& recurring, size_t layer, const Nest::Loop& rows,
                        const KernelRequest& request) {
  const Task& task = request.task;
  Sequence<float> planned = *recurring.layers[layer];
  planned.rows = size_t(rows.count);
  planned.steps = size_t(request.real(recurring.steps));
  for (size_t i = 0; i < task.operands.size(); ++i) {
    const auto [tensor, of_layer] = recurring.roles[i];
    if (of_layer != layer) continue;
    const Ints own = request.real(SizeSpan(task.operands[i].strides).subspan(task.loop_axes));
    // Lowering has made the inputs' features contiguous, but a result lies as its layout says.
    const int64_t by_feature = task.operands[i].dims[task.loop_axes + 2].sample() > 1 ? own[2] : 1;
    if (tensor) (planned.*tensor).strides = {own[0], own[1], rows.strides[i], by_feature};
    if (!tensor) planned.projected_stride = size_t(rows.strides[i]);
  }
  return planned;
}

void Bind(std::span<Sequence<float>> layers, const Roles& roles, kernels::Operands operands,
          const RunContext& context) {
  for (size_t i = 0; i < roles.size(); ++i) {
    Sequence<float>& s = layers[roles[i].layer];
    if (roles[i].tensor) (s.*roles[i].tensor).data = static_cast<std::byte*>(operands[i]);
    if (!roles[i].tensor) s.projected = static_cast<const float*>(operands[i]);
  }
  for (Sequence<float>& s : layers) s.start_backwards = context.backwards;
}

template <size_t kLayers>
Kernel InTurn(const std::array<Sequence<float>, kLayers>& planned, const Roles& roles,
              KernelRequest& request) {
  std::array<Schedule, kLayers> schedules;
  for (size_t i = 0; i < kLayers; ++i) {
    schedules[i] = MakeSchedule(planned[i], request.threads);
    request.NeedWorkspace(ScratchBytes(planned[i], schedules[i]));
  }
  return [planned, schedules, roles](kernels::Operands operands, RunContext& context) {
    std::array layers = planned;
    Bind(layers, roles, operands, context);
    for (size_t i = 0; i < kLayers; ++i)
      RunSequence(layers[i], schedules[i], context.workspace, context.pool, context.pool_size);
  };
}

bool ShareVectors(std::span<const Sequence<float>> layers, size_t threads) {
  return IsWorthPacking(layers[0], layers.size()) &&
         std::ranges::all_of(layers, [&](const Sequence<float>& layer) {
           const Schedule alone = MakeSchedule(layer, threads);
           const size_t workers = layers.size() > 1 ? alone.workers : alone.wanted;
           return CanPackCells(layer) && workers == 1;
         });
}

template <size_t kLayers>
Kernel LayersKernel(const std::array<Sequence<float>, kLayers>& planned, const Roles& roles,
                    KernelRequest& request) {
  if (!ShareVectors(planned, request.threads)) return InTurn(planned, roles, request);
  const auto weights = std::make_shared<const Buffer>(PackCellWeights(planned));
  request.routine.kept_bytes += weights->size();
  return [planned, roles, weights](kernels::Operands operands, RunContext& context) {
    const kernels::FlushSubnormals flush;
    std::array layers = planned;
    Bind(layers, roles, operands, context);
    RunPackedCells(layers, 0, layers[0].rows, weights->data(), true);
  };
}

}  // namespace

Kernel MakeKernel(const Recurring& recurring, KernelRequest& request) {
  const Nest::Loop rows = request.nest.TakeRows();
  const auto layer = [&](size_t index) { return Planned(recurring, index, rows, request); };
  if (recurring.layers.size() == 1)
    return LayersKernel(std::array{layer(0)}, recurring.roles, request);
  return LayersKernel(std::array{layer(0), layer(1)}, recurring.roles, request);
}

Kernel MakeKernel(const RecurringInLanes& in_lanes, KernelRequest& request) {
  const Recurring& recurring = in_lanes.recurring;
  const Sequence<float> planned = Planned(recurring, 0, request.nest.TakeRows(), request);
  request.NeedWorkspace(CellsInLanesScratchBytes(planned));
  return [planned, roles = recurring.roles](kernels::Operands operands, RunContext& context) {
    std::array layer = {planned};
    Bind(layer, roles, operands, context);
    RunCellsInLanes(layer[0], context.workspace);
  };
}

}  // namespace ort_recurrent::program
