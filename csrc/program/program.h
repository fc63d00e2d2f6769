// Reads a TensorIterator's port maps and body from its attributes. Everything that does not depend
// on shapes is checked here, at load; the planner checks the rest before any step runs.
// docs/program-format.md describes the attributes.
#pragma once

#include <memory>
#include <vector>

#include "base/attributes.h"
#include "base/limits.h"
#include "base/memory.h"
#include "program/view.h"

namespace ort_recurrent::program {

class Lowering;
struct Instruction;

struct Opcode {
  const char* name;
  size_t least_operands, most_operands;
  void (*lower)(Lowering&);
  bool may_omit_operands = false;
  // Packs the instruction's constants and drops the operands that it has consumed; or null.
  void (*load)(Instruction&, const Attributes& own, std::span<const Tensor> constants) = nullptr;
  // Returns whether an operand is needed, if the first operand may rule others out; or null.
  bool (*needs)(Lowering&, size_t operand) = nullptr;
};

// The entries at the two ends of an axis that nothing reads.
struct UnreadEdges {
  int64_t axis = 0, front = 0, back = 0;
};

struct Instruction {
  std::string name;
  Opcode opcode;
  Ints operands;  // registers; -1 for one that is left out
  Ints integers;
  float alpha, beta;
  size_t first_result;  // a register
  size_t results = 1;
  std::shared_ptr<const void> packed{};  // what `load` made, for `lower`
  // Of a MatMul: its second operand comes from a Transpose, as the keys of an attention are.
  bool has_transposed_factor = false;
  // Of a MatMul: the Linear whose result is its second operand, rearranged, and has no other use.
  const Instruction* projection = nullptr;
  // Of a Concat: it is an output, which a MatMul reads too, so it is joined once and for both.
  bool is_attended_cache = false;
  UnreadEdges unread{};  // of its result
};

// Bools, float16 and 8-bit quantised values are held as floats.
constexpr DataType StorageOf(DataType type) {
  return type == DataType::kInt32 || type == DataType::kInt64 ? DataType::kInt64
                                                              : DataType::kFloat32;
}

// Returns whether programs can take, give and cast to this type.
constexpr bool IsProgramType(DataType type) {
  return type == DataType::kFloat32 || type == DataType::kInt32 || type == DataType::kInt64 ||
         type == DataType::kBool || type == DataType::kFloat16 || type == DataType::kInt8 ||
         type == DataType::kUint8;
}

struct InputPort {
  DataType type = DataType::kFloat32;  // of its register
  bool is_keyed = false;
  bool is_constant = false;
  // A small constant is copied, to where kernels may read past its end.
  Tensor kept{};
  Ints kept_dims{};
  Buffer kept_values{};
  // Otherwise, if it is read at all, its place among the run-time inputs.
  size_t place = 0;
};

struct SlicedInput {
  size_t input;
  int64_t axis, start, end, stride, part_size;
  bool keeps_axis;
};

struct BackEdge {
  size_t input;
  size_t source;
};

struct OutputPort {
  enum Kind : uint8_t { kUnset, kConcatenated, kLast, kState } kind = kUnset;
  size_t source;  // a register; for kState, a back edge
  int64_t axis;
  bool reversed;
  bool adds_axis;
  DataType type = DataType::kFloat32;
  Ints empty_shape = {0};
};

// Register i is input i as the body sees it. Each instruction's results take the next numbers.
struct Program {
  // `constants` has an entry for each input: its value if that never changes, or else absent.
  Program(const Attributes& attributes, std::span<const Tensor> constants, size_t output_count);

  // The registers that its ports and its exit read.
  std::vector<size_t> Results() const;

  std::vector<InputPort> inputs;
  std::vector<size_t> run_time_inputs;  // those that each call must bring
  int64_t max_steps = INT32_MAX;
  std::optional<size_t> step_count;      // an input
  std::optional<size_t> continue_while;  // a register
  std::vector<SlicedInput> sliced;
  std::vector<BackEdge> back_edges;
  std::vector<OutputPort> outputs;
  std::vector<Instruction> instructions;
  size_t register_count;
  size_t packed_bytes = 0;           // of the constants that its instructions have packed
  std::vector<ImageLayout> layouts;  // by register
  bool tests_first_step = false;     // it has a FirstStep instruction
};

}  // namespace ort_recurrent::program
