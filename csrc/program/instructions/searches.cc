// Instructions that walk along one axis in order: ArgMax, ArgMin, CumSum and Put.
#include <cstring>

#include "program/instructions/lowering.h"

namespace ort_recurrent::program {
namespace {

// As in ORT, a NaN wins only if it comes first.
template <class T, class Beats>
void FindBest(kernels::Operands operands, ScalarWork::Line line) {
  const T* values = static_cast<const T*>(operands[1]);
  T best = values[0];
  int64_t place = 0;
  for (int64_t i = 1; i < line.count; ++i) {
    const T value = values[i * line.stride];
    const bool beats = Beats()(value, best);
    best = beats ? value : best;
    place = beats ? i : place;
  }
  *static_cast<int64_t*>(operands[0]) = place;
}

template <class T>
ScalarWork SearchFor(bool greatest, bool last) {
  if (greatest) return {last ? FindBest<T, std::greater_equal<>> : FindBest<T, std::greater<>>};
  return {last ? FindBest<T, std::less_equal<>> : FindBest<T, std::less<>>};
}

template <class T>
void Accumulate(kernels::Operands operands, ScalarWork::Line line) {
  T total = 0;
  for (int64_t i = 0; i < line.count; ++i) {
    total += static_cast<const T*>(operands[1])[i * line.stride];
    static_cast<T*>(operands[0])[i * line.out_stride] = total;
  }
}

// out, x, the index and the new value.
template <class T>
void PutInLine(kernels::Operands operands, ScalarWork::Line line) {
  const int64_t index = *static_cast<const int64_t*>(operands[2]);
  if (index < -line.count || index >= line.count)
    Fail("index ", index, " is out of range for ", line.count, " entries");
  const T* x = static_cast<const T*>(operands[1]);
  T* out = static_cast<T*>(operands[0]);
  if (line.stride == 1 && line.out_stride == 1) {
    std::memmove(out, x, size_t(line.count) * sizeof(T));
  } else {
    for (int64_t i = 0; i < line.count; ++i) out[i * line.out_stride] = x[i * line.stride];
  }
  out[(index < 0 ? index + line.count : index) * line.out_stride] =
      *static_cast<const T*>(operands[3]);
}

View WithAxisLast(const View& view, size_t axis) {
  return view.WithoutAxis(axis).WithAxis(view.rank() - 1, view.dims[axis], view.strides[axis]);
}

void LowerSearch(Lowering& l) {
  const View x = l.Whole(0);
  const size_t axis = AxisOf(x.dims, l.Integer(0));
  const View rest = x.WithoutAxis(axis);
  if (x.dims[axis] == 0 && rest.count() != 0)
    Fail("axis ", axis, " of shape ", ToString(x.dims), " is empty");
  const View out = l.builder.Allocate(rest.dims, MemoryOrder({&rest, 1}), DataType::kInt64);
  const auto search =
      l.builder.TypeOf(x) == DataType::kInt64 ? SearchFor<int64_t> : SearchFor<float>;
  l.builder.Emit({search(l.instruction.name == "ArgMax", l.Integer(2)),
                  {out, WithAxisLast(x, axis)},
                  out.rank()});
  l.Define(l.Integer(1) ? out.WithAxis(axis) : out);
}

void LowerCumSum(Lowering& l) {
  const View x = l.Whole(0);
  const size_t axis = AxisOf(x.dims, l.Integer(0));
  const DataType type = l.builder.TypeOf(x);
  const View out = l.builder.Allocate(x.dims, MemoryOrder({&x, 1}), type);
  // Unsigned, so that it wraps.
  const ScalarWork work{type == DataType::kInt64 ? Accumulate<uint64_t> : Accumulate<float>};
  l.builder.Emit({work, {WithAxisLast(out, axis), WithAxisLast(x, axis)}, x.rank() - 1});
  l.Define(out);
}

void LowerPut(Lowering& l) {
  const View x = l.Whole(0), index = l.Whole(1), entry = l.Whole(2);
  const size_t axis = AxisOf(x.dims, l.Integer(0));
  const DataType type = l.builder.TypeOf(x);
  if (index.rank() != 0 || l.builder.TypeOf(index) != DataType::kInt64)
    Fail("its index must be an int64 scalar");
  if (entry.dims != x.WithoutAxis(axis).dims || l.builder.TypeOf(entry) != type)
    Fail("an entry of shape ", ToString(entry.dims), " does not fit shape ", ToString(x.dims));
  const View out = l.builder.Allocate(x.dims, MemoryOrder({&x, 1}), type);
  const ScalarWork work{type == DataType::kInt64 ? PutInLine<int64_t> : PutInLine<float>};
  l.builder.Emit(
      {work,
       {WithAxisLast(out, axis), WithAxisLast(x, axis), index.Broadcast(entry.dims), entry},
       entry.rank()});
  l.Define(out);
}

constexpr Opcode kOpcodes[] = {
    {"ArgMax", 1, 1, LowerSearch},
    {"ArgMin", 1, 1, LowerSearch},
    {"CumSum", 1, 1, LowerCumSum},
    {"Put", 3, 3, LowerPut},
};

}  // namespace

std::optional<Opcode> SearchOpcode(const std::string& name) { return FindIn(kOpcodes, name); }

}  // namespace ort_recurrent::program
