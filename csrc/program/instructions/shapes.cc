// Instructions that read or change a shape, and move no values if they can help it.
#include <algorithm>

#include "program/instructions/lowering.h"

namespace ort_recurrent::program {
namespace {

void LowerShape(Lowering& l) {
  const Sizes& shape = l.Operand(0).shape;
  l.Define(l.builder.LiteralSizes(shape, {int64_t(shape.size())}));
}

void LowerSlice(Lowering& l) {
  const Value& x = l.Operand(0);
  const size_t axis = AxisOf(x.shape, l.Integer(0));
  const Size size = x.shape[axis], step = std::clamp<Size>(l.Integer(3), -size - 1, size + 1);
  if (step == 0) Fail("its step is 0");
  const auto bound = [&](size_t which, const Size& low) {
    const Size index = l.Has(which) ? l.KnownInteger(which) : l.Integer(which);
    return std::max(low, std::min(index < 0 ? index + size : index, step < 0 ? size - 1 : size));
  };
  const Size start = bound(1, 0), end = bound(2, step < 0 ? -1 : 0);
  const Size count = size != 0 ? (end - start + step - (step < 0 ? -1 : 1)) / step : 0;
  l.Define(x.Narrowed(axis, start, std::max<Size>(count, 0), step));
}

void LowerTranspose(Lowering& l) {
  const Value& x = l.Operand(0);
  if (DistinctAxes(x.shape, l.instruction.integers).size() != x.rank())
    Fail("it leaves out an axis");
  Order order;
  for (const int64_t axis : l.instruction.integers) order.push_back(AxisOf(x.shape, axis));
  l.Define(x.Permuted(order));
}

void LowerSqueeze(Lowering& l) {
  Value x = l.Operand(0);
  const Order axes = DistinctAxes(x.shape, l.instruction.integers);
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) x = x.WithoutAxis(*axis);
  l.Define(x);
}

void LowerUnsqueeze(Lowering& l) {
  Value x = l.Operand(0);
  const size_t rank = x.rank() + l.instruction.integers.size();
  if (rank > kMaxRank) Fail("its result is past the limit on rank");
  Sizes widened = x.shape;
  widened.resize(rank, 1);
  for (const size_t axis : DistinctAxes(widened, l.instruction.integers)) x = x.WithAxis(axis);
  l.Define(x);
}

Sizes TargetShape(const Lowering& l) {
  constexpr int64_t kLiteral = -1, kValues = -2, kValuesOrOwnSizes = -3;
  Sizes shape;
  for (size_t i = 0; i < l.instruction.integers.size() && shape.size() <= kMaxRank; i += 2) {
    const int64_t kind = l.Integer(i), argument = l.Integer(i + 1);
    if (kind == kLiteral) {
      shape.push_back(argument);
    } else if (kind == kValues || kind == kValuesOrOwnSizes) {
      const Sizes& own = l.Operand(0).shape;
      for (const Size& size : l.KnownIntegers(size_t(argument))) {
        const bool copies = size == 0 && kind == kValuesOrOwnSizes;
        shape.push_back(copies ? own[AxisOf(own, int64_t(shape.size()))] : size);
      }
    } else {
      const Sizes& like = l.Operand(size_t(kind)).shape;
      shape.push_back(like[AxisOf(like, argument)]);
    }
  }
  if (shape.size() > kMaxRank) Fail("its shape is past the limit on rank");
  return shape;
}

// The layout nearest to that of x's largest piece in which x can be viewed as `shape`. Axes that
// merge must be neighbours, in their own order; such groups may lie in any order.
Order OrderForReshape(const Value& x, const Sizes& shape) {
  struct Group {
    Order axes;
    size_t inmost;  // of their present places
  };
  const Order present = MemoryOrder({&x.Largest(), 1});
  std::vector<Group> groups;
  Size old_count = 1, new_count = 1;
  for (size_t axis = 0, next = 0; axis < x.rank(); ++axis) {
    if (old_count == new_count) groups.push_back({{}, 0});
    groups.back().axes.push_back(axis);
    const size_t place = size_t(std::ranges::find(present, axis) - present.begin());
    if (x.shape[axis] > 1 && x.Largest().strides[axis] != 0)
      groups.back().inmost = std::max(groups.back().inmost, place);
    old_count *= x.shape[axis];
    while (new_count < old_count) new_count *= shape[next++];
  }
  std::ranges::stable_sort(groups, {}, &Group::inmost);
  Order order;
  for (const Group& group : groups) std::ranges::copy(group.axes, std::back_inserter(order));
  return order;
}

Value Reshaped(Builder& builder, const Value& x, const Sizes& shape) {
  if (x.pieces.size() == 1 || CountOf(shape) == 0) {
    if (const std::optional<View> view = x.pieces[0].view.Reshaped(shape)) return *view;
  }
  Value squeezed = x;
  for (size_t axis = x.rank(); axis-- > 0;) {
    if (x.shape[axis] == 1) squeezed = squeezed.WithoutAxis(axis);
  }
  Sizes sizes = shape;
  sizes.remove(1);
  if (squeezed.shape != sizes) return *builder.Copied(x, OrderForReshape(x, shape)).Reshaped(shape);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) squeezed = squeezed.WithAxis(axis);
  }
  return squeezed;
}

