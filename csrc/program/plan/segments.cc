// How often each task runs. What is the same in every step runs once. Only a cycle through a state
// must run step by step; everything before, between and after the cycles runs for a whole chunk of
// steps at once, so that a product has many rows to share its weights.
//
// For two stacked cells and an output layer, the segments are:
//
//   W1 x     |  cell 1        |  W2 h1    |  cell 2        |  output layer
//   chunk    |  step by step  |  chunk    |  step by step  |  chunk
//
// An array that passes between segments gets room for every step of the chunk.
#include <algorithm>

#include "base/cost.h"
#include "program/plan/accesses.h"
#include "program/plan/components.h"
#include "program/plan/passes.h"
#include "program/plan/stages.h"

namespace ort_recurrent::program {
namespace {

size_t BytesRead(const Work& work, const Task& task, bool by_step) {
  size_t bytes = by_step ? 0 : PackedBytes(task);
  for (const View& view : task.operands) {
    const Array& array = work.ArrayOf(view);
    if ((array.changes == Changes::kByStep) == by_step) {
      bytes += size_t(view.SampleReach()) * SizeOf(array.type);
    }
  }
  return bytes;
}

// A value this large is better used while it is in the cache than kept for a chunk, unless the task
// has still more weights to read.
bool KeepsTogether(const Work& work, const Task& task, const Array& array) {
  if (array.home == Array::kState) return true;
  // A product between two such values would go step by step too, and read its weights in each.
  const size_t bulky = work.has_far_weights ? cost::BulkyBesideFarWeights() : cost::BulkyValue();
  const bool is_bulky = array.home == Array::kScratch && array.sample_bytes() >= bulky;
  return is_bulky &&
         !(IsProduct(task) && BytesRead(work, task, false) > BytesRead(work, task, true));
}

// The tasks of Stage::kChunk, which are those from `first` to `last`, in segments.
std::vector<std::vector<size_t>> FindSegments(const Work& work, size_t first, size_t last) {
  // The arrays are the first nodes, so that they never hold up the order.
  const size_t arrays = work.arrays.size();
  Graph graph(arrays + last);
  for (size_t t = first; t < last; ++t) {
    const Task& task = work.tasks[t];
    for (size_t i = 0; i < task.operands.size(); ++i) {
      const size_t array = task.operands[i].array;
      if (work.arrays[array].changes != Changes::kByStep) continue;
      const bool writes = i < task.results,
                 both_ways = KeepsTogether(work, task, work.arrays[array]);
      if (writes || both_ways) graph[arrays + t].push_back(array);
      if (!writes || both_ways) graph[array].push_back(arrays + t);
    }
  }
  std::vector<std::vector<size_t>> segments;
  for (const std::vector<size_t>& component : OrderedComponents(graph)) {
    std::vector<size_t> tasks;
    for (const size_t node : component) {
      if (node >= arrays + first) tasks.push_back(node - arrays);
    }
    if (!tasks.empty()) segments.push_back(std::move(tasks));
  }
  return segments;
}

// Whether a task that is in no cycle with others needs its own result from the step before.
bool FeedsItself(const Work& work, const Task& task) {
  const auto is_state = [&](const View& view) { return work.ArrayOf(view).home == Array::kState; };
  return std::ranges::any_of(task.operands, is_state) ||
         std::ranges::count(task.read(), task.operands[0].array, &View::array);
}

void ArrangeInSegments(Work& work, const Size& steps) {
  const std::span<Task> chunk = TasksOf(std::span(work.tasks), Stage::kChunk);
  const size_t first = size_t(chunk.data() - work.tasks.data());
  std::vector<Task> arranged;
  for (const std::vector<size_t>& segment : FindSegments(work, first, first + chunk.size())) {
    const bool is_stepwise = segment.size() > 1 || FeedsItself(work, work.tasks[segment[0]]);
    if (is_stepwise) work.loops.push_back({steps});
    for (const size_t t : segment) {
      arranged.push_back(std::move(work.tasks[t]));
      if (is_stepwise) arranged.back().within = {work.loops.size() - 1};
    }
  }
  std::ranges::move(arranged, chunk.begin());
}

}  // namespace

void HoistInvariants(Work& work) {
  for (Task& task : work.tasks) {
    const bool is_invariant = work.ArrayOf(task.operands[0]).changes != Changes::kByStep;
    if (task.stage != Stage::kChunk || !is_invariant) continue;
    task.stage = Stage::kFirst;
    task.guards.clear();
  }
  std::ranges::stable_sort(work.tasks, {}, &Task::stage);
}

void BatchSteps(Work& work, const Size& steps) {
  ArrangeInSegments(work, steps);
  const auto accesses = AccessesOf(work);
  for (size_t a = 0; a < work.arrays.size(); ++a) {
    Array& array = work.arrays[a];
    if (array.home == Array::kDelayLine) {
      array.count += CheckedCount(array.step_stride, steps);
    }
    if (array.home != Array::kScratch || array.changes != Changes::kByStep || accesses[a].empty())
      continue;
    const std::vector<size_t>& loop = work.tasks[accesses[a].front().task].within;
    if (!loop.empty() && loop == work.tasks[accesses[a].back().task].within) {
      array.depth = 1;
    } else {
      array.step_stride = array.count;
      array.count = CheckedCount(array.count, steps);
    }
  }
  for (Task& task : work.tasks) {
    for (View& view : task.operands) {
      const Size stride = work.ArrayOf(view).step_stride;
      if (task.stage == Stage::kChunk) view = view.WithAxis(0, steps, stride);
      if (task.stage > Stage::kChunk) view.offset += (steps - 1) * stride;
    }
    task.loop_axes += task.stage == Stage::kChunk;
  }
}

int64_t LiveBytesOfAStep(const Work& work) {
  const auto accesses = AccessesOf(work);
  std::vector<int64_t> growth(work.tasks.size() + 1);
  for (size_t a = 0; a < work.arrays.size(); ++a) {
    const Array& array = work.arrays[a];
    if (array.home == Array::kPort || array.step_stride == 0) continue;
    const int64_t bytes =
        std::min(array.step_stride.sample(), int64_t{1} << 32) * int64_t(SizeOf(array.type));
    growth[accesses[a].front().task] += bytes;
    growth[accesses[a].back().task + 1] -= bytes;
  }
  int64_t live = 0, peak = 1;
  for (const int64_t bytes : growth) peak = std::max(peak, live += bytes);
  return peak;
}

// A chunk's values should stay in L1, unless it has weights to read: then in L2, and in proportion
// to them.
int64_t BestChunkSteps(const Work& work) {
  size_t weights = 0;
  for (const Task& task : work.tasks) {
    const bool is_batched = task.stage == Stage::kChunk && task.within.empty();
    if (is_batched && IsProduct(task)) weights += BytesRead(work, task, false);
  }
  const size_t room = weights ? std::max(cost::ChunkInL2(), weights / 2) : cost::ChunkInL1();
  return std::clamp<int64_t>(int64_t(room) / LiveBytesOfAStep(work), 1, cost::kMaxChunkSteps);
}

}  // namespace ort_recurrent::program
