"""Operations that decide what runs: choices, and a program inside a program."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ort_recurrent.compiler.graph.fact import Shape
from ort_recurrent.compiler.graph.symbols import new_size
from ort_recurrent.compiler.program.ports import Program
from ort_recurrent.compiler.program.registers import (
    BOOL,
    FLOAT,
    Instruction,
    KeepsShape,
    Operands,
    Operation,
    UnknownShape,
    shape_of,
)


@dataclass(frozen=True)
class Choose(Operation):
    can_fail = True  # if it chooses a side whose shapes do not fit

    def result_type(self, operands: Operands) -> ir.DataType:
        types = {register.type for register in operands[1:] if register}
        return types.pop() if len(types) == 1 else FLOAT

    def result_shape(self, operands: Operands) -> Shape:
        first, second = shape_of(operands[1]), shape_of(operands[2])
        if len(first) != len(second):
            raise UnknownShape
        return tuple(a if a == b else new_size() for a, b in zip(first, second, strict=True))


@dataclass(frozen=True)
class FirstStep(Operation):
    """Tests whether this is a call's first step, and its operand says that it starts the loop."""

    def result_type(self, operands: Operands) -> ir.DataType:
        return BOOL

    def result_shape(self, operands: Operands) -> Shape:
        return ()


@dataclass(frozen=True)
class Fail(KeepsShape):
    """Raises an error if it is planned. The operand's own error, if it has one, comes first."""


@dataclass(frozen=True)
class Loop(Operation):
    """Runs an inner program. The operands feed `body.inputs()`, and the results are its outputs."""

    body: Program
    can_fail = True

    @property
    def result_count(self) -> int:
        return len(self.body.outputs)

    def integers(self) -> list[int]:
        return [self.result_count]

    def __repr__(self) -> str:
        """Name the body, since instructions are shared if their operations have the same text."""
        return f"Loop({id(self.body)})"


def nested_instructions(program: Program) -> Iterator[Instruction]:
    """Yield each instruction, and after a Loop those of its body."""
    for instruction in program.instructions:
        yield instruction
        if isinstance(instruction.operation, Loop):
            yield from nested_instructions(instruction.operation.body)


@contextlib.contextmanager
def changing_inner_constants(program: Program) -> Iterator[None]:
    """Let the caller change constants in inner loops, and then update each Loop's operands."""
    loops = [
        (each, loop.body, dict(zip(loop.body.inputs(), each.operands, strict=True)))
        for each in nested_instructions(program)
        if isinstance(loop := each.operation, Loop)
    ]
    yield
    for instruction, body, fed_by in reversed(loops):
        instruction.operands = [fed_by.get(each) or copy.copy(each) for each in body.inputs()]
