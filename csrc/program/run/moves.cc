// The kernels that move values: copies, with or without a change of type, and gathers.
#include <cstring>
#include <limits>

#include "kernels/cpu.h"
#include "program/run/kernel_makers.h"

namespace ort_recurrent::program {
namespace {

using Loop = Nest::Loop;

enum class Bool : uint8_t {};  // a byte, which may hold anything
enum class Half : uint16_t {};

void ConvertRow(const Half* from, size_t count, float* to) {
  kernels::ThisCpu().target->from_float16(reinterpret_cast<const uint16_t*>(from), count, to);
}

void ConvertRow(const float* from, size_t count, Half* to) {
  kernels::ThisCpu().target->to_float16(from, count, reinterpret_cast<uint16_t*>(to));
}

template <class To, class From>
To Converted(From value) {
  if constexpr (std::is_same_v<From, Bool>) {
    return Converted<To>(int32_t{value != Bool{}});
  } else if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (std::is_same_v<From, Half>) {
    float wide;
    ConvertRow(&value, 1, &wide);
    return Converted<To>(wide);
  } else if constexpr (std::is_same_v<To, Half>) {
    const float wide = float(value);
    Half half;
    ConvertRow(&wide, 1, &half);
    return half;
  } else if constexpr (std::is_same_v<To, Bool>) {
    return To(value != 0);
  } else if constexpr (sizeof(To) == 1) {
    return To(Converted<int32_t>(value));
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    // Out of range it is undefined in C++. This is what ORT gives on x86.
    constexpr To kLowest = std::numeric_limits<To>::min();
    return value >= From(kLowest) && value < -From(kLowest) ? To(value) : kLowest;
  } else {
    return To(value);
  }
}

template <class To, class From>
void CopyElements(const Loop& rows, const Loop& columns, kernels::Operands operands) {
  const int64_t count = columns.count, to_stride = columns.strides[0],
                from_stride = columns.strides[1];
  for (int64_t r = 0; r < rows.count; ++r) {
    To* to = static_cast<To*>(operands[0]) + r * rows.strides[0];
    const From* from = static_cast<const From*>(operands[1]) + r * rows.strides[1];
    if constexpr (requires { ConvertRow(from, 0, to); }) {
      if (to_stride == 1 && from_stride == 1) {
        ConvertRow(from, size_t(count), to);
        continue;
      }
    }
#pragma GCC unroll 4
    for (int64_t c = 0; c < count; ++c) to[c * to_stride] = Converted<To>(from[c * from_stride]);
  }
}

template <class Visit>
auto WithType(DataType type, Visit visit) {
  if (type == DataType::kInt64) return visit(int64_t{});
  if (type == DataType::kInt32) return visit(int32_t{});
  if (type == DataType::kBool) return visit(Bool{});
  if (type == DataType::kFloat16) return visit(Half{});
  if (type == DataType::kInt8) return visit(int8_t{});
  if (type == DataType::kUint8) return visit(uint8_t{});
  return visit(float{});
}

auto ElementCopier(DataType to, DataType from) {
  return WithType(to, [&]<class To>(To) {
    return WithType(from, []<class From>(From) { return &CopyElements<To, From>; });
  });
}

Kernel TransposingKernel(const Loop& rows, const Loop& columns,
                         void (*run)(const kernels::Transposition&, kernels::Operands)) {
  const kernels::Transposition t{size_t(rows.count), size_t(columns.count), rows.strides[0],
                                 columns.strides[1]};
  return [t, run](kernels::Operands operands, RunContext&) { run(t, operands); };
}

// For a transposition whose one side is pairs or triples, with no gaps.
std::optional<Kernel> InterleavingCopy(Nest& nest) {
  if (nest.loops.size() < 2) return std::nullopt;
  const Loop rows = nest.loops[nest.loops.size() - 2], columns = nest.loops.back();
  if (columns.strides[0] != 1 || rows.strides[1] != 1) return std::nullopt;
  const bool joins = columns.count <= 3 && rows.strides[0] == columns.count;
  const bool parts = rows.count <= 3 && columns.strides[1] == rows.count;
  if (!(joins || parts) || std::min(rows.count, columns.count) < 2 ||
      std::max(rows.count, columns.count) < Lanes())
    return std::nullopt;
  nest.TakeInnermost();
  nest.TakeInnermost();
  return TransposingKernel(rows, columns,
                           joins ? ArrayKernels().interleave : ArrayKernels().deinterleave);
}

// The kernel copies the innermost loop as the columns of some rows.
Kernel RowsKernel(Nest& nest, void (*run)(const kernels::Transposition&, kernels::Operands)) {
  const Loop columns = nest.TakeInnermost(), rows = nest.TakeRows();
  const kernels::Transposition t{size_t(rows.count), size_t(columns.count), rows.strides[0],
                                 rows.strides[1]};
  return [t, run](kernels::Operands operands, RunContext&) { run(t, operands); };
}

std::optional<Kernel> VectorCopy(KernelRequest& request) {
  constexpr int64_t kFewest = kernels::Transposition::kFewest;
  Nest& nest = request.nest;
  if (std::optional<Kernel> kernel = InterleavingCopy(nest)) return kernel;
  if (nest.loops.empty() || nest.loops.back().strides[0] != 1 || nest.loops.back().count < kFewest)
    return std::nullopt;
  const Loop columns = nest.loops.back();
  if (columns.strides[1] == 1 && columns.count >= cost::kFloatsForMemcpy) {
    nest.TakeInnermost();
    return
        [bytes = size_t(columns.count) * sizeof(float)](kernels::Operands operands, RunContext&) {
          std::memcpy(operands[0], operands[1], bytes);
        };
  }
  if (columns.strides[1] == 1 || columns.strides[1] == 0)
    return MakeKernel(Elementwise{&ArrayKernels().identity}, request);
  if (columns.strides[1] == 2 && columns.count >= Lanes())
    return RowsKernel(nest, ArrayKernels().read_every_other);
  if (columns.strides[1] == -1 && columns.count >= Lanes())
    return RowsKernel(nest, ArrayKernels().reverse);
  const Loop rows =
      nest.Take([](const Loop& loop) { return loop.strides[1] == 1 && loop.count >= kFewest; });
  if (rows.count == 1) return std::nullopt;
  nest.TakeInnermost();
  return TransposingKernel(rows, columns, ArrayKernels().transpose);
}

// An index that is negative counts from the end.
int64_t CheckedIndex(const char* instruction, int64_t index, int64_t size) {
  if (index < -size || index >= size)
    Fail(instruction, ": index ", index, " is out of range for an axis of size ", size);
  return index < 0 ? index + size : index;
}

// The contiguous runs of an entry of a tensor, in the order of its axes. Sizes are in elements.
struct Runs {
  Runs(Dims dims, Dims strides) {
    while (!dims.empty() && (dims.back() == 1 || strides[dims.size() - 1] == length)) {
      length *= dims.back();
      dims = dims.first(dims.size() - 1);
    }
    for (size_t axis = dims.size(); axis-- > 0;) {
      Repeat(starts, dims[axis],
             [&](int64_t start, int64_t i) { return start + i * strides[axis]; });
    }
  }

