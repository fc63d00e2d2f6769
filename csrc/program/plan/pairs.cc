// Two layers of tiny cells that follow each other, and do not depend on each other, become one
// task. Their cells then share vectors, and two chains of latencies take the time of one.
#include "program/plan/accesses.h"
#include "program/plan/passes.h"
#include "rnn/packed_cells.h"

namespace ort_recurrent::program {
namespace {

// Returns null unless it is one layer whose cells may be packed.
const Recurring* TinyLayerIn(const Task& task) {
  const Recurring* const layer = task.As<Recurring>();
  if (!layer || layer->layers.size() > 1) return nullptr;
  return CanPackCells(*layer->layers[0]) ? layer : nullptr;
}

bool CanPair(const Task& first, const Task& second) {
  const Recurring *const a = TinyLayerIn(first), *const b = TinyLayerIn(second);
  if (!a || !b || !AreAlike(*a->layers[0], *b->layers[0]) || a->steps != b->steps) return false;
  if (!RunTogether(first, second)) return false;
  if (first.operands.size() + second.operands.size() > kMaxOperands) return false;
  const auto loops = [](const Task& task) {
    return SizeSpan(task.operands[0].dims).first(task.loop_axes);
  };
  return std::ranges::equal(loops(first), loops(second)) && !Reads(second, first) &&
         !Reads(first, second);
}

void Pair(Task& first, const Task& second) {
  Recurring& both = std::get<Recurring>(first.operation);
  const Recurring& added = *second.As<Recurring>();
  both.layers.push_back(added.layers[0]);
  for (size_t i = 0; i < second.operands.size(); ++i) {
    const ptrdiff_t place = ptrdiff_t(i < second.results ? first.results++ : first.operands.size());
    first.operands.insert(first.operands.begin() + place, second.operands[i]);
    both.roles.insert(both.roles.begin() + place, {added.roles[i].tensor, 1});
  }
}

}  // namespace

void PairTinyLayers(Work& work) {
  std::vector<bool> is_removed(work.tasks.size());
  for (size_t t = 0; t + 1 < work.tasks.size(); ++t) {
    if (!CanPair(work.tasks[t], work.tasks[t + 1])) continue;
    Pair(work.tasks[t], work.tasks[t + 1]);
    is_removed[++t] = true;
  }
  RemoveTasks(work, is_removed);
}

}  // namespace ort_recurrent::program
