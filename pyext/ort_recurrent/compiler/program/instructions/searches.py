"""Operations that walk along one axis, or pick from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import onnx_ir as ir

from ort_recurrent.compiler.graph.fact import Shape
from ort_recurrent.compiler.graph.geometry import with_size
from ort_recurrent.compiler.program.instructions.moves import AlongAxis
from ort_recurrent.compiler.program.registers import INT64, KeepsShape, Operands, shape_of


@dataclass(frozen=True)
class Search(AlongAxis):
    function: str  # ArgMax or ArgMin
    keepdims: bool = True
    select_last_index: bool = False

    def integers(self) -> list[int]:
        return [self.axis, int(self.keepdims), int(self.select_last_index)]

    @classmethod
    def decode(cls, name: str, integers: Sequence[int], alpha: float, beta: float) -> Self:
        axis, keepdims, select_last_index = integers
        return cls(axis, name, bool(keepdims), bool(select_last_index))

    def result_type(self, operands: Operands) -> ir.DataType:
        return INT64

    def result_shape(self, operands: Operands) -> Shape:
        return with_size(shape_of(operands[0]), self.axis, *[1] * self.keepdims)


@dataclass(frozen=True)
class CumSum(AlongAxis, KeepsShape):
    """The running sum along an axis."""


@dataclass(frozen=True)
class GatherElements(AlongAxis):
    can_fail = True

    def result_shape(self, operands: Operands) -> Shape:
        return shape_of(operands[1])


@dataclass(frozen=True)
class Put(AlongAxis, KeepsShape):
    """A copy of the first operand, with one entry replaced."""

    can_fail = True


@dataclass(frozen=True)
class Scatter(KeepsShape):
    """A copy of the first operand, with the entries that the indices list replaced by updates."""

    can_fail = True
