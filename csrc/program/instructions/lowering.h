// Lowers one instruction to tasks. Each family of instructions is a file in this folder, with a
// function that finds its opcodes by name.
#pragma once

#include "program/builder.h"
#include "program/program.h"

namespace ort_recurrent::program {

using Registers = std::vector<std::optional<Value>>;

class Lowering {
 public:
  Lowering(const Instruction& instruction, Builder& builder, Registers& registers)
      : instruction(instruction), builder(builder), registers_(registers) {}

  size_t operand_count() const { return instruction.operands.size(); }
  bool Has(size_t operand) const {
    return operand < operand_count() && instruction.operands[operand] >= 0;
  }
  // Whether the operand has a value. Only an untaken branch whose shapes do not fit lacks one.
  bool IsLowered(size_t operand) const {
    return registers_[size_t(instruction.operands[operand])].has_value();
  }
  Value& Operand(size_t operand) const;
  // Returns a register that an operand was computed from.
  Value& Register(size_t number) const { return *registers_[number]; }
  // Returns the operand, or throws unless it is float32.
  Value& FloatOperand(size_t operand) const;
  View Whole(size_t operand) const { return builder.Whole(Operand(operand)); }
  View WholeFloats(size_t operand) const { return builder.Whole(FloatOperand(operand)); }
  Sizes KnownIntegers(size_t operand) const { return builder.KnownIntegers(Operand(operand)); }
  Size KnownInteger(size_t operand) const;

  int64_t Integer(size_t index) const;
  int64_t IntegerWithin(size_t index, int64_t least, int64_t most) const;
  template <class T>
  const T& Packed() const {
    return *static_cast<const T*>(instruction.packed.get());
  }

  // Defines the next result.
  void Define(Value value);

  const Instruction& instruction;
  Builder& builder;

 private:
  Registers& registers_;
  size_t defined_ = 0;
};

// Returns the opcode of that name, or throws.
Opcode FindOpcode(const std::string& name);

// Each of these looks for the name in one family of instructions.
std::optional<Opcode> ElementwiseOpcode(const std::string& name);
std::optional<Opcode> ShapeOpcode(const std::string& name);
std::optional<Opcode> JoinOpcode(const std::string& name);
std::optional<Opcode> LookupOpcode(const std::string& name);
std::optional<Opcode> SearchOpcode(const std::string& name);
std::optional<Opcode> ControlOpcode(const std::string& name);
std::optional<Opcode> InnerLoopOpcode(const std::string& name);
std::optional<Opcode> RepairOpcode(const std::string& name);
std::optional<Opcode> ReductionOpcode(const std::string& name);
std::optional<Opcode> ProductOpcode(const std::string& name);
std::optional<Opcode> QuantizedProductOpcode(const std::string& name);
std::optional<Opcode> ConvolutionOpcode(const std::string& name);
std::optional<Opcode> PoolOpcode(const std::string& name);
std::optional<Opcode> ResamplingOpcode(const std::string& name);
std::optional<Opcode> RecurrentOpcode(const std::string& name);
std::optional<Opcode> LinearAttentionOpcode(const std::string& name);
std::optional<Opcode> CausalConvOpcode(const std::string& name);

std::optional<Opcode> FindIn(std::span<const Opcode> opcodes, const std::string& name);

// The `load` of an instruction that has several results, and nothing to pack.
template <size_t kCount>
void HasResults(Instruction& instruction, const Attributes&, std::span<const Tensor>) {
  instruction.results = kCount;
}

// For instructions that take any number of operands.
inline constexpr size_t kManyOperands = kMaxInstructions;

// Returns an operand that must be a constant input, or an absent tensor if it is left out.
Tensor ConstantOperand(const Instruction& instruction, size_t operand,
                       std::span<const Tensor> constants);

// Returns the axes as indices, in ascending order.
Order DistinctAxes(SizeSpan shape, Dims axes);

// ---- What several families build on

// Converts as the Cast instruction does.
View CastTo(Builder& builder, const View& view, DataType type);
// Pads an axis with `before` and `after` copies of one value, `fill`.
Value PadWith(const Value& value, size_t axis, const Size& before, const Size& after,
              const View& fill);
// Reduces x over the axes, which the result keeps with size 1.
View Reduce(Builder& builder, const std::string& reduction, View x, const Order& axes,
            bool averages);
// Returns x * matrix + bias. The rows of the result are padded to whole panels.
View MultiplyByMatrix(Builder& builder, const View& x, const Matrix<float>& matrix,
                      const std::vector<float>& bias);

}  // namespace ort_recurrent::program
