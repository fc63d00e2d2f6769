// Chooses the tasks that take their steps in the lanes. It starts with all that can, and drops each
// that gains no more than its transpositions cost. All cycles are those of one step.
#include <algorithm>
#include <cmath>

#include "base/cost.h"
#include "program/plan/lanes.h"
#include "program/plan/passes.h"
#include "rnn/cells_in_lanes.h"
#include "rnn/packed_cells.h"

namespace ort_recurrent::program {
namespace {

// Each goes forwards and then backwards, since dropping one task may tip its neighbours.
constexpr int kRounds = 2;

double Elements(const View& view) { return double(view.SampleReach(1)); }

double TransposingCycles(const View& view) {
  for (size_t axis = 1; axis < view.rank(); ++axis) {
    if (view.strides[axis].sample() == 1 &&
        view.dims[axis].sample() >= kernels::Transposition::kFewest)
      return Elements(view) * cost::kCyclesToChangeLanes;
  }
  return Elements(view);  // one at a time
}

double StepCycles(const Task& task) {
  return EstimatedCycles(task) /
         double(task.within.empty() ? task.operands[0].dims[0].sample() : 1);
}

// How many lanes a row of so many values takes up, for each that it uses.
double Waste(int64_t values) {
  return double(RoundedUp(values, Lanes()).sample()) / double(values);
}

double ProductGain(const Task& task) {
  const View &out = task.operands[0], &b = task.operands[2];
  const size_t term_axes = task.As<Convolving>() ? 3 : task.operands[1].rank() - task.loop_axes;
  const int64_t terms = CountOf(SizeSpan(b.dims).subspan(task.loop_axes, term_axes)).sample();
  const int64_t columns = out.dims.back().sample();
  const double in_lanes =
      Elements(out) * double(terms) / double(Lanes()) / cost::kMultiplyAddsPerCycle;
  return in_lanes * (Waste(columns) * (columns <= Lanes() ? cost::kProductOfOneVector : 1) - 1);
}

double RecurrentGain(const Task& task, const Recurring& recurring) {
  const Sequence<float>& layer = *recurring.layers[0];
  const double rows = Iterations(task) / double(task.operands[0].dims[0].sample());
  const double in_lanes = rows * RowCyclesInLanes(layer) / double(Lanes());
  const double slowness =
      CanPackCells(layer) ? cost::kPackedCells : Waste(int64_t(layer.matrices.sizes.hidden));
  return in_lanes * (slowness - 1);
}

// Whether some axis is contiguous on both sides, or the source only repeats.
bool CopiesRuns(const Task& copy) {
  const View &to = copy.operands[0], &from = copy.operands[1];
  for (size_t axis = 1; axis < to.rank(); ++axis) {
    if (to.MovesInSample(axis) && to.strides[axis].sample() == 1)
      return std::abs(from.strides[axis].sample()) <= 1;
  }
  return false;
}

double Gain(const Task& task) {
  if (task.As<Contracting>() || task.As<Convolving>()) return ProductGain(task);
  if (const Recurring* const layer = task.As<Recurring>()) return RecurrentGain(task, *layer);
  const double elements = Elements(task.operands[0]);
  if (task.As<RowReducing>()) return elements * cost::kCyclesToJoinLanes;
  if (task.As<Copying>() && !CopiesRuns(task)) return elements * cost::kCyclesToTranspose;
  return -elements / double(Lanes()) * cost::kCyclesThroughL2;
}

class LaneChooser {
 public:
  explicit LaneChooser(const Work& work)
      : work_(work), is_chosen_(work.tasks.size()), uses_(work.arrays.size()) {
    for (size_t a = 0; a < work.arrays.size(); ++a) {
      const Array& array = work.arrays[a];
      uses_[a].plain = array.home != Array::kScratch || !array.step_stride.is_fixed();
    }
    for (size_t t = 0; t < work.tasks.size(); ++t) {
      is_chosen_[t] = HasLaneForm(work, work.tasks[t]);
      Count(t, 1);
    }
  }

  std::optional<LaneChoice> Choose() {
    for (int round = 0; round < kRounds; ++round) {
      for (size_t t = 0; t < work_.tasks.size(); ++t) Reconsider(t);
      for (size_t t = work_.tasks.size(); t-- > 0;) Reconsider(t);
    }
    LaneChoice choice{is_chosen_, {}};
    double gain = 0, cycles = 0;
    for (size_t t = 0; t < work_.tasks.size(); ++t) {
      if (work_.tasks[t].stage == Stage::kChunk) cycles += StepCycles(work_.tasks[t]);
      if (is_chosen_[t]) gain += Gain(work_.tasks[t]);
    }
    for (const Uses& uses : uses_) {
      choice.arrays.push_back(uses.plain == 0 && uses.in_lanes > 0);
      gain -= uses.Cycles();
    }
    if (gain <= cost::kLeastGainFromLanes * cycles) return std::nullopt;
    return choice;
  }

 private:
  // Of an array that changes from step to step.
  struct Uses {
    double Cycles() const { return plain ? cycles_to_transpose : 0; }

    int64_t plain = 0;  // the reasons why it must stay as it is
    int64_t in_lanes = 0;
    double cycles_to_transpose = 0;
  };

  void Count(size_t t, int64_t times) {
    for (const View& view : work_.tasks[t].operands) {
      if (!ChangesByStep(work_, view)) continue;
      Uses& uses = uses_[view.array];
      if (is_chosen_[t]) uses.cycles_to_transpose += double(times) * TransposingCycles(view);
      (is_chosen_[t] ? uses.in_lanes : uses.plain) += times;
    }
  }

  void Flip(size_t t) {
    Count(t, -1);
    is_chosen_[t].flip();
    Count(t, 1);
  }

  double CyclesToTranspose(const Task& task) const {
    double cycles = 0;
    for (auto view = task.operands.begin(); view != task.operands.end(); ++view) {
      const bool is_first = std::ranges::find(task.operands, view->array, &View::array) == view;
      if (is_first) cycles += uses_[view->array].Cycles();
    }
    return cycles;
  }

  void Reconsider(size_t t) {
    if (!is_chosen_[t]) return;
    const Task& task = work_.tasks[t];
    const double if_kept = CyclesToTranspose(task) - Gain(task);
    Flip(t);
    if (if_kept < CyclesToTranspose(task)) Flip(t);
  }

  const Work& work_;
  std::vector<bool> is_chosen_;
  std::vector<Uses> uses_;  // by array
};

}  // namespace

std::optional<LaneChoice> ChooseLanes(const Work& work) {
  if (LiveBytesOfAStep(work) * Lanes() > int64_t(cost::ChunkInLanes())) return std::nullopt;
  return LaneChooser(work).Choose();
}

}  // namespace ort_recurrent::program
