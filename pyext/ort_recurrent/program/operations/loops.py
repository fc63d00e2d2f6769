"""A program inside a program."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass

from ort_recurrent.program.instructions import Instruction, Operation
from ort_recurrent.program.ports import Program


@dataclass(frozen=True)
class Loop(Operation):
    """Its operands feed `body.inputs()`, in order, and its results are the body's outputs."""

    body: Program

    @property
    def result_count(self) -> int:
        return len(self.body.outputs)

    @property
    def can_fail(self) -> bool:
        return True

    def integers(self) -> list[int]:
        return [self.result_count]

    def __repr__(self) -> str:
        """Operations are taken to be equal if their texts are."""
        return f"Loop({id(self.body)})"


def nested_instructions(program: Program) -> Iterator[Instruction]:
    """Yield each instruction, and after a Loop those of its body."""
    for instruction in program.instructions:
        yield instruction
        if isinstance(instruction.operation, Loop):
            yield from nested_instructions(instruction.operation.body)


@contextlib.contextmanager
def changing_inner_constants(program: Program) -> Iterator[None]:
    """Afterwards, give each Loop the operands for the constants that its body then reads."""
    loops = [
        (each, loop.body, dict(zip(loop.body.inputs(), each.operands, strict=True)))
        for each in nested_instructions(program)
        if isinstance(loop := each.operation, Loop)
    ]
    yield
    for instruction, body, fed_by in reversed(loops):
        instruction.operands = [fed_by.get(each) or copy.copy(each) for each in body.inputs()]
