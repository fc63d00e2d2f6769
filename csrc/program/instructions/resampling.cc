// Instructions that read between the entries of a tensor.
#include <algorithm>
#include <cmath>

#include "program/instructions/lowering.h"

namespace ort_recurrent::program {
namespace {

template <class Choice>
Choice ChoiceAt(const Lowering& l, size_t index, Choice last) {
  return Choice(l.IntegerWithin(index, 0, int64_t(last)));
}

void LowerGridSample(Lowering& l) {
  const kernels::GridMode mode{ChoiceAt(l, 0, kernels::Interpolation::kCubic),
                               ChoiceAt(l, 1, kernels::Outside::kReflection), ChoiceAt(l, 2, true)};
  View x = l.WholeFloats(0);
  const View grid = l.WholeFloats(1);
  if (x.rank() != 4 || grid.rank() != 4 || grid.dims[0] != x.dims[0] || grid.dims[3] != 2) {
    Fail("a grid of shape ", ToString(grid.dims), " does not fit shape ", ToString(x.dims));
  }
  const Sizes shape = {x.dims[0], x.dims[1], grid.dims[1], grid.dims[2]};
  if (CountOf(shape) == 0) return l.Define(l.builder.Allocate(shape, PlainOrder(4)));
  if (x.count() == 0) Fail("it cannot sample an empty picture");

  // A transposition pays from four channels, unless most of the picture is never read.
  const Order channels_last = {0, 2, 3, 1};
  const bool by_channel =
      x.dims[1] > 1 && (x.strides[1] == 1 || (x.dims[1] >= 4 && x.count() <= 4 * CountOf(shape)));
  if (by_channel && x.strides[1] != 1) x = l.builder.Copied(x, channels_last);
  const View out = l.builder.Allocate(shape, by_channel ? channels_last : PlainOrder(4));
  const View pictures = x.WithAxis(1, shape[2]).WithAxis(2, shape[3]);
  l.builder.Emit({Sampling{mode}, {out.Permuted(channels_last), pictures, grid}, 3});
  l.Define(out);
}

// Rounds as ORT does: to float32, and then down.
Size ScaledSize(const Size& size, float scale) {
  if (!(scale > 0 && scale * float(size.sample()) < 0x1p62f)) {
    size.Pinned();
    Fail("a scale must be above 0, and not too large");
  }
  return Scaled(size, scale);
}

View ResizeAlong(Builder& builder, const View& x, size_t axis, const Size& size,
                 Resizing resizing) {
  Sizes shape = x.dims;
  shape[axis] = size;
  const View out = builder.Allocate(shape, MemoryOrder({&x, 1}));
  Order order = PlainOrder(x.rank());
  std::rotate(order.begin() + ptrdiff_t(axis), order.begin() + ptrdiff_t(axis) + 1, order.end());
  builder.Emit({resizing, {out.Permuted(order), x.Permuted(order)}, x.rank() - 1});
  return out;
}

void LowerResize(Lowering& l) {
  const kernels::ResizeMode mode{ChoiceAt(l, 0, kernels::Interpolation::kLinear),
                                 ChoiceAt(l, 1, kernels::Alignment::kTfHalfPixel),
                                 ChoiceAt(l, 2, kernels::Rounding::kCeilIfShrinking)};
  View x = l.WholeFloats(0);
  if (l.Operand(1).shape != Sizes{int64_t(x.rank())})
    Fail("it needs a scale or size for each axis");
  const bool has_scales = l.builder.TypeOf(l.Operand(1)) == DataType::kFloat32;
  const std::vector<float> scales =
      has_scales ? l.builder.KnownFloats(l.Operand(1)) : std::vector<float>(x.rank());
  Sizes shape = has_scales ? x.dims : l.KnownIntegers(1);
  for (size_t axis = 0; axis < x.rank(); ++axis) {
    if (has_scales && scales[axis] != 1) shape[axis] = ScaledSize(x.dims[axis], scales[axis]);
    if (shape[axis] < 0 || (!has_scales && (shape[axis] == 0) != (x.dims[axis] == 0))) {
      Fail("it cannot resize shape ", ToString(x.dims), " to ", ToString(shape));
    }
  }
  if (shape == x.dims) return l.Define(x);
  if (CountOf(shape) == 0) return l.Define(l.builder.Allocate(shape, PlainOrder(x.rank())));

  // Inner axes cost the most for each result, so they are resized while the tensor is smallest.
  const Order order = MemoryOrder({&x, 1});
  const auto resize = [&](size_t axis) {
    x = ResizeAlong(l.builder, x, axis, shape[axis], {mode, scales[axis]});
  };
  for (const size_t axis : order) {
    const bool only_shifts = has_scales && scales[axis] != 1 && shape[axis] == x.dims[axis];
    if (shape[axis] < x.dims[axis] || only_shifts) resize(axis);
  }
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    if (shape[*axis] > x.dims[*axis]) resize(*axis);
  }
  l.Define(x);
}

constexpr Opcode kOpcodes[] = {
    {"GridSample", 2, 2, LowerGridSample},
    {"Resize", 2, 2, LowerResize},
};

}  // namespace

std::optional<Opcode> ResamplingOpcode(const std::string& name) { return FindIn(kOpcodes, name); }

}  // namespace ort_recurrent::program
