// Subnormal numbers cost a hundred cycles each on many CPUs, and decaying states are full of them.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace ort_recurrent::kernels {

// Treats subnormals as zero and rounds to nearest, without traps, for a scope. The thread is the
// caller's, so its modes and exception flags come back exactly as they were.
class FlushSubnormals {
 public:
#if defined(__x86_64__)
  FlushSubnormals() : control_(_mm_getcsr()) { _mm_setcsr(0x9FC0 | (control_ & 0x3F)); }
  ~FlushSubnormals() { _mm_setcsr(control_); }
#else
  FlushSubnormals() {
    asm volatile("mrs %0, fpcr\n mrs %1, fpsr" : "=r"(control_), "=r"(status_));
    asm volatile("msr fpcr, %0" : : "r"(uint64_t{1} << 24) : "memory");
  }
  ~FlushSubnormals() {
    asm volatile("msr fpcr, %0\n msr fpsr, %1" : : "r"(control_), "r"(status_) : "memory");
  }
#endif
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;

 private:
#if defined(__x86_64__)
  unsigned control_;
#else
  uint64_t control_, status_;
#endif
};

}  // namespace ort_recurrent::kernels
