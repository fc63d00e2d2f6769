#include "program/known_sizes.h"

#include <algorithm>

namespace ort_recurrent::program {
namespace {

// Returns the place in its array of a view's element, counted in row-major order.
int64_t PlaceOf(const View& view, int64_t element) {
  int64_t place = view.offset.sample();
  for (size_t axis = view.rank(); axis-- > 0;) {
    place += element % view.dims[axis].sample() * view.strides[axis].sample();
    element /= view.dims[axis].sample();
  }
  return place;
}

}  // namespace

Size KnownSize(const Array& array, int64_t index) {
  const auto found = array.formulas.find(index);
  if (found != array.formulas.end()) return found->second;
  return static_cast<const int64_t*>(array.data)[index];
}

bool CanFollowSizes(const Task& task, const Work& work) {
  if (task.operands[0].count().sample() > int64_t(kMaxRank)) return false;
  if (const ScalarWork* const scalar = task.As<ScalarWork>()) return scalar->on_sizes;
  const auto is_int64 = [&](const View& view) {
    return work.ArrayOf(view).type == DataType::kInt64;
  };
  return task.As<Copying>() && std::ranges::all_of(task.operands, is_int64);
}

void FollowSizes(const Task& task, Work& work) {
  const auto is_plain = [&](const View& view) { return work.ArrayOf(view).formulas.empty(); };
  if (std::ranges::all_of(task.read(), is_plain)) return;
  if (!CanFollowSizes(task, work)) {
    for (const View& view : task.read()) {
      for (const auto& [index, size] : work.ArrayOf(view).formulas) size.Pinned();
    }
    return;
  }
  const View& out = task.operands[0];
  for (int64_t element = 0; element < out.count(); ++element) {
    const auto operand = [&](const View& view) {
      return KnownSize(work.ArrayOf(view), PlaceOf(view, element));
    };
    const ScalarWork* const scalar = task.As<ScalarWork>();
    const Size first = operand(task.operands[1]);
    const Size result = scalar ? scalar->on_sizes(first, operand(task.operands.back())) : first;
    if (!result.is_fixed()) work.arrays[out.array].formulas[PlaceOf(out, element)] = result;
  }
}

}  // namespace ort_recurrent::program
