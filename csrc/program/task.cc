#include "program/task.h"

#include <algorithm>

namespace ort_recurrent::program {
namespace {

double OwnCount(const Task& task, size_t operand) {
  double count = 1;
  for (const int64_t dim : Dims(task.operands[operand].dims).subspan(task.loop_axes)) {
    count *= double(dim);
  }
  return count;
}

}  // namespace

void MergeLoops(Task& task) {
  const size_t first = task.within.size();
  Order order = PlainOrder(task.operands[0].rank());
  order.resize(task.loop_axes);
  std::stable_sort(order.begin() + ptrdiff_t(first), order.end(), [&](size_t a, size_t b) {
    return std::abs(task.operands[0].strides[a]) > std::abs(task.operands[0].strides[b]);
  });
  for (View& view : task.operands) view = view.Permuted(order);

  for (size_t axis = first; axis < task.loop_axes;) {
    const int64_t count = task.operands[0].dims[axis];
    const auto continues = [&](const View& view) {
      return view.strides[axis - 1] == view.strides[axis] * count;
    };
    const bool merges = count > 1 && axis > first && std::ranges::all_of(task.operands, continues);
    if (count != 1 && !merges) {
      ++axis;
      continue;
    }
    for (View& view : task.operands) {
      if (merges) view.dims[axis - 1] *= count, view.strides[axis - 1] = view.strides[axis];
      view.dims.erase(view.dims.begin() + ptrdiff_t(axis));
      view.strides.erase(view.strides.begin() + ptrdiff_t(axis));
    }
    --task.loop_axes;
  }
}

bool NeedsSlack(const Task& task, size_t operand) {
  if (task.As<TapFolding>()) return operand >= 2;
  return task.As<Contracting>() && operand == 2 && task.operands[0].dims.back() % Lanes() != 0;
}

double Iterations(const Task& task) {
  double count = 1;
  for (size_t axis = task.within.size(); axis < task.loop_axes; ++axis) {
    count *= double(task.operands[0].dims[axis]);
  }
  return count;
}

double EstimatedCycles(const Task& task) {
  const double iterations = Iterations(task), lanes = double(Lanes());
  // Two vector multiply-adds a cycle.
  if (task.As<Contracting>()) {
    return iterations * OwnCount(task, 1) * std::max(1.0, OwnCount(task, 0) / lanes) / 2;
  }
  if (const Multiplying* product = task.As<Multiplying>()) {
    return iterations * double(product->matrix->strip_count() * product->matrix->depth()) / 2;
  }
  if (const Recurring* layer = task.As<Recurring>()) {
    const double vectors = double(PackedBytes(task)) / sizeof(float) / lanes;
    return iterations * double(layer->sequence->steps) * (vectors / 2 + 100);
  }
  if (task.As<ScalarWork>()) return iterations * (10 + OwnCount(task, 1));
  if (task.As<Calling>()) return iterations * 1000;
  if (task.As<Gathering>()) return iterations / 4;
  return iterations * OwnCount(task, 1) / lanes * 3;
}

size_t PackedBytes(const Task& task) {
  if (const Multiplying* product = task.As<Multiplying>()) return product->matrix->bytes();
  const Recurring* layer = task.As<Recurring>();
  if (!layer) return 0;
  const Matrices<float>::Direction& m = layer->sequence->matrices.directions[0];
  return layer->sequence->spec.directions *
         (m.input.bytes() + m.recurrent.bytes() + m.second.bytes());
}

bool IsProduct(const Task& task) { return task.As<Contracting>() || PackedBytes(task) > 0; }

}  // namespace ort_recurrent::program
