#include "program/attention.h"

#include <algorithm>

#include "program/layouts.h"

namespace ort_recurrent::program {
namespace {

void MarkTransposedFactors(Program& program) {
  std::vector<bool> is_transposed(program.register_count);
  const auto holds_for = [&](int64_t operand) {
    return operand >= 0 && is_transposed[size_t(operand)];
  };
  for (Instruction& instruction : program.instructions) {
    const Ints& order = instruction.integers;
    if (instruction.name == "MatMul") {
      instruction.has_transposed_factor = holds_for(instruction.operands[1]);
    } else if (instruction.name == "Transpose") {
      const int64_t rank = std::ssize(order);
      is_transposed[instruction.first_result] = rank >= 2 && order[size_t(rank - 2)] == rank - 1;
    } else if (KeepsLayout(instruction.name) && instruction.name != "Concat") {
      is_transposed[instruction.first_result] =
          std::ranges::any_of(instruction.operands, holds_for);
    }
  }
}

void MarkAttendedCaches(Program& program) {
  std::vector<bool> is_factor(program.register_count), is_output(program.register_count);
  for (const OutputPort& port : program.outputs) {
    if (port.kind == OutputPort::kLast) is_output[port.source] = true;
  }
  for (auto each = program.instructions.rbegin(); each != program.instructions.rend(); ++each) {
    const size_t result = each->first_result;
    if (each->name == "MatMul") is_factor[size_t(each->operands[1])] = true;
    if (!is_factor[result]) continue;
    if (each->name == "Transpose") is_factor[size_t(each->operands[0])] = true;
    each->is_attended_cache = each->name == "Concat" && is_output[result];
  }
}

void MarkProjections(Program& program) {
  std::vector<size_t> readers(program.register_count);
  for (const Instruction& instruction : program.instructions) {
    for (const int64_t operand : instruction.operands) {
      if (operand >= 0 && instruction.name != "Shape") ++readers[size_t(operand)];
    }
  }
  for (const size_t result : program.Results()) ++readers[result];
  std::vector<const Instruction*> linears(program.register_count);
  const auto linear_behind = [&](int64_t operand) {
    return readers[size_t(operand)] == 1 ? linears[size_t(operand)] : nullptr;
  };
  for (Instruction& instruction : program.instructions) {
    const std::string& name = instruction.name;
    if (name == "Linear") linears[instruction.first_result] = &instruction;
    if (name == "Reshape" || name == "Transpose" || name == "Squeeze" || name == "Unsqueeze")
      linears[instruction.first_result] = linear_behind(instruction.operands[0]);
    if (name == "MatMul") instruction.projection = linear_behind(instruction.operands[1]);
  }
}

}  // namespace

void MarkAttention(Program& program) {
  MarkTransposedFactors(program);
  MarkAttendedCaches(program);
  MarkProjections(program);
}

}  // namespace ort_recurrent::program
