#include "program/instructions/lowering.h"

#include <algorithm>

namespace ort_recurrent::program {
namespace {

constexpr decltype(&ShapeOpcode) kFamilies[] = {
    ElementwiseOpcode,     ShapeOpcode,      JoinOpcode,
    LookupOpcode,          ReductionOpcode,  ProductOpcode,
    ConvolutionOpcode,     PoolOpcode,       RecurrentOpcode,
    SearchOpcode,          ControlOpcode,    RepairOpcode,
    ResamplingOpcode,      InnerLoopOpcode,  QuantizedProductOpcode,
    LinearAttentionOpcode, CausalConvOpcode,
};

}  // namespace

Value& Lowering::Operand(size_t operand) const {
  if (!Has(operand)) Fail("it lacks operand ", operand);
  return *registers_[size_t(instruction.operands[operand])];
}

Value& Lowering::FloatOperand(size_t operand) const {
  if (builder.TypeOf(Operand(operand)) != DataType::kFloat32) {
    Fail("operand ", operand, " must be float32, but is int64");
  }
  return Operand(operand);
}

Size Lowering::KnownInteger(size_t operand) const {
  const Sizes values = KnownIntegers(operand);
  if (values.size() != 1)
    Fail("operand ", operand, " must be one integer, but has ", values.size());
  return values[0];
}

int64_t Lowering::Integer(size_t index) const {
  if (index >= instruction.integers.size()) Fail("it lacks integer ", index);
  return instruction.integers[index];
}

int64_t Lowering::IntegerWithin(size_t index, int64_t least, int64_t most) const {
  const int64_t value = Integer(index);
  if (value < least || value > most) {
    Fail("integer ", index, " must be from ", least, " to ", most, ", but is ", value);
  }
  return value;
}

void Lowering::Define(Value value) {
  if (value.rank() > kMaxRank) Fail("a rank of ", value.rank(), " is past the limit of ", kMaxRank);
  CountOf(value.shape);
  if (value.pieces.size() > kMaxPieces) builder.Whole(value);
  registers_[instruction.first_result + defined_++] = std::move(value);
}

Opcode FindOpcode(const std::string& name) {
  for (const auto find : kFamilies) {
    if (const std::optional<Opcode> opcode = find(name)) return *opcode;
  }
  Fail("there is no such instruction");
}

std::optional<Opcode> FindIn(std::span<const Opcode> opcodes, const std::string& name) {
  for (const Opcode& opcode : opcodes) {
    if (name == opcode.name) return opcode;
  }
  return std::nullopt;
}

Tensor ConstantOperand(const Instruction& instruction, size_t operand,
                       std::span<const Tensor> constants) {
  if (operand >= instruction.operands.size() || instruction.operands[operand] < 0) return {};
  const size_t input = size_t(instruction.operands[operand]);
  if (input >= constants.size() || !constants[input]) {
    Fail("operand ", operand, " must be a constant, invariant input");
  }
  return constants[input];
}

Order DistinctAxes(SizeSpan shape, Dims axes) {
  Order order;
  for (const int64_t axis : axes) order.push_back(AxisOf(shape, axis));
  std::ranges::sort(order);
  if (std::ranges::adjacent_find(order) != order.end()) Fail("it names an axis twice");
  return order;
}

}  // namespace ort_recurrent::program
