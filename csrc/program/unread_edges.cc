#include "program/unread_edges.h"

#include <algorithm>

namespace ort_recurrent::program {
namespace {

// The integers of a Slice.
enum : size_t { kAxis, kStart, kEnd, kStep };

// Returns what an instruction leaves unread of its first operand, given that for its result.
UnreadEdges LeftUnread(const Instruction& instruction, UnreadEdges of_result) {
  const Ints& bounds = instruction.integers;
  const bool is_fixed = std::ranges::all_of(std::span(instruction.operands).subspan(1),
                                            [](int64_t operand) { return operand < 0; });
  if (instruction.name != "Slice" || !is_fixed || bounds.size() <= kStep || bounds[kStep] != 1)
    return {};
  const int64_t start = bounds[kStart], end = bounds[kEnd];
  if (start < 0 || start > kMaxWindowSetting || end < -kMaxWindowSetting) return {};
  if (of_result.axis != bounds[kAxis]) of_result = {};
  const int64_t dropped = end < 0 ? -end : 0;
  return {bounds[kAxis], start + of_result.front, dropped + of_result.back};
}

}  // namespace

void MarkUnreadEdges(Program& program) {
  std::vector<std::optional<UnreadEdges>> unread(program.register_count);
  for (const size_t result : program.Results()) unread[result] = UnreadEdges{};
  for (auto each = program.instructions.rbegin(); each != program.instructions.rend(); ++each) {
    each->unread = unread[each->first_result].value_or(UnreadEdges{});
    for (size_t i = 0; i < each->operands.size(); ++i) {
      if (each->operands[i] < 0 || each->name == "Shape") continue;
      std::optional<UnreadEdges>& edges = unread[size_t(each->operands[i])];
      edges = edges || i > 0 ? UnreadEdges{} : LeftUnread(*each, each->unread);
    }
  }
}

}  // namespace ort_recurrent::program
