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

std::optional<Kernel> VectorCopy(KernelRequest& request) {
  Nest& nest = request.nest;
  if (nest.loops.empty() || nest.loops.back().strides[0] != 1 || nest.loops.back().count < 4)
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
  if (columns.strides[1] == -1 && columns.count >= Lanes()) {
    nest.TakeInnermost();
    const Loop rows = nest.TakeRows();
    const kernels::Transposition t{size_t(rows.count), size_t(columns.count), rows.strides[0],
                                   rows.strides[1]};
    return [t, run = ArrayKernels().reverse](kernels::Operands operands, RunContext&) {
      run(t, operands);
    };
  }
  const Loop rows =
      nest.Take([](const Loop& loop) { return loop.strides[1] == 1 && loop.count >= 4; });
  if (rows.count == 1) return std::nullopt;
  nest.TakeInnermost();
  const kernels::Transposition t{size_t(rows.count), size_t(columns.count), rows.strides[0],
                                 columns.strides[1]};
  return [t, run = ArrayKernels().transpose](kernels::Operands operands, RunContext&) {
    run(t, operands);
  };
}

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
      if (index < -size || index >= size)
        Fail("Gather: index ", index, " is out of range for an axis of size ", size);
      const int64_t at = i * picks.strides[1] + (index < 0 ? index + size : index) * stride;
      std::byte* to = static_cast<std::byte*>(operands[0]) + i * picks.strides[0] * element;
      const std::byte* from = static_cast<const std::byte*>(operands[1]) + at * element;
      bytes == sizeof(float) ? std::memcpy(to, from, sizeof(float)) : std::memcpy(to, from, bytes);
    }
  };
}

}  // namespace ort_recurrent::program
