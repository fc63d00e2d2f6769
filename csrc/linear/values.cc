#include "linear/values.h"

#include <algorithm>

#include "kernels/cpu.h"

namespace ort_recurrent {
namespace {

constexpr size_t kHalvesAtOnce = 256;

template <class T>
void CopyStrided(const T* from, ptrdiff_t from_stride, size_t count, T* to, ptrdiff_t to_stride) {
  if (from_stride == 1 && to_stride == 1) {
    std::copy_n(from, count, to);
    return;
  }
  for (ptrdiff_t i = 0; i < static_cast<ptrdiff_t>(count); ++i) {
    to[i * to_stride] = from[i * from_stride];
  }
}

}  // namespace

template <class T>
void ReadValues(DataType type, const void* from, ptrdiff_t stride, size_t count, T* to) {
  if constexpr (sizeof(T) == 4) {
    if (IsHalf(type)) {
      const kernels::Target& target = *kernels::ThisCpu().target;
      const auto widen = type == DataType::kFloat16 ? target.from_float16 : target.from_bfloat16;
      uint16_t halves[kHalvesAtOnce];
      for (size_t i = 0; i < count; i += kHalvesAtOnce) {
        const size_t n = std::min(kHalvesAtOnce, count - i);
        CopyStrided(static_cast<const uint16_t*>(from) + ptrdiff_t(i) * stride, stride, n, halves,
                    1);
        widen(halves, n, to + i);
      }
      return;
    }
  }
  CopyStrided(static_cast<const T*>(from), stride, count, to, 1);
}

template <class T>
void WriteValues(const T* from, size_t count, DataType type, void* to, ptrdiff_t stride) {
  if constexpr (sizeof(T) == 4) {
    if (IsHalf(type)) {
      const kernels::Target& target = *kernels::ThisCpu().target;
      const auto narrow = type == DataType::kFloat16 ? target.to_float16 : target.to_bfloat16;
      uint16_t halves[kHalvesAtOnce];
      for (size_t i = 0; i < count; i += kHalvesAtOnce) {
        const size_t n = std::min(kHalvesAtOnce, count - i);
        narrow(from + i, n, halves);
        CopyStrided(halves, 1, n, static_cast<uint16_t*>(to) + ptrdiff_t(i) * stride, stride);
      }
      return;
    }
  }
  CopyStrided(from, 1, count, static_cast<T*>(to), stride);
}

template void ReadValues(DataType, const void*, ptrdiff_t, size_t, float*);
template void ReadValues(DataType, const void*, ptrdiff_t, size_t, double*);
template void WriteValues(const float*, size_t, DataType, void*, ptrdiff_t);
template void WriteValues(const double*, size_t, DataType, void*, ptrdiff_t);

}  // namespace ort_recurrent
