// Defines int64 arithmetic for every pair of values, and wraps a scalar function as a task's
// operation.
#pragma once

#include <algorithm>
#include <utility>

#include "program/index_range.h"
#include "program/task.h"

namespace ort_recurrent::program::integers {

inline int64_t Add(int64_t a, int64_t b) { return int64_t(uint64_t(a) + uint64_t(b)); }
inline int64_t Sub(int64_t a, int64_t b) { return int64_t(uint64_t(a) - uint64_t(b)); }
inline int64_t Mul(int64_t a, int64_t b) { return int64_t(uint64_t(a) * uint64_t(b)); }
inline int64_t Neg(int64_t a) { return Sub(0, a); }
inline int64_t Min(int64_t a, int64_t b) { return std::min(a, b); }
inline int64_t Max(int64_t a, int64_t b) { return std::max(a, b); }

inline int64_t Divisor(int64_t b) {
  if (b == 0) Fail("an integer is divided by zero");
  return b;
}

// Dividing the lowest integer by -1 would trap.
inline int64_t Div(int64_t a, int64_t b) { return b == -1 ? Neg(a) : a / Divisor(b); }
inline int64_t FlooredDiv(int64_t a, int64_t b) {
  return b == -1 ? Neg(a) : FloorDiv(a, Divisor(b));
}
inline int64_t FMod(int64_t a, int64_t b) { return Sub(a, Mul(Div(a, b), b)); }
inline int64_t Mod(int64_t a, int64_t b) { return Sub(a, Mul(FlooredDiv(a, b), b)); }

// Arithmetic on two such sizes cannot wrap.
inline bool IsModest(const Size& size) { return size > INT32_MIN && size < INT32_MAX; }

// A function of one element of each operand.
struct Function {
  const char* name;
  DataType result;
  std::vector<DataType> operands;
  ScalarWork work;
};

template <class T>
inline constexpr DataType kTypeOf = std::is_integral_v<T> ? DataType::kInt64 : DataType::kFloat32;

template <auto kFunction, class Result, class... Arguments>
Function Describe(const char* name, Result (*)(Arguments...)) {
  const auto run = [](kernels::Operands operands, ScalarWork::Line) {
    [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      *static_cast<Result*>(operands[0]) =
          kFunction(*static_cast<const Arguments*>(operands[1 + kIndex])...);
    }(std::index_sequence_for<Arguments...>());
  };
  return {name, kTypeOf<Result>, {kTypeOf<Arguments>...}, {run}};
}

template <auto kFunction>
Function FunctionOf(const char* name, decltype(ScalarWork::on_sizes) on_sizes = nullptr) {
  Function function = Describe<kFunction>(name, kFunction);
  function.work.on_sizes = on_sizes;
  return function;
}

}  // namespace ort_recurrent::program::integers
