// The reductions, and the normalisations that are built on them.
#include <algorithm>

#include "program/instructions/integers.h"
#include "program/instructions/lowering.h"

namespace ort_recurrent::program {
namespace {

template <auto kCombine, int64_t kNeutral>
void ReduceIntegers(kernels::Operands operands, ScalarWork::Line line) {
  int64_t total = kNeutral;
  for (int64_t i = 0; i < line.count; ++i) {
    total = kCombine(total, static_cast<const int64_t*>(operands[1])[i * line.stride]);
  }
  *static_cast<int64_t*>(operands[0]) = total;
}

ScalarWork IntegerReduction(const std::string& name) {
  if (name == "ReduceSum") return {ReduceIntegers<integers::Add, 0>};
  if (name == "ReduceProd") return {ReduceIntegers<integers::Mul, 1>};
  if (name == "ReduceMax") return {ReduceIntegers<integers::Max, INT64_MIN>};
  if (name == "ReduceMin") return {ReduceIntegers<integers::Min, INT64_MAX>};
  Fail("it does not take int64");
}

// Neighbours in memory that one reduction can run through.
struct Run {
  Order axes;
  Size count = 1;
  Size stride = 1;
};

// The innermost of `axes` that are left to reduce.
Run InnermostRun(const View& x, const Order& axes) {
  Run run;
  const Order order = MemoryOrder({&x, 1});
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    if (x.dims[*axis] == 1 || !std::ranges::count(axes, *axis)) continue;
    if (run.axes.empty()) run.stride = x.strides[*axis];
    if (x.strides[*axis] != run.stride * run.count) continue;
    run.axes.push_back(*axis);
    run.count *= x.dims[*axis];
  }
  return run;
}

bool HasContiguousAxis(const View& view) {
  for (size_t axis = 0; axis < view.rank(); ++axis) {
    if (view.dims[axis] > 1 && view.strides[axis] == 1) return true;
  }
  return false;
}

void LowerReduction(Lowering& l) {
  const bool keeps_axes = l.Integer(0) != 0, averages = l.instruction.name == "ReduceMean";
  const View x = averages ? l.WholeFloats(0) : l.Whole(0);
  const Order axes = DistinctAxes(x.dims, Dims(l.instruction.integers).subspan(1));
  View out = Reduce(l.builder, averages ? "ReduceSum" : l.instruction.name, x, axes, averages);
  for (auto axis = axes.rbegin(); !keeps_axes && axis != axes.rend(); ++axis) {
    out = out.WithoutAxis(*axis);
  }
  l.Define(out);
}

void LowerLayerNorm(Lowering& l) {
  Builder& builder = l.builder;
  const View x = l.WholeFloats(0);
  const Order axes = DistinctAxes(x.dims, l.instruction.integers);
  const View centred = builder.Apply("Sub", {x, Reduce(builder, "ReduceSum", x, axes, true)});
  const View variance = Reduce(builder, "ReduceSumSquare", centred, axes, true);
  const Elementwise invert{&ArrayKernels().inverse_deviation, l.instruction.alpha};
  View value = centred, factor = builder.EmitElementwise(invert, {variance}, DataType::kFloat32);
  if (l.Has(1)) {
    // A scale for each channel joins the deviation of each channel, and saves a pass.
    const View scale = l.WholeFloats(1);
    if (CountOf(BroadcastShape(scale.dims, factor.dims)) < x.count()) {
      factor = builder.Apply("Mul", {factor, scale});
    } else {
      value = builder.Apply("Mul", {centred, std::exchange(factor, scale)});
    }
  }
  l.Define(l.Has(2) ? builder.Apply("MulAdd", {value, factor, l.WholeFloats(2)})
                    : builder.Apply("Mul", {value, factor}));
}

void LowerSoftmax(Lowering& l) {
  Builder& builder = l.builder;
  const View x = l.WholeFloats(0);
  const Order axes = DistinctAxes(x.dims, l.instruction.integers);
  const bool is_logarithm = l.instruction.name == "LogSoftmax";
  if (axes == Order{x.rank() - 1}) {
    const View rows = builder.WithContiguous(x, axes[0]);
    const View out = builder.Allocate(x.dims, OrderEndingIn(rows, axes[0]));
    const RowReducing softmax{is_logarithm ? ArrayKernels().log_softmax : ArrayKernels().softmax};
    builder.Emit({softmax, {out, rows}, x.rank() - 1});
    return l.Define(out);
  }
  const View lowered = builder.Apply("Sub", {x, Reduce(builder, "ReduceMax", x, axes, false)});
  const View powers = builder.Apply("Exp", {lowered});
  const View total = Reduce(builder, "ReduceSum", powers, axes, false);
  l.Define(is_logarithm ? builder.Apply("Sub", {lowered, builder.Apply("Log", {total})})
                        : builder.Apply("Div", {powers, total}));
}

}  // namespace

View Reduce(Builder& builder, const std::string& first_reduction, View x, const Order& axes,
            bool averages) {
  const DataType type = builder.TypeOf(x);
  Size total = 1;
  for (const size_t axis : axes) total *= x.dims[axis];
  std::string reduction = first_reduction;
  for (bool is_last = false; !is_last;
       reduction = reduction == "ReduceSumSquare" ? "ReduceSum" : reduction) {
    if (!HasContiguousAxis(x) && x.DistinctCount() > 1) x = builder.Copied(x, MemoryOrder({&x, 1}));
    const Run run = InnermostRun(x, axes);
    View rest = x;
    for (const size_t axis : run.axes) rest.dims[axis] = 1;
    is_last = std::ranges::all_of(axes, [&](size_t axis) { return rest.dims[axis] == 1; });

    const View out = builder.Allocate(rest.dims, MemoryOrder({&x, 1}), type);
    const View in = rest.WithAxis(rest.rank(), run.count, run.stride);
    const Size divisor = averages && is_last ? std::max<Size>(total, 1) : 1;
    if (type == DataType::kInt64) {
      builder.Emit({IntegerReduction(reduction), {out, in}, out.rank()});
    } else if (run.stride == 1 && run.count > 1) {
      const kernels::ReductionKernel& kernel = *FindReduction(reduction);
      const RowReducing along{kernel.along_rows, divisor, kernel.along_rows_in_lanes};
      builder.Emit({along, {out, in}, out.rank()});
    } else {
      const TapReducing across{FindReduction(reduction)->across_taps, divisor};
      builder.Emit({across, {out, in.WithAxis(rest.rank())}, out.rank()});
    }
    x = out;
  }
  return x;
}

std::optional<Opcode> ReductionOpcode(const std::string& name) {
  if (name == "LayerNorm") return Opcode{"LayerNorm", 1, 3, LowerLayerNorm, true};
  if (name == "Softmax") return Opcode{"Softmax", 1, 1, LowerSoftmax};
  if (name == "LogSoftmax") return Opcode{"LogSoftmax", 1, 1, LowerSoftmax};
  if (name == "ReduceMean") return Opcode{"ReduceMean", 1, 1, LowerReduction};
  if (const kernels::ReductionKernel* reduction = FindReduction(name))
    return Opcode{reduction->name, 1, 1, LowerReduction};
  return std::nullopt;
}

}  // namespace ort_recurrent::program
