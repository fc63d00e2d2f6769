// Lowers a program's instructions on demand. So one that nothing needs, such as the branch that a
// Choose does not take, may be wrong for these shapes.
#pragma once

#include <functional>
#include <map>

#include "program/instructions/lowering.h"

namespace ort_recurrent::program {

class Evaluation {
 public:
  // `input` makes the register of an input that is needed, unless that is set already. The tasks of
  // an inner program stay marked with the instruction that it belongs to.
  Evaluation(const Program& program, Builder& builder, std::function<Value(size_t)> input)
      : registers(program.register_count),
        program_(program),
        builder_(builder),
        input_(std::move(input)),
        outer_instruction_(builder.instruction) {}

  Value& Require(size_t wanted);

  Registers registers;

 private:
  struct Pending {
    size_t result, next_operand;
  };

  const Instruction& SourceOf(size_t result) const;
  // Lowers the instruction, or returns an operand that must be defined first. `next` is the first
  // operand that has not been looked at.
  std::optional<size_t> TryLowering(const Instruction& instruction, size_t& next);
  // Defines the register, or returns an operand that must be defined first.
  std::optional<size_t> TryDefining(Pending& wanted);
  // Whether it waits for one side of a choice that only the data will make.
  bool WaitsForBranch(const Pending& waiting);
  // A branch that does not fit may never be taken, so its choice goes on without it. Returns
  // whether there was such a choice.
  bool SkipBranch(std::vector<Pending>& pending, const char* fault);

  const Program& program_;
  Builder& builder_;
  const std::function<Value(size_t)> input_;
  const std::optional<size_t> outer_instruction_;
  std::map<size_t, std::string> faults_;  // why a register has no value
};

}  // namespace ort_recurrent::program