void LowerReshape(Lowering& l) {
  Sizes shape = TargetShape(l);
  const Value& x = l.Operand(0);
  const Size count = CountOf(x.shape);
  if (const auto free = std::ranges::find(shape, -1); free != shape.end()) {
    *free = 1;
    const Size rest = CountOf(shape);
    *free = rest != 0 ? count / rest : 0;
  }
  if (CountOf(shape) != count)
    Fail("shape ", ToString(x.shape), " cannot become ", ToString(shape));
  l.Define(Reshaped(l.builder, x, shape));
}

// A view takes no memory, so reading one that could never be stored might go on for days. ORT
// stores every result, and fails at once.
void CheckFitsInMemory(const Sizes& shape) {
  constexpr int64_t kSurelyFits = 1 << 24;
  try {
    // Untouched, this takes no pages. An element may be as small as a byte.
    if (CountOf(shape) > kSurelyFits) Buffer(size_t(CountOf(shape).Pinned()));
  } catch (const std::runtime_error&) {
    Fail("shape ", ToString(shape), " does not fit in memory");
  }
}

void LowerExpand(Lowering& l) {
  const Sizes shape = BroadcastShape(l.Operand(0).shape, TargetShape(l));
  CheckFitsInMemory(shape);
  l.Define(l.Whole(0).Broadcast(shape));
}

void LowerWindow(Lowering& l) {
  const View x = l.Whole(0);
  const size_t axis = AxisOf(x.dims, l.Integer(0));
  const int64_t size = l.IntegerWithin(1, 1, kMaxExtent),
                stride = l.IntegerWithin(2, 1, kMaxExtent);
  const int64_t dilation = l.IntegerWithin(3, 1, kMaxExtent), reach = (size - 1) * dilation + 1;
  if (reach > x.dims[axis])
    Fail("a window of ", reach, " does not fit axis ", axis, " of ", ToString(x.dims));
  const Size tap_stride = size > 1 ? x.strides[axis] * dilation : 0;
  const Size count = (x.dims[axis] - reach) / stride + 1;
  l.Define(x.Narrowed(axis, 0, count, stride).WithAxis(x.rank(), size, tap_stride));
}

constexpr Opcode kOpcodes[] = {
    {"Shape", 1, 1, LowerShape},
    {"Slice", 1, 3, LowerSlice, true},
    {"Transpose", 1, 1, LowerTranspose},
    {"Squeeze", 1, 1, LowerSqueeze},
    {"Unsqueeze", 1, 1, LowerUnsqueeze},
    {"Reshape", 1, kManyOperands, LowerReshape},
    {"Expand", 1, kManyOperands, LowerExpand},
    {"Window", 1, 1, LowerWindow},
};

}  // namespace

std::optional<Opcode> ShapeOpcode(const std::string& name) { return FindIn(kOpcodes, name); }

}  // namespace ort_recurrent::program
