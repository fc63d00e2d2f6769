"""Operations on each element, whose operands broadcast."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import onnx_ir as ir

from ort_recurrent.compiler.graph.fact import Shape
from ort_recurrent.compiler.graph.geometry import broadcast
from ort_recurrent.compiler.program.registers import (
    BOOL,
    FLOAT,
    INT64,
    KeepsShape,
    Operands,
    Operation,
    register_type,
    shape_of,
)

# These give booleans. A lowering can instead tell `Builder.elementwise` the type.
_PREDICATES = {
    *("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"),
    *("And", "Or", "Xor", "Not", "IsNaN", "IsNonzero"),
}


@dataclass(frozen=True)
class Elementwise(Operation):
    """An element-wise function. Any instruction that no other class names is read as one."""

    function: str
    alpha: float = 0.0
    beta: float = 0.0
    parameters: tuple[int, ...] = ()

    @property
    def can_fail(self) -> bool:
        return self.function in ("Div", "FloorDiv", "FMod", "Mod")  # of integers, by zero

    def integers(self) -> list[int]:
        return list(self.parameters)

    def floats(self) -> tuple[float, float]:
        return self.alpha, self.beta

    @classmethod
    def decode(cls, name: str, integers: Sequence[int], alpha: float, beta: float) -> Self:
        return cls(name, alpha, beta, tuple(integers))

    def result_type(self, operands: Operands) -> ir.DataType:
        if self.function in _PREDICATES:
            return BOOL
        is_choice = self.function == "Where"
        types = {register.type for register in operands[is_choice:] if register}
        if is_choice and types == {BOOL}:
            return BOOL
        return INT64 if types == {INT64} else FLOAT

    def result_shape(self, operands: Operands) -> Shape:
        return broadcast(*(shape_of(register) for register in operands if register))


@dataclass(frozen=True)
class Cast(KeepsShape):
    to: int  # an ONNX type; INT32 gives an int64 that has wrapped as int32 does

    def result_type(self, operands: Operands) -> ir.DataType:
        return register_type(ir.DataType(self.to))
