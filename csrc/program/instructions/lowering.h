// One instruction on its way to tasks. Each family of instructions is a file in this folder, with a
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
  // Only a branch that may never run can be left without a value, when its shapes do not fit.
  bool IsLowered(size_t operand) const {
    return registers_[size_t(instruction.operands[operand])].has_value();
  }
  Value& Operand(size_t operand) const;
  // The same, once it is checked to be float32.
  Value& FloatOperand(size_t operand) const;
  View Whole(size_t operand) const { return builder.Whole(Operand(operand)); }
  View WholeFloats(size_t operand) const { return builder.Whole(FloatOperand(operand)); }
  Ints KnownIntegers(size_t operand) const { return builder.Known<int64_t>(Operand(operand)); }
  int64_t KnownInteger(size_t operand) const;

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

// Throws if there is none of that name.
Opcode FindOpcode(const std::string& name);

// The families.
std::optional<Opcode> ElementwiseOpcode(const std::string& name);
std::optional<Opcode> ShapeOpcode(const std::string& name);
std::optional<Opcode> JoinOpcode(const std::string& name);
std::optional<Opcode> LookupOpcode(const std::string& name);
std::optional<Opcode> SearchOpcode(const std::string& name);
std::optional<Opcode> ControlOpcode(const std::string& name);
std::optional<Opcode> RepairOpcode(const std::string& name);
std::optional<Opcode> ReductionOpcode(const std::string& name);
std::optional<Opcode> ProductOpcode(const std::string& name);
std::optional<Opcode> ConvolutionOpcode(const std::string& name);
std::optional<Opcode> PoolOpcode(const std::string& name);
std::optional<Opcode> RecurrentOpcode(const std::string& name);

std::optional<Opcode> FindIn(std::span<const Opcode> opcodes, const std::string& name);

// For instructions that take any number of operands.
inline constexpr size_t kManyOperands = kMaxInstructions;

// The value of an operand that must be a constant input, or absent if it is left out.
Tensor ConstantOperand(const Instruction& instruction, size_t operand,
                       std::span<const Tensor> constants);

// In ascending order.
Order DistinctAxes(Dims shape, Dims axes);

// ---- What several families build on

// Converts as the Cast instruction does.
View CastTo(Builder& builder, const View& view, DataType type);
// With `before` and `after` copies of one value, `fill`, around an axis.
Value PadWith(const Value& value, size_t axis, int64_t before, int64_t after, const View& fill);
// The result keeps the axes, with size 1.
View Reduce(Builder& builder, const std::string& reduction, View x, const Order& axes,
            bool averages);
// Its rows have room for whole panels.
View MultiplyByMatrix(Builder& builder, const View& x, const Matrix<float>& matrix,
                      const std::vector<float>& bias);

}  // namespace ort_recurrent::program
