// Concat and Pad. They only list their pieces; see value.h.
#include <algorithm>

#include "program/instructions/lowering.h"

namespace ort_recurrent::program {
namespace {

enum PadMode : int64_t { kConstant, kReflect, kEdge, kWrap };

void LowerConcat(Lowering& l) {
  std::vector<Value> values;
  for (size_t i = 0; i < l.operand_count(); ++i) values.push_back(l.Operand(i));
  // As in ORT, the shape of an empty piece does not matter unless all are empty.
  const auto is_empty = [](const Value& value) { return CountOf(value.shape) == 0; };
  if (!std::ranges::all_of(values, is_empty)) std::erase_if(values, is_empty);
  const size_t axis = AxisOf(values[0].shape, l.Integer(0));
  for (const Value& value : values) {
    Sizes expected = values[0].shape;
    if (value.rank() == expected.size()) expected[axis] = value.shape[axis];
    if (value.shape != expected) {
      Fail("shapes ", ToString(values[0].shape), " and ", ToString(value.shape), " do not join");
    }
    if (l.builder.TypeOf(value) != l.builder.TypeOf(values[0])) Fail("its pieces differ in type");
  }
  if (const std::optional<View> joined = l.builder.caches.TryAppend(l.builder, values, axis))
    return l.Define(*joined);
  const Value joined = Value::Joined(values, axis);
  l.Define(l.instruction.is_attended_cache ? l.builder.Copied(joined, PlainOrder(joined.rank()))
                                           : joined);
}

// Returns x several times over, in one piece however many those are.
Value Tiled(Builder& builder, const Value& x, size_t axis, const Size& times) {
  if (times == 1) return x;
  const Value repeated = x.WithAxis(axis).Repeated(axis, times);
  Sizes shape = x.shape;
  shape[axis] *= times;
  return *builder.Copied(repeated, PlainOrder(repeated.rank())).Reshaped(shape);
}

Value PadFromItself(Builder& builder, const Value& x, size_t axis, int64_t before, int64_t after,
                    int64_t mode) {
  const Size size = x.shape[axis];
  const Size most = size == 0 ? 0 : mode == kReflect ? size - 1 : INT64_MAX;
  if (most < std::max(before, after)) {
    Fail("axis ", axis, " of shape ", ToString(x.shape), " is too short to pad by ",
         std::max(before, after));
  }
  std::vector<Value> parts;
  if (mode == kReflect) {
    parts = {x.Narrowed(axis, before, before, -1), x, x.Narrowed(axis, size - 2, after, -1)};
  } else if (mode == kEdge) {
    parts = {x.Narrowed(axis, 0, 1).Repeated(axis, before), x,
             x.Narrowed(axis, size - 1, 1).Repeated(axis, after)};
  } else {
    parts = {x.Narrowed(axis, size - before % size, before % size),
             Tiled(builder, x, axis, before / size + 1 + after / size),
             x.Narrowed(axis, 0, after % size)};
  }
  return Value::Joined(parts, axis);
}

View FillOf(Lowering& l) {
  const DataType type = l.builder.TypeOf(l.Operand(0));
  constexpr int64_t kZero = 0;  // of either type
  if (!l.Has(1)) return l.builder.Literal(&kZero, {}, type);
  const View fill = l.Whole(1);
  if (fill.count() != 1 || l.builder.TypeOf(fill) != type)
    Fail("it must fill with one ", ToString(type));
  return *fill.Reshaped({});
}

void LowerPad(Lowering& l) {
  const int64_t mode = l.IntegerWithin(0, kConstant, kWrap);
  if (l.instruction.integers.size() > 1 + 3 * kMaxRank)
    Fail("it pads more axes than the limit on rank");
  const View fill = FillOf(l);
  Value x = l.Operand(0);
  for (size_t i = 1; i < l.instruction.integers.size(); i += 3) {
    const size_t axis = AxisOf(x.shape, l.Integer(i));
    const int64_t before = l.IntegerWithin(i + 1, -kMaxExtent, kMaxExtent);
    const int64_t after = l.IntegerWithin(i + 2, -kMaxExtent, kMaxExtent);
    const int64_t cut = std::max<int64_t>(-before, 0);
    const Size left = x.shape[axis] - cut + std::min<int64_t>(after, 0);
    if (left < 0) Fail("it cuts more than axis ", axis, " of shape ", ToString(x.shape), " has");
    x = x.Narrowed(axis, cut, left);
    if (before <= 0 && after <= 0) continue;
    // Each axis would multiply the pieces.
    if (mode != kConstant && x.pieces.size() > 3) l.builder.Whole(x);
    const int64_t first = std::max<int64_t>(before, 0), last = std::max<int64_t>(after, 0);
    // An empty batch has nothing to reflect, so ORT lets its other axes be too short.
    const bool is_empty_batch = x.shape[axis] > 0 && CountOf(x.shape) == 0;
    x = mode == kConstant || is_empty_batch ? PadWith(x, axis, first, last, fill)
                                            : PadFromItself(l.builder, x, axis, first, last, mode);
    CountOf(x.shape);
  }
  l.Define(x);
}

constexpr Opcode kOpcodes[] = {
    {"Concat", 1, kManyOperands, LowerConcat},
    {"Pad", 1, 2, LowerPad, true},
};

}  // namespace

Value PadWith(const Value& value, size_t axis, const Size& before, const Size& after,
              const View& fill) {
  const auto border = [&](const Size& size) {
    Sizes shape = value.shape;
    shape[axis] = size;
    return Value(fill.Broadcast(shape));
  };
  const Value parts[] = {border(before), value, border(after)};
  return Value::Joined(parts, axis);
}

std::optional<Opcode> JoinOpcode(const std::string& name) { return FindIn(kOpcodes, name); }

}  // namespace ort_recurrent::program
