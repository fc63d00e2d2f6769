#include "iterator/program.h"

#include "iterator/instructions.h"

namespace ort_recurrent::iterator {
namespace {

// Calls `visit` with each record of a list that holds `width` integers to a record.
template <class Visit>
void ForEachRecord(const Attributes& attributes, const char* name, size_t width, Visit visit) {
  const Ints values = attributes.Get<Ints>(name);
  if (values.size() % width) {
    Fail("attribute ", name, " must hold ", width, " integers for each port, but holds ",
         values.size());
  }
  try {
    for (size_t i = 0; i < values.size(); i += width) visit(&values[i]);
  } catch (const std::invalid_argument& error) {
    Fail("attribute ", name, ": ", error.what());
  }
}

size_t Index(int64_t value, size_t count, const char* what) {
  if (value < 0 || size_t(value) >= count) Fail("there is no ", what, " ", value);
  return size_t(value);
}

bool Flag(int64_t value) {
  if (value != 0 && value != 1) Fail("a flag must be 0 or 1, but is ", value);
  return value == 1;
}

// Splits a list of counts, each followed by that many values, into one list for each instruction.
std::vector<Ints> CountedLists(const Attributes& attributes, const char* name, size_t expected) {
  const Ints values = attributes.Get<Ints>(name);
  std::vector<Ints> lists;
  for (auto next = values.begin(); next != values.end();) {
    const int64_t count = *next++;
    if (count < 0 || count > values.end() - next) Fail("attribute ", name, " has a wrong count");
    lists.emplace_back(next, next + count);
    next += count;
  }
  if (lists.size() != expected) {
    Fail("attribute ", name, " must hold ", expected, " lists, but holds ", lists.size());
  }
  return lists;
}

void CheckOperands(const Instruction& instruction, size_t registers) {
  const Opcode& opcode = instruction.opcode;
  const size_t count = instruction.operands.size();
  if (count < opcode.least_operands || count > opcode.most_operands) {
    Fail("it takes ", opcode.least_operands, " to ", opcode.most_operands, " operands, but has ",
         count);
  }
  for (const int64_t operand : instruction.operands) {
    if (operand != -1 || !opcode.load) Index(operand, registers, "earlier register");
  }
}

// Returns the number of registers.
size_t ReadInstructions(Program& program, const Attributes& attributes,
                        std::span<const Tensor> constants) {
  const Strings names = attributes.Get<Strings>("instructions");
  if (names.size() > kMaxInstructions) {
    Fail("it may have ", kMaxInstructions, " instructions at most, but has ", names.size());
  }
  const std::vector<Ints> operands = CountedLists(attributes, "operands", names.size());
  const std::vector<Ints> integers = CountedLists(attributes, "integers", names.size());
  const Floats floats = attributes.Get<Floats>("floats");
  if (floats.size() != 2 * names.size()) {
    Fail("attribute floats must hold ", 2 * names.size(), " values, but holds ", floats.size());
  }
  size_t registers = program.input_count;
  for (size_t i = 0; i < names.size(); ++i) {
    try {
      Instruction instruction{names[i],      FindOpcode(names[i]), operands[i], integers[i],
                              floats[2 * i], floats[2 * i + 1],    1,           nullptr,
                              nullptr};
      CheckOperands(instruction, registers);
      if (instruction.opcode.load) {
        instruction.opcode.load(instruction, attributes.Within(Join("i", i, "_")), constants);
      }
      registers += instruction.results;
      program.instructions.push_back(std::move(instruction));
    } catch (const std::invalid_argument& error) {
      Fail("instruction ", i, " (", Quoted(names[i]), "): ", error.what());
    }
  }
  return registers;
}

SlicedInput ReadSlicedInput(size_t input, const int64_t* v) {
  const SlicedInput port{input, v[1], v[2], v[3], v[4], v[5], Flag(v[6])};
  for (const int64_t value : {port.start, port.end, port.stride, port.part_size}) {
    if (value > int64_t{kMaxSize} || value < -int64_t{kMaxSize}) Fail(value, " is out of range");
  }
  if (port.stride == 0) Fail("a stride must not be 0");
  if (port.part_size < 1 || (port.part_size > 1 && !port.keeps_axis)) {
    Fail("part_size must be 1, or more if the axis is kept, but is ", port.part_size);
  }
  return port;
}

void ReadOutputs(Program& program, const Attributes& attributes, size_t registers) {
  const auto define = [&](int64_t output, OutputPort port) {
    OutputPort& slot = program.outputs[Index(output, program.outputs.size(), "output")];
    if (slot.kind != OutputPort::kUnset) Fail("output ", output, " has two ports");
    slot = port;
  };
  ForEachRecord(attributes, "concatenated_outputs", 5, [&](const int64_t* v) {
    if (v[3] != 1 && v[3] != -1) Fail("a stride must be 1 or -1, but is ", v[3]);
    define(v[0], {OutputPort::kConcatenated, Index(v[1], registers, "register"), v[2], v[3] < 0,
                  Flag(v[4])});
  });
  ForEachRecord(attributes, "last_outputs", 2, [&](const int64_t* v) {
    define(v[0], {OutputPort::kLast, Index(v[1], registers, "register"), 0, false, false});
  });
  ForEachRecord(attributes, "state_outputs", 2, [&](const int64_t* v) {
    define(v[0], {OutputPort::kState, Index(v[1], program.back_edges.size(), "back edge"), 0, false,
                  false});
  });
  for (size_t i = 0; i < program.outputs.size(); ++i) {
    if (program.outputs[i].kind == OutputPort::kUnset) Fail("output ", i, " has no port");
  }
}

}  // namespace

Program::Program(const Attributes& attributes, std::span<const Tensor> constants,
                 size_t output_count)
    : input_count(constants.size()), outputs(output_count), is_read(input_count) {
  attributes.CheckFormatVersion();
  max_steps = std::min(max_steps, attributes.Get("max_steps", max_steps));
  // An input with a port changes from step to step, even if the tensor is a constant.
  std::vector<Tensor> invariants(constants.begin(), constants.end());
  const auto claim = [&](int64_t value) {
    const size_t input = Index(value, input_count, "input");
    if (is_read[input]) Fail("input ", input, " has two ports");
    is_read[input] = true;
    invariants[input] = {};
    return input;
  };
  ForEachRecord(attributes, "sliced_inputs", 7,
                [&](const int64_t* v) { sliced.push_back(ReadSlicedInput(claim(v[0]), v)); });
  ForEachRecord(attributes, "back_edges", 2,
                [&](const int64_t* v) { back_edges.push_back({claim(v[0]), size_t(v[1])}); });
  const size_t registers = ReadInstructions(*this, attributes, invariants);
  ReadOutputs(*this, attributes, registers);

  last_reader.resize(registers);
  const auto read = [&](size_t source, size_t reader) {
    if (source < input_count) is_read[source] = true;
    last_reader[source] = reader;
  };
  for (size_t i = 0; i < instructions.size(); ++i) {
    for (const int64_t operand : instructions[i].operands) {
      if (operand >= 0) read(size_t(operand), i);
    }
  }
  for (const BackEdge& edge : back_edges) {
    read(Index(int64_t(edge.source), registers, "register, for a back edge, numbered"),
         instructions.size());
  }
  for (const OutputPort& port : outputs) {
    if (port.kind != OutputPort::kState) read(port.source, instructions.size());
  }
}

}  // namespace ort_recurrent::iterator
