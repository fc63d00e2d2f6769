"""Operations that move elements of any type, or that read shapes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple, Self

import onnx_ir as ir

from ort_recurrent.compiler.graph.fact import Shape
from ort_recurrent.compiler.graph.geometry import (
    END,
    Sweep,
    joined_shape,
    reduced_shape,
    slice_indices,
    slice_length,
    unsqueezed_shape,
    with_size,
)
from ort_recurrent.compiler.graph.symbols import new_size
from ort_recurrent.compiler.program.registers import (
    INT64,
    Operands,
    Operation,
    from_front,
    shape_of,
)


def groups_of(integers: Sequence[int], width: int) -> list[tuple[int, ...]]:
    if len(integers) % width:
        raise ValueError(f"{len(integers)} numbers do not make groups of {width}")
    return [tuple(integers[i : i + width]) for i in range(0, len(integers), width)]


@dataclass(frozen=True)
class Move(Operation):
    """An operation that only copies elements, from places that do not depend on the data."""


@dataclass(frozen=True)
class AlongAxis(Operation):
    axis: int

    def for_rank(self, rank: int) -> Self:
        return replace(self, axis=from_front(self.axis, rank))


@dataclass(frozen=True)
class OverAxes(Operation):
    axes: tuple[int, ...]

    @classmethod
    def decode(cls, name: str, integers: Sequence[int], alpha: float, beta: float) -> Self:
        return cls(tuple(integers))

    def for_rank(self, rank: int) -> Self:
        return replace(self, axes=tuple(from_front(axis, rank) for axis in self.axes))

    def check_axes(self, rank: int) -> None:
        if len(set(self.axes) & set(range(rank))) != len(self.axes):
            raise IndexError(self.axes)


@dataclass(frozen=True)
class ShapeOf(Operation):
    name = "Shape"

    def result_type(self, operands: Operands) -> ir.DataType:
        return INT64

    def result_shape(self, operands: Operands) -> Shape:
        return (len(shape_of(operands[0])),)


@dataclass(frozen=True)
class Range(Operation):
    def result_shape(self, operands: Operands) -> Shape:
        return (new_size(),)


@dataclass(frozen=True)
class Slice(AlongAxis, Move):
    start: int
    end: int
    step: int = 1

    def indices(self, size: int) -> range:
        """Return the indices that it picks from an axis of that size, with ONNX's clamping."""
        return slice_indices(size, self.start, self.end, self.step)

    def result_shape(self, operands: Operands) -> Shape:
        shape = shape_of(operands[0])
        if any(operands[1:]):  # the bounds are not fixed
            return with_size(shape, self.axis, new_size())
        size = slice_length(shape[self.axis], self.start, self.end, self.step)
        if size is None and (self.start, self.end) == (0, END) and self.step > 0:
            size = Sweep(self.step).positions(shape[self.axis], 1)
        return with_size(shape, self.axis, new_size() if size is None else size)


@dataclass(frozen=True)
class Transpose(OverAxes, Move):
    def result_shape(self, operands: Operands) -> Shape:
        shape = shape_of(operands[0])
        if sorted(self.axes) != list(range(len(shape))):
            raise IndexError(self.axes)
        return tuple(shape[axis] for axis in self.axes)


@dataclass(frozen=True)
class Squeeze(OverAxes, Move):
    def result_shape(self, operands: Operands) -> Shape:
        shape = shape_of(operands[0])
        self.check_axes(len(shape))
        return reduced_shape(shape, self.axes)


@dataclass(frozen=True)
class Unsqueeze(OverAxes, Move):
    def for_rank(self, rank: int) -> Self:
        return super().for_rank(rank + len(self.axes))

    def result_shape(self, operands: Operands) -> Shape:
        shape = shape_of(operands[0])
        self.check_axes(len(shape) + len(self.axes))
        return unsqueezed_shape(shape, self.axes)


@dataclass(frozen=True)
class Concat(AlongAxis, Move):
    def result_shape(self, operands: Operands) -> Shape:
        shapes = [shape_of(piece) for piece in operands]
        shapes = [shape for shape in shapes if 0 not in shape] or shapes
        fixed = [shape for shape in shapes if all(isinstance(size, int) for size in shape)]
        return joined_shape(shapes, self.axis, trusted=fixed)


class PadMode(IntEnum):
    CONSTANT = 0
    REFLECT = 1
    EDGE = 2
    WRAP = 3


class Border(NamedTuple):
    axis: int
    before: int
    after: int


@dataclass(frozen=True)
class Pad(Move):
    mode: PadMode
    borders: tuple[Border, ...]

    @classmethod
    def decode(cls, name: str, integers: Sequence[int], alpha: float, beta: float) -> Self:
        return cls(PadMode(integers[0]), tuple(map(Border._make, groups_of(integers[1:], 3))))

    def for_rank(self, rank: int) -> Self:
        borders = (border._replace(axis=from_front(border.axis, rank)) for border in self.borders)
        return replace(self, borders=tuple(borders))

    def result_shape(self, operands: Operands) -> Shape:
        shape = shape_of(operands[0])
        for axis, before, after in self.borders:
            shape = with_size(shape, axis, shape[axis] + before + after)
        return shape


@dataclass(frozen=True)
class Window(AlongAxis, Move):
    size: int
    stride: int = 1
    dilation: int = 1

    def result_shape(self, operands: Operands) -> Shape:
        shape = shape_of(operands[0])
        count = Sweep(self.stride, self.dilation).positions(shape[self.axis], self.size)
        return (*with_size(shape, self.axis, count), self.size)


@dataclass(frozen=True)
class Gather(AlongAxis):
    can_fail = True

    def result_shape(self, operands: Operands) -> Shape:
        return with_size(shape_of(operands[0]), self.axis, *shape_of(operands[1]))
