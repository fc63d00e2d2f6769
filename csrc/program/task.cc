#include "program/task.h"

#include <algorithm>
#include <cmath>

#include "base/cost.h"
#include "rnn/cells_in_lanes.h"

namespace ort_recurrent::program {
namespace {

double OwnCount(const Task& task, size_t operand) {
  double count = 1;
  for (const Size& dim : SizeSpan(task.operands[operand].dims).subspan(task.loop_axes)) {
    count *= double(dim.sample());
  }
  return count;
}

// For an operation that makes one pass over its first input.
double PassCycles(const Task& task) { return OwnCount(task, 1) / double(Lanes()) * 3; }

bool IsFixed(const Windows& windows) {
  return std::ranges::all_of(std::array{windows.down, windows.across}, [](const Slide& s) {
    return AreFixed(std::array{s.count, s.taps, s.start, s.step, s.tap_step, s.counted_before,
                               s.counted_after});
  });
}

Traits Describe(const Copying&, const Task& task) {
  return {.name = "copy", .cycles_per_iteration = PassCycles(task), .can_fail = false};
}

Traits Describe(const CopyingWithGaps&, const Task& task) {
  return {.name = "copy_with_gaps",
          .cycles_per_iteration = PassCycles(task),
          .can_fail = false,
          .is_overwritten = true};
}

Traits Describe(const Zipping&, const Task& task) {
  return {.name = "zip",
          .cycles_per_iteration = 2 * PassCycles(task),
          .can_fail = false,
          .vectorizes_loops = true};
}

Traits Describe(const Elementwise& elementwise, const Task& task) {
  return {.name = elementwise.kernel->name,
          .cycles_per_iteration = PassCycles(task),
          .can_fail = false,
          .works_in_place = true,
          .vectorizes_loops = true};
}

Traits Describe(const ScalarWork&, const Task& task) {
  return {.name = "scalar", .cycles_per_iteration = 10 + OwnCount(task, 1)};
}

Traits Describe(const RowReducing& reducing, const Task& task) {
  if (task.operands[0].rank() > task.loop_axes)
    return {
        .name = "softmax", .cycles_per_iteration = 3 * PassCycles(task) + 20, .can_fail = false};
  return {.name = "reduce",
          .cycles_per_iteration = PassCycles(task),
          .can_fail = false,
          .has_fixed_sizes = reducing.divisor.is_fixed()};
}

Traits Describe(const ReducingInLanes&, const Task& task) {
  return {.name = "reduce_in_lanes", .cycles_per_iteration = PassCycles(task), .can_fail = false};
}

Traits Describe(const TapReducing& reducing, const Task& task) {
  return {.name = "stencil",
          .cycles_per_iteration = PassCycles(task),
          .can_fail = false,
          .takes_epilogue = true,
          .vectorizes_loops = true,
          .overread_operands = 0b1100,
          .has_fixed_sizes = reducing.divisor.is_fixed()};
}

Traits Describe(const Contracting&, const Task& task) {
  const double vectors = std::max(1.0, OwnCount(task, 0) / double(Lanes()));
  return {.name = "product",
          .cycles_per_iteration = OwnCount(task, 1) * vectors / cost::kMultiplyAddsPerCycle,
          .can_fail = false,
          .takes_epilogue = true,
          .overread_operands = ReadsPastColumns(task.operands[0].dims.back()) ? 0b100u : 0,
          .weights_operand = 2};
}

Traits Describe(const Dotting&, const Task& task) {
  return {.name = "dots",
          .cycles_per_iteration = OwnCount(task, 1) / double(Lanes()) + 2,
          .can_fail = false,
          .vectorizes_loops = true};
}

Traits Describe(const Convolving& convolving, const Task& task) {
  return {.name = "convolution",
          .cycles_per_iteration = OwnCount(task, 2) /
                                  double(task.operands[2].dims.back().sample()) /
                                  cost::kMultiplyAddsPerCycle,
          .can_fail = false,
          .takes_epilogue = true,
          .weights_operand = 2,
          .has_fixed_sizes = IsFixed(convolving.windows),
          .windows = &convolving.windows};
}

Traits Describe(const WindowReducing& reducing, const Task& task) {
  const auto& [down, across] = reducing.windows;
  const double taps = double(down.taps.sample()) * double(across.taps.sample());
  return {.name = "windows",
          .cycles_per_iteration = std::ceil(OwnCount(task, 0) / double(Lanes())) * (taps + 2),
          .can_fail = false,
          .takes_epilogue = true,
          .has_fixed_sizes = IsFixed(reducing.windows),
          .windows = &reducing.windows};
}

Traits Describe(const Multiplying& product, const Task&) {
  const double vectors = double(product.matrix->panel_count() * product.matrix->depth());
  return {.name = "packed_product",
          .cycles_per_iteration = vectors / cost::kMultiplyAddsPerCycle,
          .can_fail = false,
          .takes_epilogue = true,
          .packed_bytes = product.matrix->bytes(),
          .has_far_weights = product.next != nullptr};
}

Traits Describe(const Gathering&, const Task&) {
  return {.name = "gather", .cycles_per_iteration = 0.25};
}

Traits Describe(const Scattering& scattering, const Task& task) {
  return {.name = "scatter",
          .cycles_per_iteration = PassCycles(task),
          .has_fixed_sizes = AreFixed(scattering.dims) && AreFixed(scattering.strides)};
}

Traits Describe(const Sampling& sampling, const Task& task) {
  const double taps = 1 << 2 * int(sampling.mode.interpolation);
  return {.name = "sample",
          .cycles_per_iteration = taps * (1 + OwnCount(task, 0) / double(Lanes())),
          .can_fail = false,
          .vectorizes_loops = true};
}

Traits Describe(const Resizing&, const Task& task) {
  return {.name = "resize",
          .cycles_per_iteration = OwnCount(task, 0) / double(Lanes()) * 4,
          .can_fail = false,
          .vectorizes_loops = true};
}

Traits Describe(const Repairing&, const Task& task) {
  return {.name = "repair", .cycles_per_iteration = PassCycles(task), .can_fail = false};
}

Traits Describe(const Recurring& layer, const Task&) {
  const Sequence<float>& sequence = *layer.layers[0];
  const Matrices<float>::Direction& m = sequence.matrices.directions[0];
  const size_t bytes = layer.layers.size() * sequence.spec.directions *
                       (m.input.bytes() + m.recurrent.bytes() + m.second.bytes());
  const double vectors = double(bytes) / sizeof(float) / double(Lanes());
  const double step_cycles = vectors / cost::kMultiplyAddsPerCycle + 100;
  return {.name = "recurrent",
          .cycles_per_iteration = double(sequence.steps) * step_cycles,
          .can_fail = false,
          .works_in_place = sequence.spec.op.form == OpForm::kCell,
          .makes_own_blocks = true,
          .packed_bytes = bytes,
          .has_fixed_sizes = layer.steps.is_fixed()};
}

Traits Describe(const RecurringInLanes& in_lanes, const Task& task) {
  return {.name = "recurrent_in_lanes",
          .cycles_per_iteration = RowCyclesInLanes(*in_lanes.recurring.layers[0]),
          .can_fail = false,
          .packed_bytes = Describe(in_lanes.recurring, task).packed_bytes};
}

Traits Describe(const Attending&, const Task& task) {
  using A = kernels::LinearAttention;
  const double vectors = OwnCount(task, A::kOutput) / double(Lanes());
  const double depth = double(task.operands[A::kKey].dims.back().sample());
  return {.name = "linear_attention",
          .cycles_per_iteration = 4 * vectors * depth / cost::kMultiplyAddsPerCycle,
          .can_fail = false};
}

Traits Describe(const Calling& call, const Task&) {
  const auto is_fixed = [](const Calling::Part& part) { return AreFixed(part.shape); };
  return {.name = "inner_loop",
          .cycles_per_iteration = 1000,
          .has_fixed_sizes = std::ranges::all_of(call.inputs, is_fixed) &&
                             std::ranges::all_of(call.outputs, is_fixed)};
}

}  // namespace

void MergeLoops(Task& task) {
  const size_t first = task.within.size();
  Order order = PlainOrder(task.operands[0].rank());
  order.resize(task.loop_axes);
  const Sizes& strides = task.operands[0].strides;
  std::stable_sort(order.begin() + ptrdiff_t(first), order.end(), [&](size_t a, size_t b) {
    return std::abs(strides[a].sample()) > std::abs(strides[b].sample());
  });
  for (View& view : task.operands) view = view.Permuted(order);

  for (size_t axis = first; axis < task.loop_axes;) {
    const Size count = task.operands[0].dims[axis];
    const auto continues = [&](const View& view) {
      return view.strides[axis - 1].sample() == view.strides[axis].sample() * count.sample();
    };
    const bool merges =
        count.sample() > 1 && axis > first && std::ranges::all_of(task.operands, continues);
    if (!count.IsAlways(1) && !merges) {
      ++axis;
      continue;
    }
    for (View& view : task.operands) {
      if (merges) {
        (view.strides[axis - 1] - view.strides[axis] * count).Pinned();  // to 0
        view.dims[axis - 1] *= count;
        view.strides[axis - 1] = view.strides[axis];
      }
      view.dims.erase(view.dims.begin() + ptrdiff_t(axis));
      view.strides.erase(view.strides.begin() + ptrdiff_t(axis));
    }
    --task.loop_axes;
  }
}

double Iterations(const Task& task) {
  double count = 1;
  for (size_t axis = task.within.size(); axis < task.loop_axes; ++axis) {
    count *= double(task.operands[0].dims[axis].sample());
  }
  return count;
}

Traits TraitsOf(const Task& task) {
  return std::visit([&](const auto& operation) { return Describe(operation, task); },
                    task.operation);
}

bool ReadsPastEnd(const Task& task, size_t operand) {
  return TraitsOf(task).overread_operands >> operand & 1;
}

bool ReadsOn(const Task& task, size_t operand, size_t axis) {
  if (task.operands[operand].MovesInSample(axis)) return true;
  return operand == 1 && task.operands.back().MovesInSample(axis) && TraitsOf(task).windows;
}

size_t BytesTouched(const Work& work, const Task& task, size_t operand) {
  const View& view = task.operands[operand];
  double count = double(view.SampleReach(task.within.size()));
  if (const Windows* const windows = operand == 1 ? TraitsOf(task).windows : nullptr) {
    count *= double(task.operands.back().SampleReach(task.within.size())) /
             double(windows->down.count.sample()) / double(windows->across.count.sample());
  }
  return size_t(count) * SizeOf(work.ArrayOf(view).type);
}

double EstimatedCycles(const Task& task) {
  return Iterations(task) * TraitsOf(task).cycles_per_iteration;
}

size_t PackedBytes(const Task& task) { return TraitsOf(task).packed_bytes; }

bool HasFixedKernel(const Task& task) {
  const auto is_fixed = [&](const View& view) {
    return AreFixed(SizeSpan(view.dims).subspan(task.within.size())) &&
           AreFixed(SizeSpan(view.strides).subspan(task.within.size()));
  };
  return std::ranges::all_of(task.operands, is_fixed) && TraitsOf(task).has_fixed_sizes;
}

bool IsProduct(const Task& task) {
  const Traits traits = TraitsOf(task);
  return traits.weights_operand || traits.packed_bytes > 0;
}

}  // namespace ort_recurrent::program
