"""Registers, and the instructions that read and define them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler.graph.fact import Array, Shape

# What feeds an input. A function is called only if the finished program still reads the input.
Source: TypeAlias = ir.Value | Array | Callable[[], ir.Value | Array]

FLOAT, INT64, BOOL = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL
# Tensors of these types are held in float32 registers.
HALF, LEVELS = ir.DataType.FLOAT16, (ir.DataType.INT8, ir.DataType.UINT8)
TENSOR_TYPES = (FLOAT, BOOL, ir.DataType.INT32, INT64, HALF, *LEVELS)


def register_type(tensor_type: ir.DataType) -> ir.DataType:
    """Return the type of the register that holds a tensor. Weights of any type count as floats."""
    if tensor_type in (ir.DataType.INT32, INT64):
        return INT64
    return BOOL if tensor_type == BOOL else FLOAT


def as_held(array: Array) -> Array:
    """Return a constant in the type of its register."""
    return array.astype(register_type(ir.DataType.from_numpy(array.dtype)).numpy(), copy=False)


@dataclass(eq=False)
class Register:
    """An input, which has a source, or else the result of an instruction."""

    type: ir.DataType
    # Holds in every step of any run that does not fail. None if even the rank is unknown.
    shape: Shape | None
    constant: Array | None = dataclasses.field(default=None, repr=False)
    source: Source | None = dataclasses.field(default=None, repr=False)
    instruction: Instruction | None = dataclasses.field(default=None, repr=False)

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def fixed_shape(self) -> tuple[int, ...] | None:
        """The shape, if every size is a number."""
        sizes = tuple(size for size in self.shape or () if isinstance(size, int))
        return sizes if len(sizes) == self.rank else None

    @property
    def float_constant(self) -> Array | None:
        """The constant, if it is float32 and not a smaller form of weights."""
        is_float = self.constant is not None and self.constant.dtype == np.float32
        return self.constant if is_float else None

    @property
    def operation(self) -> Operation | None:
        return self.instruction.operation if self.instruction else None


Operands: TypeAlias = Sequence[Register | None]


class UnknownShape(ValueError):
    """A rule needs the shape of an operand whose rank is not known, or that is left out."""


def shape_of(register: Register | None) -> Shape:
    if register is None or register.shape is None:
        raise UnknownShape
    return register.shape


@dataclass(frozen=True)
class Operation:
    """What an instruction does. Each subclass names its integers and derives its result.

    Unless a subclass says otherwise, its integers are its fields, and its result has the first
    operand's type. Its name is its class's, or its field `function` if it serves several.
    """

    @property
    def name(self) -> str:
        return getattr(self, "function", type(self).__name__)

    @property
    def result_count(self) -> int:
        return 1

    @property
    def can_fail(self) -> bool:
        """Whether some values of its operands are an error, as an index out of range is."""
        return False

    def integers(self) -> list[int]:
        return _flatten(dataclasses.astuple(self))

    def floats(self) -> tuple[float, float]:
        return 0.0, 0.0

    @classmethod
    def decode(cls, name: str, integers: Sequence[int], alpha: float, beta: float) -> Self:
        return cls(*integers)

    def for_rank(self, rank: int) -> Self:
        """Return the same operation with axes counted from the front of the first operand."""
        return self

    def result_type(self, operands: Operands) -> ir.DataType:
        return operands[0].type if operands[0] else FLOAT

    def result_shape(self, operands: Operands) -> Shape:
        """Return the shape, or raise Declined, ValueError, IndexError or ZeroDivisionError."""
        raise UnknownShape


@dataclass(frozen=True)
class KeepsShape(Operation):
    def result_shape(self, operands: Operands) -> Shape:
        return shape_of(operands[0])


def from_front(axis: int, rank: int) -> int:
    """Count an axis from the front. One that is out of range stays so, for the executor."""
    return axis + rank if -rank <= axis < 0 else axis


def _flatten(values: Sequence[Any]) -> list[int]:
    flat = []
    for value in values:
        flat += _flatten(value) if isinstance(value, tuple) else [int(value)]
    return flat


@dataclass(eq=False)
class Instruction:
    operation: Operation
    operands: list[Register | None]  # None leaves out an optional one
    results: list[Register] = dataclasses.field(default_factory=list)
    # The innermost branch of an If that it comes from. That is not stored.
    branch: ir.Graph | None = dataclasses.field(default=None, repr=False)
    # The labels of the model's nodes that it computes, for `bench`. These are not stored either.
    origins: tuple[str, ...] = dataclasses.field(default=(), repr=False)

    @property
    def result(self) -> Register:
        return self.results[0]

    @property
    def reads(self) -> list[Register]:
        """The operands that are not left out."""
        return [register for register in self.operands if register is not None]

    def optional(self, index: int) -> Register | None:
        return self.operands[index] if index < len(self.operands) else None

    def replace_operands(self, replacements: dict[Register, Register]) -> None:
        self.operands = [each and replacements.get(each, each) for each in self.operands]
