"""A program inside a program."""

from dataclasses import dataclass

from ort_recurrent.program.instructions import Operation
from ort_recurrent.program.ports import Program


@dataclass(frozen=True)
class Loop(Operation):
    """Its operands feed `body.inputs()`, in order, and its results are the body's outputs."""

    body: Program

    @property
    def result_count(self) -> int:
        return len(self.body.outputs)

    def integers(self) -> list[int]:
        return [self.result_count]

    def __repr__(self) -> str:
        """Operations are taken to be equal if their texts are."""
        return f"Loop({id(self.body)})"
