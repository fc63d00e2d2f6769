#include "program/program.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "base/mapped_pages.h"
#include "program/attention.h"
#include "program/instructions/lowering.h"
#include "program/layouts.h"
#include "program/unread_edges.h"

namespace ort_recurrent::program {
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

// Splits a list of counts, each followed by that many values, into one list for each.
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
  for (size_t i = 0; i < count; ++i) {
    // No instruction can do without its first.
    const bool is_omitted = i > 0 && opcode.may_omit_operands && instruction.operands[i] == -1;
    if (!is_omitted) Index(instruction.operands[i], registers, "earlier register");
  }
}

// Of the operands that it was `given`, an instruction has packed those that it no longer lists.
void NotePacked(Dims given, const Instruction& instruction, std::span<const Tensor> constants,
                std::set<int64_t>& all) {
  std::set<int64_t> packed(given.begin(), given.end());
  for (const int64_t operand : instruction.operands) packed.erase(operand);
  for (const int64_t operand : packed) {
    if (size_t(operand) >= constants.size() || !constants[size_t(operand)]) continue;
    UnloadFilePages(constants[size_t(operand)]);
    all.insert(operand);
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
  size_t registers = program.inputs.size();
  std::set<int64_t> packed;
  for (size_t i = 0; i < names.size(); ++i) {
    try {
      Instruction instruction{names[i],      FindOpcode(names[i]), operands[i], integers[i],
                              floats[2 * i], floats[2 * i + 1],    registers};
      CheckOperands(instruction, registers);
      if (instruction.opcode.load) {
        instruction.opcode.load(instruction, attributes.Within(Join("i", i, "_")), constants);
        NotePacked(operands[i], instruction, constants, packed);
      }
      registers += instruction.results;
      program.tests_first_step |= instruction.name == "FirstStep";
      program.instructions.push_back(std::move(instruction));
    } catch (const std::invalid_argument& error) {
      Fail("instruction ", i, " (", Quoted(names[i]), "): ", error.what());
    }
  }
  for (const int64_t input : packed) {
    const Tensor& constant = constants[size_t(input)];
    program.packed_bytes += size_t(CountOf(constant.dims)) * SizeOf(constant.type);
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

template <class Port>
void ReadTypes(std::vector<Port>& ports, const Attributes& attributes, const char* name) {
  const std::optional<Ints> types = attributes.Find<Ints>(name);
  if (!types) return;
  if (types->size() != ports.size()) {
    Fail("attribute ", name, " must hold ", ports.size(), " types, but holds ", types->size());
  }
  for (size_t i = 0; i < ports.size(); ++i) {
    const int64_t type = (*types)[i];
    if (type < 0 || type > INT32_MAX)
      Fail("attribute ", name, " holds ", type, ", which is no type");
    ports[i].type = DataType(type);
  }
}

void ReadOutputForms(Program& program, const Attributes& attributes) {
  ReadTypes(program.outputs, attributes, "output_types");
  for (const OutputPort& port : program.outputs) {
    if (!IsProgramType(port.type)) Fail("an output cannot be ", ToString(port.type));
  }
  if (!attributes.Has("empty_shapes")) return;
  const std::vector<Ints> shapes = CountedLists(attributes, "empty_shapes", program.outputs.size());
  for (size_t i = 0; i < shapes.size(); ++i) {
    if (program.outputs[i].kind != OutputPort::kConcatenated) continue;
    if (CountOf(shapes[i]) != 0) Fail("attribute empty_shapes holds ", ToString(shapes[i]));
    program.outputs[i].empty_shape = shapes[i];
  }
}

void ReadExit(Program& program, const Attributes& attributes) {
  const std::optional<int64_t> condition = attributes.Find<int64_t>("continue_while");
  if (!condition) return;
  program.continue_while =
      Index(*condition, program.register_count, "register, for continue_while, numbered");
  for (const OutputPort& port : program.outputs) {
    if (port.kind == OutputPort::kConcatenated && (port.axis != 0 || port.reversed)) {
      Fail("with continue_while, outputs must be concatenated forwards, on axis 0");
    }
  }
}

std::vector<bool> ReadRegisters(const Program& program) {
  std::vector<bool> is_read(program.register_count);
  for (const Instruction& instruction : program.instructions) {
    for (const int64_t operand : instruction.operands) {
      if (operand >= 0) is_read[size_t(operand)] = true;
    }
  }
  if (program.step_count) is_read[*program.step_count] = true;
  for (const SlicedInput& port : program.sliced) is_read[port.input] = true;
  for (const BackEdge& edge : program.back_edges) is_read[edge.input] = true;
  for (const size_t result : program.Results()) is_read[result] = true;
  return is_read;
}

bool TakesEachFirstEntry(const SlicedInput& port) {
  return port.axis == 0 && port.start == 0 && port.end == -1 && port.stride == 1 &&
         port.part_size == 1 && !port.keeps_axis;
}

void Keep(InputPort& input, const Tensor& constant) {
  const size_t bytes = size_t(CountOf(constant.dims)) * SizeOf(constant.type);
  input.kept_dims.assign(constant.dims.begin(), constant.dims.end());
  input.kept_values = Buffer(bytes + kernels::kMaxVectorBytes);
  std::memset(input.kept_values.data() + bytes, 0, kernels::kMaxVectorBytes);
  if (bytes) std::memcpy(input.kept_values.data(), constant.data, bytes);
  input.kept = {constant.type, input.kept_values.data(), input.kept_dims};
}

}  // namespace

Program::Program(const Attributes& attributes, std::span<const Tensor> constants,
                 size_t output_count)
    : inputs(constants.size()), outputs(output_count) {
  attributes.CheckFormatVersion();
  if (attributes.Has("step_count")) max_steps = INT64_MAX;  // an exit may come long before
  max_steps = std::min(max_steps, attributes.Get("max_steps", max_steps));
  // An input with a port changes from step to step, even if the tensor is a constant.
  std::vector<Tensor> invariants(constants.begin(), constants.end());
  std::vector<bool> has_port(inputs.size());
  const auto claim = [&](int64_t value) {
    const size_t input = Index(value, inputs.size(), "input");
    if (has_port[input]) Fail("input ", input, " has two ports");
    has_port[input] = true;
    invariants[input] = {};
    return input;
  };
  ForEachRecord(attributes, "sliced_inputs", 7,
                [&](const int64_t* v) { sliced.push_back(ReadSlicedInput(claim(v[0]), v)); });
  ForEachRecord(attributes, "back_edges", 2,
                [&](const int64_t* v) { back_edges.push_back({claim(v[0]), size_t(v[1])}); });
  ForEachRecord(attributes, "keyed_inputs", 1, [&](const int64_t* v) {
    const auto port = std::ranges::find(sliced, size_t(v[0]), &SlicedInput::input);
    if (port != sliced.end() && !TakesEachFirstEntry(*port)) {
      Fail("keyed input ", v[0], " may be sliced only into the entries of axis 0, in order");
    }
    inputs[port == sliced.end() ? claim(v[0]) : port->input].is_keyed = true;
  });
  if (const auto input = attributes.Find<int64_t>("step_count")) {
    if (!sliced.empty()) Fail("it must not have both step_count and sliced_inputs");
    step_count = claim(*input);
  }
  ReadTypes(inputs, attributes, "input_types");
  register_count = ReadInstructions(*this, attributes, invariants);
  ReadOutputs(*this, attributes, register_count);
  ReadOutputForms(*this, attributes);
  ReadExit(*this, attributes);
  for (const BackEdge& edge : back_edges) {
    Index(int64_t(edge.source), register_count, "register, for a back edge, numbered");
  }

  const std::vector<bool> is_read = ReadRegisters(*this);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!is_read[i]) continue;
    if (!IsProgramType(inputs[i].type))
      Fail("the register of input ", i, " cannot be ", ToString(inputs[i].type));
    inputs[i].is_constant = IsProgramType(invariants[i].type);
    if (inputs[i].is_constant && CountOf(invariants[i].dims) <= kMaxKnownCount) {
      Keep(inputs[i], invariants[i]);
    } else {
      inputs[i].place = run_time_inputs.size();
      run_time_inputs.push_back(i);
    }
  }
  layouts = ChooseLayouts(*this);
  MarkAttention(*this);
  MarkUnreadEdges(*this);
}

std::vector<size_t> Program::Results() const {
  std::vector<size_t> registers;
  for (const BackEdge& edge : back_edges) registers.push_back(edge.source);
  for (const OutputPort& port : outputs) {
    if (port.kind != OutputPort::kState) registers.push_back(port.source);
  }
  if (continue_while) registers.push_back(*continue_while);
  return registers;
}

}  // namespace ort_recurrent::program
