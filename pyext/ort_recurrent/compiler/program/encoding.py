"""Writing a program as the inputs and attributes of a TensorIterator node."""

from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir as ir

from ort_recurrent.base.signatures import FORMAT_VERSION
from ort_recurrent.compiler.graph.fact import Array
from ort_recurrent.compiler.program.instructions.control import Loop
from ort_recurrent.compiler.program.instructions.layers import Recurrent
from ort_recurrent.compiler.program.ports import ConcatenatedOutput, Program, StateOutput
from ort_recurrent.compiler.program.registers import FLOAT, Operation, Register

Numbers = dict[Register, int]


def op_type(program: Program) -> str:
    """Return the node's op. ORT takes every output of a plain TensorIterator to be float32."""
    is_plain = all(output.tensor_type == FLOAT for output in program.outputs)
    return "TensorIterator" if is_plain else "TypedTensorIterator"


def encode(program: Program) -> tuple[list[ir.Value | Array], dict[str, Any]]:
    """Return the inputs and attributes of a node of `op_type`, with the program's outputs."""
    return [_fed_by(register) for register in program.inputs()], _attributes(program)


def _attributes(program: Program) -> dict[str, Any]:
    inputs, numbers = program.inputs(), program.numbers()
    attributes = {
        "format_version": FORMAT_VERSION,
        "input_types": _types([register.type for register in inputs]),
        "output_types": _types([output.tensor_type for output in program.outputs]),
        **_input_ports(program, numbers),
        **_output_ports(program, numbers),
        **_instructions(program, numbers),
    }
    if program.max_steps is not None:
        attributes["max_steps"] = program.max_steps
    if program.step_count is not None:
        attributes["step_count"] = numbers[program.step_count]
    if program.continue_while is not None:
        attributes["continue_while"] = numbers[program.continue_while]
    return {name: value for name, value in attributes.items() if value != []}


def _fed_by(register: Register) -> ir.Value | Array:
    assert register.source is not None
    return register.source() if callable(register.source) else register.source


def _types(types: list[ir.DataType]) -> list[int]:
    return [] if set(types) == {FLOAT} else [int(each) for each in types]


def _joined(records: Iterable[Sequence[int]]) -> list[int]:
    return [int(number) for record in records for number in record]


def _counted(records: Iterable[Sequence[int]]) -> list[int]:
    return _joined((len(record), *record) for record in records)


def _input_ports(program: Program, numbers: Numbers) -> dict[str, Any]:
    return {
        "sliced_inputs": _joined(
            (numbers[p.register], p.axis, p.start, p.end, p.stride, p.part_size, p.keeps_axis)
            for p in program.sliced_inputs
        ),
        "back_edges": _joined((numbers[e.state], numbers[e.next]) for e in program.back_edges),
        "keyed_inputs": [numbers[each] for each in program.keyed_inputs if each in numbers],
    }


def _output_ports(program: Program, numbers: Numbers) -> dict[str, Any]:
    states = [edge.state for edge in program.back_edges]
    concatenated, final, last = [], [], []
    empty_shapes = {}
    for index, port in enumerate(program.outputs):
        number = numbers[port.register]
        if isinstance(port, ConcatenatedOutput):
            concatenated.append((index, number, port.axis, port.stride, port.adds_axis))
            if port.empty_shape is not None:
                empty_shapes[index] = port.empty_shape
        elif isinstance(port, StateOutput):
            final.append((index, states.index(port.register)))
        else:
            last.append((index, number))
    every_shape = [empty_shapes.get(index, (0,)) for index in range(len(program.outputs))]
    return {
        "concatenated_outputs": _joined(concatenated),
        "state_outputs": _joined(final),
        "last_outputs": _joined(last),
        "empty_shapes": _counted(every_shape) if empty_shapes else [],
    }


def _instructions(program: Program, numbers: Numbers) -> dict[str, Any]:
    operations = [instruction.operation for instruction in program.instructions]
    attributes: dict[str, Any] = {
        "instructions": [operation.name for operation in operations],
        "operands": _counted(
            [-1 if operand is None else numbers[operand] for operand in instruction.operands]
            for instruction in program.instructions
        ),
        "integers": _counted(operation.integers() for operation in operations),
        "floats": [float(value) for operation in operations for value in operation.floats()],
    }
    for index, operation in enumerate(operations):
        for name, value in _own_attributes(operation).items():
            attributes[f"i{index}_{name}"] = list(value) if isinstance(value, tuple) else value
    return attributes


def _own_attributes(operation: Operation) -> dict[str, Any]:
    if isinstance(operation, Loop):
        return _attributes(operation.body)
    return dict(operation.attributes) if isinstance(operation, Recurrent) else {}
