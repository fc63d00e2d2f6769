"""Reductions, matrix products and the recurrent ops."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import onnx_ir as ir

from ort_recurrent.compiler.graph.fact import Shape
from ort_recurrent.compiler.graph.geometry import broadcast, reduced_shape
from ort_recurrent.compiler.program.instructions.moves import OverAxes
from ort_recurrent.compiler.program.registers import (
    FLOAT,
    INT64,
    KeepsShape,
    Operands,
    Operation,
    shape_of,
)


@dataclass(frozen=True)
class Reduce(OverAxes):
    function: str  # the instruction's name, such as ReduceSum
    keepdims: bool = True

    def integers(self) -> list[int]:
        return [int(self.keepdims), *self.axes]

    @classmethod
    def decode(cls, name: str, integers: Sequence[int], alpha: float, beta: float) -> Self:
        return cls(tuple(integers[1:]), name, bool(integers[0]))

    def result_type(self, operands: Operands) -> ir.DataType:
        return INT64 if super().result_type(operands) == INT64 else FLOAT

    def result_shape(self, operands: Operands) -> Shape:
        shape = shape_of(operands[0])
        self.check_axes(len(shape))
        return reduced_shape(shape, self.axes, self.keepdims)


@dataclass(frozen=True)
class FloatOperation(Operation):
    def result_type(self, operands: Operands) -> ir.DataType:
        return FLOAT


@dataclass(frozen=True)
class LayerNorm(OverAxes, KeepsShape, FloatOperation):
    epsilon: float

    def integers(self) -> list[int]:
        return list(self.axes)

    def floats(self) -> tuple[float, float]:
        return self.epsilon, 0.0

    @classmethod
    def decode(cls, name: str, integers: Sequence[int], alpha: float, beta: float) -> Self:
        return cls(tuple(integers), alpha)


@dataclass(frozen=True)
class Softmax(OverAxes, KeepsShape, FloatOperation):
    def integers(self) -> list[int]:
        return list(self.axes)


@dataclass(frozen=True)
class LogSoftmax(Softmax):
    pass


@dataclass(frozen=True)
class MatMul(FloatOperation):
    def result_shape(self, operands: Operands) -> Shape:
        a, b = shape_of(operands[0]), shape_of(operands[1])
        columns = b[-1:] if len(b) > 1 else ()
        return (*broadcast(a[:-2], b[:-2]), *a[-2:-1], *columns)


@dataclass(frozen=True)
class Linear(FloatOperation):
    """x @ weights.T + bias."""

    def result_shape(self, operands: Operands) -> Shape:
        return (*shape_of(operands[0])[:-1], shape_of(operands[1])[0])


@dataclass(frozen=True)
class IntegerLinear(FloatOperation):
    """The exact x @ weights.T of whole numbers. With int8 weights, x must lie from 0 to 255."""

    def result_shape(self, operands: Operands) -> Shape:
        return Linear().result_shape(operands)


@dataclass(frozen=True)
class QuantizedLinear(FloatOperation):
    """Round x by a scale and a zero point, and multiply it exactly by weights of int8.

    The operands are those four, and optionally the weights' zero points, their scales and a bias.
    """

    SCALES: ClassVar[int] = 5
    BIAS: ClassVar[int] = 6

    def result_shape(self, operands: Operands) -> Shape:
        return Linear().result_shape([operands[0], operands[3]])


@dataclass(frozen=True)
class Recurrent(FloatOperation):
    """A sequence or cell op. Its shapes depend on its layouts, so its lowering declares them."""

    op: str
    attributes: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def of(cls, op: str, attributes: dict[str, Any]) -> Self:
        frozen = {k: tuple(v) if isinstance(v, list) else v for k, v in attributes.items()}
        return cls(op, tuple(sorted(frozen.items())))

    @property
    def name(self) -> str:
        return self.op

    @property
    def result_count(self) -> int:
        states = 2 if self.op.startswith("LSTM") else 1
        return states + 1 if self.op.endswith("Sequence") else states

    def integers(self) -> list[int]:
        return []


@dataclass(frozen=True)
class LayerWithState(FloatOperation):
    """It gives a result and its next state, whose shapes its lowering declares."""

    @property
    def result_count(self) -> int:
        return 2


@dataclass(frozen=True)
class LinearAttention(LayerWithState):
    """As ONNX's op. Its update rule follows from which of the decay and beta it is given."""

    query_heads: int
    state_heads: int
    scale: float

    def integers(self) -> list[int]:
        return [self.query_heads, self.state_heads]

    def floats(self) -> tuple[float, float]:
        return self.scale, 0.0

    @classmethod
    def decode(cls, name: str, integers: Sequence[int], alpha: float, beta: float) -> Self:
        query_heads, state_heads = integers
        return cls(query_heads, state_heads, alpha)


@dataclass(frozen=True)
class CausalConv(LayerWithState):
    """As ONNX's CausalConvWithState."""

    dilation: int
    has_silu: int


@dataclass(frozen=True)
class RepairProduct(KeepsShape, FloatOperation):
    """An estimate of x @ weights.T, made right for each row of x that is not finite."""


@dataclass(frozen=True)
class RepairFourier(RepairProduct):
    """The same repair, for the Fourier transform of x times a window. Complex numbers are pairs."""

    input_parts: int
    output_parts: int
    is_inverse: int
