// Instructions that count, and that pick or write by an index.
#include <algorithm>

#include "base/cost.h"
#include "program/instructions/integers.h"
#include "program/instructions/lowering.h"

namespace ort_recurrent::program {
namespace {

// out, the start (repeated along the line) and the delta.
void CountAlongLine(kernels::Operands operands, ScalarWork::Line line) {
  const int64_t start = *static_cast<const int64_t*>(operands[1]);
  const int64_t delta = *static_cast<const int64_t*>(operands[2]);
  for (int64_t i = 0; i < line.count; ++i) {
    static_cast<int64_t*>(operands[0])[i * line.out_stride] =
        integers::Add(start, integers::Mul(i, delta));
  }
}

Size CountInRange(const Size& from, const Size& to, int64_t delta) {
  const bool rises = delta > 0;
  if (rises ? to <= from : to >= from) return 0;
  if (integers::IsModest(from) && integers::IsModest(to) && integers::IsModest(delta))
    return DividedUp(Abs(to - from), std::abs(delta));
  const int64_t start = from.Pinned(), limit = to.Pinned();
  const uint64_t distance =
      uint64_t(rises ? integers::Sub(limit, start) : integers::Sub(start, limit));
  const uint64_t pace = uint64_t(rises ? delta : integers::Neg(delta));
  return int64_t(CheckedProduct((distance - 1) / pace + 1, 1));
}

void LowerRange(Lowering& l) {
  const Size start = l.KnownInteger(0);
  const int64_t delta = l.KnownInteger(2).Pinned();
  if (delta == 0) Fail("its delta is 0");
  const Sizes shape = {CountInRange(start, l.KnownInteger(1), delta)};
  const View out = l.builder.Allocate(shape, {0}, DataType::kInt64);
  const View first = l.builder.LiteralSizes({&start, 1}, {}).Broadcast(shape);
  const View step = l.builder.Literal(&delta, {}, DataType::kInt64);
  l.builder.Emit({ScalarWork{CountAlongLine}, {out, first, step}, 0});
  l.Define(out);
}

void LowerGather(Lowering& l) {
  const View table = l.Whole(0);
  View indices = l.builder.Converted(l.Whole(1), DataType::kInt64);
  const size_t axis = AxisOf(table.dims, l.Integer(0));

  // The indices' axes take the place of the table's, in the shape and in memory.
  View entry = table.WithoutAxis(axis);
  for (size_t i = 0; i < indices.rank(); ++i) entry = entry.WithAxis(axis + i, indices.dims[i]);
  Order order;
  for (const size_t old : MemoryOrder({&table, 1})) {
    for (size_t i = 0; old == axis && i < indices.rank(); ++i) order.push_back(axis + i);
    if (old != axis) order.push_back(old < axis ? old : old + indices.rank() - 1);
  }
  const View out = l.builder.Allocate(entry.dims, order, l.builder.TypeOf(table));

  for (size_t i = axis + 1; i < table.rank(); ++i) indices = indices.WithAxis(indices.rank());
  entry = entry.WithAxis(entry.rank(), table.dims[axis], table.strides[axis]);
  l.builder.Emit({Gathering{}, {out, entry, indices.Broadcast(out.dims)}, out.rank()});
  l.Define(out);
}

// Whether the indices are constant, and count up by one from 0 or more along their last axis. A
// relative position bias is shifted into place like that.
bool AreRuns(Builder& builder, const View& indices, const Size& size) {
  if (builder.ChangesOf(indices) != Changes::kNever ||
      builder.work.ArrayOf(indices).follows_sizes || !indices.is_fixed() || !size.is_fixed() ||
      indices.dims.back() < cost::kLongLoop)
    return false;
  const View listed = builder.Copied(indices, PlainOrder(indices.rank()));
  if (builder.ChangesOf(listed) != Changes::kNever || !builder.TryToKnow(listed)) return false;
  const int64_t* const index = static_cast<const int64_t*>(builder.work.ArrayOf(listed).data);
  const int64_t length = indices.dims.back().sample(), count = listed.count().sample();
  for (int64_t i = 0; i < count; ++i) {
    if (index[i] < 0 || index[i] >= size.sample() || (i % length && index[i] != index[i - 1] + 1))
      return false;
  }
  return count > 0;
}

void LowerGatherElements(Lowering& l) {
  View table = l.Whole(0);
  View indices = l.builder.Converted(l.Whole(1), DataType::kInt64);
  const size_t axis = AxisOf(table.dims, l.Integer(0));
  bool fits = indices.rank() == table.rank();
  for (size_t i = 0; fits && i < table.rank(); ++i)
    fits = i == axis || indices.dims[i] <= table.dims[i];
  if (!fits)
    Fail("indices of shape ", ToString(indices.dims), " do not fit shape ", ToString(table.dims));
  const View out =
      l.builder.Allocate(indices.dims, PlainOrder(indices.rank()), l.builder.TypeOf(table));
  View entry{table.array, table.offset, indices.dims, table.strides};
  Size entries = table.dims[axis];
  if (axis + 1 == table.rank() && AreRuns(l.builder, indices, entries)) {
    entries -= out.dims[axis] - 1;
    indices =
        l.builder.Copied(indices.Narrowed(axis, 0, 1), PlainOrder(out.rank())).Broadcast(out.dims);
  } else {
    entry.strides[axis] = 0;
  }
  entry = entry.WithAxis(entry.rank(), entries, table.strides[axis]);
  l.builder.Emit({Gathering{}, {out, entry, indices}, out.rank()});
  l.Define(out);
}

// As ONNX's ScatterND.
void LowerScatter(Lowering& l) {
  Builder& builder = l.builder;
  const Value &x = l.Operand(0), &indices = l.Operand(1), &updates = l.Operand(2);
  if (builder.TypeOf(indices) != DataType::kInt64 || builder.TypeOf(updates) != builder.TypeOf(x))
    Fail("its indices must be int64, and its updates of its data's type");
  const int64_t depth = indices.rank() ? indices.shape.back().Pinned() : 0;
  if (depth < 1 || size_t(depth) > x.rank())
    Fail("indices of shape ", ToString(indices.shape), " do not fit shape ", ToString(x.shape));
  Sizes shape(indices.shape.begin(), indices.shape.end() - 1);
  const Size points = CountOf(shape), entry = CountOf(SizeSpan(x.shape).subspan(size_t(depth)));
  std::copy(x.shape.begin() + depth, x.shape.end(), std::back_inserter(shape));
  if (updates.shape != shape)
    Fail("its updates must have shape ", ToString(shape), ", but have ", ToString(updates.shape));

  const Order order = MemoryOrder({&x.Largest(), 1});
  const auto flat = [&](const View& view) { return view.Permuted(order).Reshaped({view.count()}); };
  std::optional<View> source = flat(l.Whole(0));
  if (!source || (source->strides[0] != 1 && source->count() > 1))
    source = flat(builder.Copied(x, order));
  const auto lent = builder.caches.TryOverwrite(builder, *source);
  View out = lent ? View::Dense(lent->array, x.shape, order)
                  : builder.Allocate(x.shape, order, builder.TypeOf(x));
  if (lent) out.offset = source->offset;
  const auto in_rows = [&](const Value& value, const Size& length) {
    return *builder.Copied(value, PlainOrder(value.rank())).Reshaped({points, length});
  };
  builder.Emit({Scattering{out.dims, out.strides, lent ? std::optional(lent->loan) : std::nullopt},
                {*flat(out), *source, in_rows(indices, depth), in_rows(updates, entry)},
                0});
  l.Define(out);
}

constexpr Opcode kOpcodes[] = {
    {"Range", 3, 3, LowerRange},
    {"Gather", 2, 2, LowerGather},
    {"GatherElements", 2, 2, LowerGatherElements},
    {"Scatter", 3, 3, LowerScatter},
};

}  // namespace

std::optional<Opcode> LookupOpcode(const std::string& name) { return FindIn(kOpcodes, name); }

}  // namespace ort_recurrent::program
