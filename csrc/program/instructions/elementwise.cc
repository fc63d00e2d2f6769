// Instructions that work element by element: on floats, those of kernels/elementwise-inl.h, and
// where an operand is int64, those of IntegerFunctions.
#include <cmath>

#include "program/instructions/integers.h"
#include "program/instructions/lowering.h"

namespace ort_recurrent::program {
namespace {

using integers::Function;
using integers::FunctionOf;

int64_t Abs(int64_t a) { return a < 0 ? integers::Neg(a) : a; }
int64_t Sign(int64_t a) { return (a > 0) - (a < 0); }
int64_t Clip(int64_t x, int64_t low, int64_t high) { return std::min(std::max(x, low), high); }
int64_t Where(float condition, int64_t a, int64_t b) { return condition != 0 ? a : b; }

template <class Comparison>
float Compare(int64_t a, int64_t b) {
  return Comparison()(a, b);
}

template <class Comparison>
Function ComparisonOf(const char* name) {
  return FunctionOf<Compare<Comparison>>(
      name, [](const Size& a, const Size& b) { return Size(Comparison()(a, b)); });
}

// For a function that shapes are worked out with. `OnSizes` is the same where nothing wraps.
template <auto kFunction, class OnSizes>
Function ArithmeticOf(const char* name, OnSizes) {
  return FunctionOf<kFunction>(name, [](const Size& a, const Size& b) {
    if (!integers::IsModest(a) || !integers::IsModest(b))
      return Size(kFunction(a.Pinned(), b.Pinned()));
    return OnSizes()(a, b);
  });
}

Size Divisor(const Size& b) { return b == 0 ? integers::Divisor(0) : b; }

// Beyond 2^53 a double is always even, so the sign is worked out apart.
float Pow(float base, int64_t exponent) {
  const float size = float(std::pow(double(std::fabs(base)), double(exponent)));
  return exponent % 2 ? std::copysign(size, base) : size;
}

const std::vector<Function>& IntegerFunctions() {
  static const std::vector<Function> functions = {
      ArithmeticOf<integers::Add>("Add", std::plus<>()),
      ArithmeticOf<integers::Sub>("Sub", std::minus<>()),
      ArithmeticOf<integers::Mul>("Mul", std::multiplies<>()),
      ArithmeticOf<integers::Div>("Div", [](Size a, Size b) { return a / Divisor(b); }),
      ArithmeticOf<integers::FlooredDiv>("FloorDiv",
                                         [](Size a, Size b) { return FloorDiv(a, Divisor(b)); }),
      ArithmeticOf<integers::FMod>("FMod", [](Size a, Size b) { return a % Divisor(b); }),
      ArithmeticOf<integers::Mod>("Mod",
                                  [](Size a, Size b) { return a - FloorDiv(a, Divisor(b)) * b; }),
      ArithmeticOf<integers::Min>("Min", [](Size a, Size b) { return std::min(a, b); }),
      ArithmeticOf<integers::Max>("Max", [](Size a, Size b) { return std::max(a, b); }),
      FunctionOf<integers::Neg>("Neg"),
      FunctionOf<Abs>("Abs"),
      FunctionOf<Sign>("Sign"),
      FunctionOf<Clip>("Clip"),
      FunctionOf<Where>("Where"),
      FunctionOf<Pow>("Pow"),
      ComparisonOf<std::less<>>("Less"),
      ComparisonOf<std::less_equal<>>("LessOrEqual"),
      ComparisonOf<std::greater<>>("Greater"),
      ComparisonOf<std::greater_equal<>>("GreaterOrEqual"),
      ComparisonOf<std::equal_to<>>("Equal"),
  };
  return functions;
}

const Function* FindIntegerFunction(const std::string& name) {
  for (const Function& function : IntegerFunctions()) {
    if (name == function.name) return &function;
  }
  return nullptr;
}

// Products can apply one known slope as they go, but only in the form of a LeakyRelu.
bool LowerAsLeakyRelu(Lowering& l) {
  const View x = l.Whole(0), slope = l.Whole(1);
  const bool is_one_value = slope.count() == 1 && slope.rank() <= x.rank();
  if (!is_one_value || l.builder.ChangesOf(slope) != Changes::kNever) return false;
  l.Define(l.builder.Apply("LeakyRelu", {x}, l.builder.KnownFloats(l.Operand(1))[0]));
  return true;
}

void LowerElementwise(Lowering& l) {
  const Instruction& instruction = l.instruction;
  std::vector<View> operands;
  std::vector<DataType> types;
  for (size_t i = 0; i < l.operand_count(); ++i) {
    operands.push_back(l.Whole(i));
    types.push_back(l.builder.TypeOf(operands.back()));
  }
  if (FindElementwise(instruction.name) && !std::ranges::count(types, DataType::kInt64)) {
    if (instruction.name == "PRelu" && LowerAsLeakyRelu(l)) return;
    return l.Define(
        l.builder.Apply(instruction.name, operands, instruction.alpha, instruction.beta));
  }
  const Function* function = FindIntegerFunction(instruction.name);
  if (!function || function->operands != types) {
    std::string listed;
    for (const DataType type : types) listed += (listed.empty() ? "" : ", ") + ToString(type);
    Fail("it does not take operands of ", listed);
  }
  l.Define(l.builder.EmitElementwise(function->work, operands, function->result));
}

void LowerCast(Lowering& l) {
  const DataType type = DataType(l.IntegerWithin(0, 0, INT32_MAX));
  if (!IsProgramType(type)) Fail("it cannot cast to ", ToString(type));
  l.Define(CastTo(l.builder, l.Whole(0), type));
}

}  // namespace

View CastTo(Builder& builder, const View& view, DataType type) {
  return builder.Converted(builder.Converted(view, type), StorageOf(type));
}

std::optional<Opcode> ElementwiseOpcode(const std::string& name) {
  if (name == "Cast") return Opcode{"Cast", 1, 1, LowerCast};
  if (const kernels::ElementwiseKernel* map = FindElementwise(name)) {
    return Opcode{map->name, map->arity, map->arity, LowerElementwise};
  }
  const Function* function = FindIntegerFunction(name);
  if (!function) return std::nullopt;
  const size_t arity = function->operands.size();
  return Opcode{function->name, arity, arity, LowerElementwise};
}

}  // namespace ort_recurrent::program
