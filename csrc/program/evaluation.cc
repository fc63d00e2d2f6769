#include "program/evaluation.h"

#include <algorithm>

namespace ort_recurrent::program {

// Without recursion, since a chain may be as long as the program.
Value& Evaluation::Require(size_t wanted) {
  std::vector<Pending> pending = {{wanted, 0}};
  while (!pending.empty()) {
    try {
      if (registers[pending.back().result]) {
        pending.pop_back();
      } else if (const auto operand = TryDefining(pending.back())) {
        pending.push_back({*operand, 0});
      }
    } catch (const std::invalid_argument& error) {
      if (!SkipBranch(pending, error.what())) throw;
    }
  }
  builder_.instruction = outer_instruction_;
  return *registers[wanted];
}

const Instruction& Evaluation::SourceOf(size_t result) const {
  return std::ranges::upper_bound(program_.instructions, result, {},
                                  &Instruction::first_result)[-1];
}

std::optional<size_t> Evaluation::TryLowering(const Instruction& instruction, size_t& next) {
  Lowering lowering(instruction, builder_, registers);
  for (; next < instruction.operands.size(); ++next) {
    if (next > 0 && instruction.opcode.needs && !instruction.opcode.needs(lowering, next)) continue;
    const int64_t operand = instruction.operands[next];
    if (operand >= 0 && !registers[size_t(operand)]) return size_t(operand);
  }
  instruction.opcode.lower(lowering);
  return std::nullopt;
}

std::optional<size_t> Evaluation::TryDefining(Pending& wanted) {
  if (const auto known = faults_.find(wanted.result); known != faults_.end()) Fail(known->second);
  if (wanted.result < program_.inputs.size()) {
    builder_.instruction = outer_instruction_;
    registers[wanted.result] = input_(wanted.result);
    return std::nullopt;
  }
  const Instruction& source = SourceOf(wanted.result);
  const size_t index = size_t(&source - program_.instructions.data());
  builder_.instruction = outer_instruction_.value_or(index);
  builder_.layout = program_.layouts[source.first_result];
  try {
    return TryLowering(source, wanted.next_operand);
  } catch (const std::invalid_argument& error) {
    Fail("instruction ", index, " (", source.name, "): ", error.what());
  }
}

bool Evaluation::WaitsForBranch(const Pending& waiting) {
  const Instruction& source = SourceOf(waiting.result);
  if (!source.opcode.needs || waiting.next_operand == 0) return false;
  Lowering lowering(source, builder_, registers);
  return source.opcode.needs(lowering, 1) && source.opcode.needs(lowering, 2);
}

bool Evaluation::SkipBranch(std::vector<Pending>& pending, const char* fault) {
  do {
    faults_.try_emplace(pending.back().result, fault);
    pending.pop_back();
  } while (!pending.empty() && !WaitsForBranch(pending.back()));
  if (!pending.empty()) ++pending.back().next_operand;
  return !pending.empty();
}

}  // namespace ort_recurrent::program
