// A TensorIterator's port maps and body, read from its attributes. Everything that does not depend
// on shapes is checked here, at load; the planner checks the rest before any step runs.
// docs/program-format.md describes the attributes.
#pragma once

#include <memory>
#include <vector>

#include "rnn/layer.h"

namespace ort_recurrent::iterator {

inline constexpr size_t kMaxInstructions = 65536;
inline constexpr size_t kMaxRank = 8;

class Lowering;
struct Instruction;

// A constant matrix and its bias, which is padded to whole strips.
struct Dense {
  Matrix<float> matrix;
  std::vector<float> bias;
  size_t columns;
};

struct Opcode {
  const char* name;
  size_t least_operands, most_operands;
  void (*lower)(Lowering&);
  // Packs the instruction's constants and drops the operands that it has consumed; or null.
  void (*load)(Instruction&, const Attributes& own, std::span<const Tensor> constants) = nullptr;
};

struct Instruction {
  std::string name;
  Opcode opcode;
  Ints operands;  // registers; -1 for one that is left out
  Ints integers;
  float alpha, beta;
  size_t results = 1;
  std::unique_ptr<const Dense> dense;
  std::unique_ptr<const Layer> layer;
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
};

// Register i is input i as the body sees it. Each instruction's results take the next numbers.
struct Program {
  // `constants` has an entry for each input: its value if that never changes, or else absent.
  Program(const Attributes& attributes, std::span<const Tensor> constants, size_t output_count);

  size_t input_count;
  int64_t max_steps = INT32_MAX;
  std::vector<SlicedInput> sliced;
  std::vector<BackEdge> back_edges;
  std::vector<OutputPort> outputs;
  std::vector<Instruction> instructions;
  std::vector<size_t> last_reader;  // by register: an instruction, or past them all for a port
  std::vector<bool> is_read;        // by input: false if its only use was to be packed
};

}  // namespace ort_recurrent::iterator
