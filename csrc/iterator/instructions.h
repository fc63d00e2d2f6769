// The instruction set of iterator programs.
#pragma once

#include "iterator/builder.h"
#include "iterator/program.h"

namespace ort_recurrent::iterator {

// One instruction on its way to tasks.
class Lowering {
 public:
  Lowering(const Instruction& instruction, Builder& builder, std::vector<View>& registers)
      : instruction(instruction), builder(builder), registers_(registers) {}

  bool Has(size_t operand) const {
    return operand < instruction.operands.size() && instruction.operands[operand] >= 0;
  }
  View Operand(size_t operand) const {
    if (!Has(operand)) Fail("it lacks operand ", operand);
    return registers_[size_t(instruction.operands[operand])];
  }
  std::vector<View> Operands() const {
    std::vector<View> views;
    for (size_t i = 0; i < instruction.operands.size(); ++i) views.push_back(Operand(i));
    return views;
  }
  int64_t Integer(size_t index) const {
    if (index >= instruction.integers.size()) Fail("it lacks integer ", index);
    return instruction.integers[index];
  }
  // Defines the next register.
  void Define(View view) {
    if (view.rank() > kMaxRank) Fail("a rank of ", view.rank(), " is past the limit of ", kMaxRank);
    CountOf(view.dims);
    registers_.push_back(std::move(view));
  }

  const Instruction& instruction;
  Builder& builder;

 private:
  std::vector<View>& registers_;
};

// Throws if there is none of that name.
Opcode FindOpcode(const std::string& name);

// Our sequence and cell ops as instructions.
Opcode RecurrentOpcode(const Op& op);

// The value of an operand that must be a constant input, or absent if it is left out.
Tensor ConstantOperand(const Instruction& instruction, size_t operand,
                       std::span<const Tensor> constants);

}  // namespace ort_recurrent::iterator
