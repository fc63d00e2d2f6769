"""A program as text for people. Whatever a model supplies is quoted, with its controls escaped."""

import dataclasses
from enum import Enum
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler.graph.symbols import Int, Quotient, ordered_terms
from ort_recurrent.compiler.program.instructions.control import Loop
from ort_recurrent.compiler.program.instructions.layers import Recurrent
from ort_recurrent.compiler.program.instructions.resizing import NUMBER, VALUES, Resizing
from ort_recurrent.compiler.program.ports import (
    ConcatenatedOutput,
    Output,
    Program,
    SlicedInput,
    StateOutput,
)
from ort_recurrent.compiler.program.registers import Instruction, Register

_MOST_ELEMENTS_SHOWN = 8


def program_text(program: Program) -> str:
    """Return a line for each input, instruction and output. Free sizes are n0, n1 and so on."""
    return "\n".join(_Printer(program).lines())


def _word(text: str) -> str:
    return text if text.isascii() and text.isidentifier() else repr(text)


def _type_name(kind: ir.DataType) -> str:
    return kind.numpy().name


def _setting(value: Any) -> str:
    if isinstance(value, Enum):
        return value.name.lower()
    if isinstance(value, float):
        return f"{value:.7g}"
    if hasattr(value, "_asdict"):
        return "(" + ", ".join(f"{name}={each}" for name, each in value._asdict().items()) + ")"
    if isinstance(value, tuple):
        return "[" + ", ".join(map(_setting, value)) + "]"
    return repr(value)


def _walk(port: SlicedInput) -> str:
    text = f"sliced along axis {port.axis}"
    if (port.start, port.end, port.stride) != (0, -1, 1):
        text += f" from {port.start} to {port.end} by {port.stride}"
    return text + (f" in parts of {port.part_size}" if port.keeps_axis else "")


class _Printer:
    def __init__(self, program: Program) -> None:
        self.program, self.numbers = program, program.numbers()
        self.symbols: dict[int, str] = {}

    def lines(self) -> list[str]:
        program = self.program
        notes = {port.register: _walk(port) for port in program.sliced_inputs}
        notes |= {edge.state: f"then {self._name(edge.next)}" for edge in program.back_edges}
        notes |= dict.fromkeys(program.keyed_inputs, "keyed")
        if program.step_count is not None:
            notes[program.step_count] = "counts the steps"
        lines = []
        for register in program.inputs():
            note = f", {notes[register]}" if register in notes else ""
            lines.append(f"{self._typed(register)} = {self._origin(register)}{note}")
        for instruction in program.instructions:
            lines.append(self._instruction(instruction))
            if isinstance(instruction.operation, Loop):
                lines += [f"    {line}" for line in _Printer(instruction.operation.body).lines()]
        if program.continue_while is not None:
            lines.append(f"continue while {self._name(program.continue_while)}")
        lines += [f"output {i}: {self._output(port)}" for i, port in enumerate(program.outputs)]
        if program.max_steps is not None:
            lines.append(f"at most {program.max_steps!r} steps")
        return lines

    def _name(self, register: Register | None) -> str:
        return "_" if register is None else f"r{self.numbers[register]}"

    def _typed(self, register: Register) -> str:
        sizes = "..." if register.shape is None else ", ".join(map(self._size, register.shape))
        return f"{self._name(register)}: {_type_name(register.type)}[{sizes}]"

    def _size(self, size: Int) -> str:
        terms = []
        for monomial, number in reversed(ordered_terms(size)):
            factors = [str(number)] if number != 1 or not monomial else []
            terms.append("*".join(factors + [self._factor(factor) for factor in monomial]))
        return " + ".join(terms).replace("+ -", "- ")

    def _factor(self, factor: int | Quotient) -> str:
        if isinstance(factor, Quotient):
            return f"floor(({self._size(factor.dividend)}) / {factor.divisor})"
        return self.symbols.setdefault(factor, f"n{len(self.symbols)}")

    def _origin(self, register: Register) -> str:
        constant = register.constant
        if constant is None:
            source = register.source
            name = source.name if isinstance(source, ir.Value) else None
            return "input" if name is None else f"input {name!r}"
        if constant.size <= _MOST_ELEMENTS_SHOWN:
            return f"constant {_setting(tuple(np.ravel(constant).tolist()))}"
        is_converted = constant.dtype != register.type.numpy()
        return f"constant of {constant.dtype.name}" if is_converted else "constant"

    def _instruction(self, instruction: Instruction) -> str:
        results = ", ".join(map(self._typed, instruction.results))
        arguments = [*map(self._name, instruction.operands), *self._settings(instruction)]
        return f"{results} = {_word(instruction.operation.name)}({', '.join(arguments)})"

    def _settings(self, instruction: Instruction) -> list[str]:
        operation = instruction.operation
        if isinstance(operation, Loop):
            return []
        if isinstance(operation, Recurrent):
            return [f"{_word(name)}={_setting(value)}" for name, value in operation.attributes]
        if isinstance(operation, Resizing):
            return [f"sizes=[{', '.join(_size_source(*pair) for pair in operation.sizes)}]"]
        return [
            f"{field.name}={_setting(value)}"
            for field in dataclasses.fields(operation)
            if (value := getattr(operation, field.name)) not in (field.default, operation.name)
        ]

    def _output(self, port: Output) -> str:
        text = self._name(port.register)
        if isinstance(port, ConcatenatedOutput):
            text += f" of every step, along {'new ' if port.adds_axis else ''}axis {port.axis}"
            text += ", backwards" if port.stride < 0 else ""
        elif isinstance(port, StateOutput):
            text += " after the last step"
        elif self.program.is_loop:
            text += " of the last step"
        if port.tensor_type != port.register.type:
            text += f", as {_type_name(port.tensor_type)}"
        return text


def _size_source(first: int, second: int) -> str:
    if first >= 0:
        return f"axis {second} of operand {first}"
    if first == NUMBER:
        return str(second)
    return f"values of operand {second}" + ("" if first == VALUES else " (0 copies)")
