// What each kind of task becomes once its steps are in the lanes. An element-wise task, a copy and
// a stencil stay as they are, since they fill their vectors from whichever loop is contiguous.
#include <algorithm>

#include "program/plan/lanes.h"
#include "program/run/windows.h"
#include "rnn/cells_in_lanes.h"

namespace ort_recurrent::program {
namespace {

// Each becomes a task.
constexpr size_t kMostRectangles = 32;

// Makes the steps the last of the operation's own axes.
View StepsLast(const View& view) {
  return view.WithAxis(view.rank(), view.dims[0], view.strides[0]).WithoutAxis(0);
}

Task WithOwnLanes(Task task, Operation operation) {
  task.operation = std::move(operation);
  for (View& view : task.operands) view = StepsLast(view);
  --task.loop_axes;
  return task;
}

// Makes the last axis the innermost loop.
View LastAsLoop(const View& view, size_t loop_axes) {
  return view.WithAxis(loop_axes, view.dims.back(), view.strides.back()).WithoutAxis(view.rank());
}

// The columns of a product become rows, which take their weights one at a time, and the steps
// become its columns. This is for `panels` of `width` columns, from panel `first` on.
Task ProductOfColumns(const Work& work, Task task, int64_t first, const Size& panels,
                      const Size& width) {
  const size_t loops = task.loop_axes;
  const Size spacing = task.operands[2].dims.back();
  const auto by_panel = [&](const View& view) {
    const size_t last = view.rank() - 1;
    return view.Narrowed(last, first * spacing, panels, spacing)
        .WithAxis(last + 1, width, view.strides[last]);
  };
  View &out = task.operands[0], &a = task.operands[1], &b = task.operands[2];
  out = by_panel(out);
  if (task.operands.size() > 3) task.operands[3] = by_panel(task.operands[3]);
  a = a.WithAxis(loops, panels).WithAxis(loops + 1, width);
  b = b.Narrowed(b.rank() - 2, first, panels).Narrowed(b.rank() - 1, 0, width);
  b = LastAsLoop(LastAsLoop(b, loops), loops);
  task.loop_axes += 2;
  if (ChangesByStep(work, a)) std::swap(a, b);
  task = WithOwnLanes(std::move(task), Contracting{});
  task.operands[1] = task.operands[1].WithoutAxis(task.operands[1].rank() - 1);
  return task;
}

void AddProducts(const Work& work, Task task, std::vector<Task>& tasks) {
  View& b = task.operands[2];
  if (b.rank() == task.operands[1].rank() + 1) b = b.WithAxis(b.rank() - 1);  // as one panel
  const int64_t columns = task.operands[0].dims.back().Pinned(), width = b.dims.back().Pinned();
  if (columns >= width) tasks.push_back(ProductOfColumns(work, task, 0, columns / width, width));
  if (columns % width)
    tasks.push_back(ProductOfColumns(work, task, columns / width, 1, columns % width));
}

// The slides down and across, of a task on Windows.
std::array<RealSlide, 2> SlidesOf(const Task& task) {
  const Windows& windows = *TraitsOf(task).windows;
  return {RealSlide(windows.down, task.operands[1], task.loop_axes, {}),
          RealSlide(windows.across, task.operands[1], task.loop_axes + 1, {})};
}

// Keeps a stretch of the positions along one axis of the image, and only the taps that it has.
void NarrowWindows(Task& task, size_t image_axis, const RealSlide& slide, const Stretch& stretch) {
  const size_t positions = task.loop_axes - 2 + image_axis, taps = task.loop_axes + image_axis;
  View& x = task.operands[1];
  x.offset += slide.start;
  x.strides[positions] = slide.stride;
  x.strides[taps] = slide.tap_stride;
  for (size_t i = 0; i < task.operands.size(); ++i) {
    View& view = task.operands[i];
    view = view.Narrowed(positions, stretch.begin, stretch.count());
    if (i == 1 || i == 2) view = view.Narrowed(taps, stretch.first_tap, stretch.taps);
  }
}

Task AsStencil(Task task, const WindowReducing& reducing, int64_t counted_taps) {
  const bool has_weights = task.operands.size() > 2;
  task.operation = TapReducing{has_weights ? ArrayKernels().weighted_sum : reducing.run,
                               reducing.averages ? std::max<int64_t>(counted_taps, 1) : 1};
  for (View& view : task.operands) view = LastAsLoop(view, task.loop_axes);
  ++task.loop_axes;
  return task;
}

// Windows that hang over the edges become a task for each rectangle of positions with the same
// taps.
void AddRectangles(const Work& work, const Task& task, std::vector<Task>& tasks) {
  const auto [down, across] = SlidesOf(task);
  for (const Stretch& lines : down.stretches) {
    for (const Stretch& columns : across.stretches) {
      Task part = task;
      part.operands.pop_back();  // the number of the position
      NarrowWindows(part, 0, down, lines);
      NarrowWindows(part, 1, across, columns);
      if (const WindowReducing* const reducing = task.As<WindowReducing>()) {
        tasks.push_back(AsStencil(part, *reducing, lines.counted_taps * columns.counted_taps));
      } else {
        AddProducts(work, std::move(part), tasks);
      }
    }
  }
}

bool HasFewRectangles(const Task& task) {
  const auto [down, across] = SlidesOf(task);
  return down.stretches.size() * across.stretches.size() <= kMostRectangles &&
         std::ranges::count(down.stretches, 0, &Stretch::taps) == 0 &&
         std::ranges::count(across.stretches, 0, &Stretch::taps) == 0;
}

// Whether that is the only input that changes from step to step.
bool StepsOnlyIn(const Work& work, const Task& task, size_t operand) {
  for (size_t i = task.results; i < task.operands.size(); ++i) {
    if (ChangesByStep(work, task.operands[i]) != (i == operand)) return false;
  }
  return true;
}

bool HasFixedFloats(const Work& work, const Task& task) {
  const Traits traits = TraitsOf(task);
  const auto has_fixed_floats = [&](const View& view) {
    return work.ArrayOf(view).type == DataType::kFloat32 && view.WithoutAxis(0).is_fixed() &&
           view.SampleReach(1) > 0;
  };
  const auto values = std::span(task.operands).first(task.operands.size() - bool(traits.windows));
  return traits.has_fixed_sizes && std::ranges::all_of(values, has_fixed_floats);
}

}  // namespace

bool HasLaneForm(const Work& work, const Task& task) {
  if (task.stage != Stage::kChunk || !task.within.empty() || !HasFixedFloats(work, task))
    return false;
  if (task.As<Copying>() || task.As<Elementwise>()) return true;
  if (const Recurring* const layer = task.As<Recurring>()) {
    const auto changes = [&](const View& view) { return ChangesByStep(work, view); };
    return CanRunInLanes(*layer->layers[0]) && std::ranges::all_of(task.operands, changes);
  }
  if (const Contracting* const product = task.As<Contracting>())
    return !product->bands && (StepsOnlyIn(work, task, 1) || StepsOnlyIn(work, task, 2));
  if (!StepsOnlyIn(work, task, 1)) return false;
  if (task.As<Convolving>()) {
    // In a deeper one, leaving out taps would move the places where its sums restart.
    const SizeSpan terms = SizeSpan(task.operands[2].dims).subspan(task.loop_axes, 3);
    return CountOf(terms) <= int64_t{kernels::kFloatDepthBlock} && HasFewRectangles(task);
  }
  if (const RowReducing* const reducing = task.As<RowReducing>()) return reducing->run_in_lanes;
  return task.As<TapReducing>() || (task.As<WindowReducing>() && HasFewRectangles(task));
}

void AddLaneForm(const Work& work, Task task, std::vector<Task>& tasks) {
  if (TraitsOf(task).windows) return AddRectangles(work, task, tasks);
  if (task.As<Contracting>()) return AddProducts(work, std::move(task), tasks);
  if (const Recurring* const layer = task.As<Recurring>())
    return tasks.push_back(WithOwnLanes(task, RecurringInLanes{*layer}));
  if (const RowReducing* const reducing = task.As<RowReducing>())
    return tasks.push_back(WithOwnLanes(task, ReducingInLanes{*reducing}));
  tasks.push_back(std::move(task));
}

}  // namespace ort_recurrent::program