  int64_t length = 1;
  std::vector<int64_t> starts{0};
};

}  // namespace

void ConvertValues(const Tensor& from, DataType type, void* to) {
  void* const operands[] = {to, const_cast<void*>(from.data)};
  ElementCopier(type, from.type)({}, {CountOf(from.dims), {1, 1}}, operands);
}

Kernel MakeKernel(const Copying&, KernelRequest& request) {
  const DataType to = request.work.ArrayOf(request.task.operands[0]).type;
  const DataType from = request.work.ArrayOf(request.task.operands[1]).type;
  if (to == DataType::kFloat32 && from == to) {
    if (std::optional<Kernel> kernel = VectorCopy(request)) return std::move(*kernel);
  }
  const Loop columns = request.nest.TakeRows(), rows = request.nest.TakeInnermost();
  return [rows, columns, run = ElementCopier(to, from)](kernels::Operands operands, RunContext&) {
    run(rows, columns, operands);
  };
}

Kernel MakeKernel(const CopyingWithGaps&, KernelRequest& request) {
  return MakeKernel(Copying{}, request);
}

Kernel MakeKernel(const Zipping&, KernelRequest& request) {
  const Loop columns = request.nest.Take([](const Loop& loop) {
    return loop.strides[0] == 2 && loop.strides[1] == 1 && loop.strides[2] == 1;
  });
  const Loop rows = request.nest.TakeRows();
  const kernels::Zip zip{size_t(rows.count), size_t(columns.count), rows.strides[0],
                         rows.strides[1], rows.strides[2]};
  return [zip, run = ArrayKernels().zip](kernels::Operands operands, RunContext&) {
    run(zip, operands);
  };
}

Kernel MakeKernel(const Gathering&, KernelRequest& request) {
  const View& table = request.task.operands[1];
  const int64_t element = int64_t(SizeOf(request.work.ArrayOf(table).type));
  const Loop entry = request.nest.Take([](const Loop& loop) {
    return loop.strides[0] == 1 && loop.strides[1] == 1 && loop.strides[2] == 0;
  });
  return [element, bytes = size_t(entry.count * element), picks = request.nest.TakeRows(),
          size = request.real(table.dims.back()),
          stride = request.real(table.strides.back())](kernels::Operands operands, RunContext&) {
    for (int64_t i = 0; i < picks.count; ++i) {
      const int64_t index = static_cast<const int64_t*>(operands[2])[i * picks.strides[2]];
      const int64_t at = i * picks.strides[1] + CheckedIndex("Gather", index, size) * stride;
      std::byte* to = static_cast<std::byte*>(operands[0]) + i * picks.strides[0] * element;
      const std::byte* from = static_cast<const std::byte*>(operands[1]) + at * element;
      bytes == sizeof(float) ? std::memcpy(to, from, sizeof(float)) : std::memcpy(to, from, bytes);
    }
  };
}

Kernel MakeKernel(const Scattering& scattering, KernelRequest& request) {
  const RealSizes& real = request.real;
  const View &out = request.task.operands[0], &indices = request.task.operands[2];
  const int64_t element = int64_t(SizeOf(request.work.ArrayOf(out).type));
  const Ints dims = real(scattering.dims), strides = real(scattering.strides);
  const size_t depth = size_t(real(indices.dims.back()));
  Runs runs(Dims(dims).subspan(depth), Dims(strides).subspan(depth));
  request.routine.kept_bytes += runs.starts.size() * sizeof(int64_t);
  return [=, runs = std::move(runs), bytes = size_t(real(out.dims.back()) * element),
          points = real(indices.dims[indices.rank() - 2]),
          lent = scattering.loan](kernels::Operands operands, RunContext& context) {
    std::byte* const whole = static_cast<std::byte*>(operands[0]);
    const Loan* const loan = lent ? context.loans + *lent : nullptr;
    if (!loan) std::memcpy(whole, operands[1], bytes);
    const int64_t* index = static_cast<const int64_t*>(operands[2]);
    const std::byte* update = static_cast<const std::byte*>(operands[3]);
    for (int64_t point = 0; point < points; ++point) {
      int64_t at = 0;
      for (size_t axis = 0; axis < depth; ++axis)
        at += CheckedIndex("Scatter", *index++, dims[axis]) * strides[axis];
      for (const int64_t start : runs.starts) {
        std::byte* const place = whole + (at + start) * element;
        const size_t length = size_t(runs.length * element);
        if (loan && !loan->save(loan->owner, place, length)) throw std::bad_alloc();
        std::memcpy(place, update, length);
        update += length;
      }
    }
  };
}

}  // namespace ort_recurrent::program
