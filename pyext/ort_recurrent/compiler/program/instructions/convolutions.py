"""Convolutions and pools, over x of shape [N, C, one or two more axes]."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

from ort_recurrent.compiler.graph.fact import Shape
from ort_recurrent.compiler.graph.geometry import Padding, Sweep
from ort_recurrent.compiler.graph.symbols import Int, exact_quotient, is_size, new_size
from ort_recurrent.compiler.program.instructions.layers import FloatOperation
from ort_recurrent.compiler.program.instructions.moves import groups_of
from ort_recurrent.compiler.program.registers import Operands, shape_of


class Divisor(IntEnum):
    """Which taps of its window an average counts. The last may hang over the padding's end."""

    INPUT = 0
    INPUT_AND_PADDING = 1
    WHOLE_WINDOW = 2


@dataclass(frozen=True)
class Convolution(FloatOperation):
    groups: int
    padding: Padding
    sweeps: tuple[Sweep, ...]

    @classmethod
    def decode(cls, name: str, integers: Sequence[int], alpha: float, beta: float) -> Self:
        sweeps = tuple(map(Sweep._make, groups_of(integers[2:], 4)))
        return cls(integers[0], Padding(integers[1]), sweeps)


@dataclass(frozen=True)
class Conv(Convolution):
    def result_shape(self, operands: Operands) -> Shape:
        x, weights = shape_of(operands[0]), shape_of(operands[1])
        axes = zip(self.sweeps, x[2:], weights[2:], strict=True)
        lengths = [sweep.positions(length, size, self.padding) for sweep, length, size in axes]
        return (x[0], weights[0], *lengths)


@dataclass(frozen=True)
class ConvTranspose(Convolution):
    def result_shape(self, operands: Operands) -> Shape:
        x, weights = shape_of(operands[0]), shape_of(operands[1])
        axes = zip(self.sweeps, x[2:], weights[2:], strict=True)
        lengths = [sweep.transposed_length(length, size) for sweep, length, size in axes]
        return (x[0], weights[1] * self.groups, *lengths)


@dataclass(frozen=True)
class Pool(FloatOperation):
    function: str  # MaxPool or AveragePool
    sizes: tuple[int, ...]
    sweeps: tuple[Sweep, ...]
    padding: Padding = Padding.EXPLICIT
    ceil_mode: bool = False
    divisor: Divisor = Divisor.INPUT

    def integers(self) -> list[int]:
        integers = [int(self.ceil_mode), int(self.divisor), int(self.padding)]
        for size, sweep in zip(self.sizes, self.sweeps, strict=True):
            integers += [size, *sweep]
        return integers

    @classmethod
    def decode(cls, name: str, integers: Sequence[int], alpha: float, beta: float) -> Self:
        ceil_mode, divisor, padding = integers[:3]
        axes = groups_of(integers[3:], 5)
        sizes, sweeps = tuple(axis[0] for axis in axes), tuple(Sweep(*axis[1:]) for axis in axes)
        return cls(name, sizes, sweeps, Padding(padding), bool(ceil_mode), Divisor(divisor))

    def result_shape(self, operands: Operands) -> Shape:
        x = shape_of(operands[0])
        axes = zip(self.sweeps, x[2:], self.sizes, strict=True)
        return (x[0], x[1], *(self._positions(*axis) for axis in axes))

    def _positions(self, sweep: Sweep, length: Int, size: int) -> Int:
        room = sweep.room(length, size)
        if self.padding == Padding.EXPLICIT and sweep.stride > 1 and not is_size(room):
            is_exact = is_size(exact_quotient(room + sweep.stride, sweep.stride))
            if not is_exact:
                return new_size()  # a window that does not quite fit may still give a result
        if not self.ceil_mode or self.padding != Padding.EXPLICIT:
            return sweep.positions(length, size, self.padding)
        if not isinstance(length, int):
            return new_size()
        count = sweep.positions(length + sweep.stride - 1, size)
        assert isinstance(count, int)
        last_starts_in_padding = (count - 1) * sweep.stride >= length + sweep.before
        return count - 1 if last_starts_in_padding else count
