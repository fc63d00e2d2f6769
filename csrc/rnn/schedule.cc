#include "rnn/schedule.h"

#include <algorithm>

#include "base/cost.h"
#include "base/threads.h"
#include "rnn/packed_cells.h"
#include "rnn/small_cells.h"

namespace ort_recurrent {
namespace {

// The time to multiply, or to fetch the weights from L2, whichever is longer.
template <class T>
double ProductCycles(const Matrix<T>& matrix, double rows) {
  const double loads = double(matrix.panel_count()) * double(matrix.depth());
  return std::max(loads * rows / cost::kMultiplyAddsPerCycle,
                  double(matrix.bytes()) / cost::kBytesPerCycleFromL2);
}

}  // namespace

template <class T>
Schedule MakeSchedule(const Sequence<T>& s, size_t threads) {
  const auto& m = s.matrices.directions[0];
  const size_t directions = s.spec.directions, gates = s.spec.gates();
  const size_t units = m.input.panel_count() / gates;
  const auto step_cycles = [&](size_t rows) {
    const double activations = 12.0 * double(m.input.panel_count() * rows);
    return ProductCycles(m.recurrent, double(rows)) + ProductCycles(m.second, double(rows)) +
           activations + 150;
  };
  const double steps = double(s.steps);
  const double projection = ProductCycles(m.input, steps * double(s.rows));
  const double recurrence = steps * step_cycles(s.rows);

  Schedule plan;
  const double worth = double(directions) * (projection + recurrence) / cost::kCyclesPerLayerWorker;
  plan.wanted = size_t(std::clamp(worth, 1.0, double(MostWorkers())));
  const size_t workers = std::min(threads, plan.wanted);
  const bool mostly_projects = projection > recurrence;
  if constexpr (std::is_same_v<T, float>) {
    // Small cells take whole rows to a worker, and only a team shares the projection of one row.
    plan.has_small_cells = HasSmallCells(s) && !(mostly_projects && workers > s.rows);
    if (plan.has_small_cells) {
      plan.packs_cells = CanPackCells(s) && IsWorthPacking(s);
      // Cells share the time of their steps, but not that of their projections.
      if (!mostly_projects)
        plan.wanted = std::min(plan.wanted, CeilDiv(s.rows, cost::kSmallCellsPerWorker));
      plan.workers = std::min(workers, plan.wanted);
      return plan;
    }
  }
  const size_t each = std::max<size_t>(1, workers / directions);

  plan.groups = CeilDiv(s.rows, cost::kMaxGroupRows);
  const size_t r_bytes = m.recurrent.bytes() + m.second.bytes();
  // Unpacked weights are summed in another order for one or two rows, so threads must not regroup.
  const bool may_regroup = m.input.is_packed() && m.recurrent.is_packed();
  if (each > 1 && may_regroup) {
    // Rows need no waiting between steps, but every group reads all of the weights.
    const size_t step_bytes = r_bytes + (s.steps == 1 ? m.input.bytes() : 0);
    const size_t fewest_rows = step_bytes <= cost::StepWeightsInL1()   ? 1
                               : step_bytes <= cost::StepWeightsInL2() ? 3
                                                                       : size_t{cost::kRowsForL2};
    plan.groups = plan.groups > each ? RoundUp(plan.groups, each)
                                     : std::max(plan.groups, std::min(each, s.rows / fewest_rows));
  }
  plan.group_rows = CeilDiv(s.rows, plan.groups);

  const size_t spare = each / plan.groups;
  if (spare > 1) {
    const double phases = m.second.panel_count() ? 2 : 1;
    const double parts = s.steps == 1
                             ? double(spare)
                             : step_cycles(plan.group_rows) / phases / cost::kCyclesPerStepPart;
    plan.team = plan.parts = std::max<size_t>(1, std::min({spare, units, size_t(parts)}));
    if (plan.team == 1 && may_regroup && s.steps > 1 && projection > cost::kCyclesPerLayerWorker) {
      plan.project_ahead = true;
      plan.team = mostly_projects ? std::min(spare, 2 + size_t(projection / recurrence)) : 2;
      // Several parts for each member, so that the one who takes the steps can help out after.
      const size_t pieces = std::min(mostly_projects ? 2 * plan.team : 1, kMaxWorkers - 1);
      plan.parts = 1 + pieces;
      plan.projects_by_rows = units < pieces;
    }
  }
  plan.workers = std::min(workers, directions * plan.groups * plan.team);

  // Each chunk reads all of W and may evict R, so it must be long enough to repay that.
  constexpr size_t kMinChunkRows = cost::kRowsForMemory;
  // Products wait in L2 beside R, if R leaves any room.
  const size_t row_bytes = m.input.panel_count() * m.input.lanes() * sizeof(T);
  size_t rows =
      std::clamp(cost::L2Block() / row_bytes * plan.team, kMinChunkRows, cost::kMaxChunkRows);
  // Nothing overlaps the first chunk's projection, so short chunks end sooner.
  if (plan.project_ahead) {
    const size_t slices = plan.projects_by_rows ? plan.parts - 1 : 1;
    rows = std::clamp(s.steps * plan.group_rows / 8, cost::kAheadRows * slices,
                      kMinChunkRows * slices);
  }
  const size_t chunks = CeilDiv(s.steps, std::max<size_t>(1, rows / plan.group_rows));
  plan.chunk_rows = plan.group_rows * (chunks ? CeilDiv(s.steps, chunks) : 1);

  // These many panels divide into whole tiles, and their sums stay in L1.
  plan.block_units = std::min(units, (plan.group_rows <= 4 ? 24 : 12) / gates);
  return plan;
}

template Schedule MakeSchedule(const Sequence<float>&, size_t);
template Schedule MakeSchedule(const Sequence<double>&, size_t);

}  // namespace ort_recurrent
