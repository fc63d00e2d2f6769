"""Reshape and Expand, whose sizes are numbers or are read from other registers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from ort_recurrent.compiler.graph.fact import Shape
from ort_recurrent.compiler.graph.geometry import broadcast
from ort_recurrent.compiler.graph.symbols import Int, exact_quotient, new_size, product
from ort_recurrent.compiler.program.instructions.moves import Move, groups_of
from ort_recurrent.compiler.program.registers import Operands, Register, UnknownShape, shape_of


class SizeOf(NamedTuple):
    """The size of a register's axis."""

    register: Register
    axis: int


class SizesIn(NamedTuple):
    """Every value of a known register. With ``zero_copies``, a 0 keeps the size of that axis."""

    register: Register
    zero_copies: bool = False


Size = int | SizeOf | SizesIn

# The first of a stored pair is one of these, or else the operand whose axis is the second.
NUMBER, VALUES, VALUES_OR_COPIES = -1, -2, -3
_MAX_LISTED_SIZES = 64  # far above any rank; a declared shape must not make us build a long list


def size_pairs(
    x: Register, sizes: Sequence[Size]
) -> tuple[tuple[tuple[int, int], ...], list[Register]]:
    """Return the stored form of the sizes, and the operands that it refers to."""
    operands, pairs = [x], []
    for size in sizes:
        if not isinstance(size, SizeOf | SizesIn):
            pairs.append((NUMBER, int(size)))
            continue
        if size.register not in operands:
            operands.append(size.register)
        index = operands.index(size.register)
        if isinstance(size, SizeOf):
            pairs.append((index, size.axis))
        else:
            pairs.append((VALUES_OR_COPIES if size.zero_copies else VALUES, index))
    return tuple(pairs), operands


@dataclass(frozen=True)
class Resizing(Move):
    sizes: tuple[tuple[int, int], ...]

    @classmethod
    def decode(cls, name: str, integers: Sequence[int], alpha: float, beta: float) -> Self:
        return cls(tuple((first, second) for first, second in groups_of(integers, 2)))

    def target(self, operands: Operands) -> list[Int]:
        """Return the sizes that it asks for."""
        target: list[Int] = []
        for first, second in self.sizes:
            if first == NUMBER:
                target.append(second)
            elif first >= 0:
                target.append(shape_of(operands[first])[second])
            else:
                for size in _listed_sizes(operands[second]):
                    copies = size == 0 and first == VALUES_OR_COPIES
                    target.append(shape_of(operands[0])[len(target)] if copies else size)
        return target


def _listed_sizes(register: Register | None) -> list[Int]:
    if register is None or register.fixed_shape is None:
        raise UnknownShape
    count = math.prod(register.fixed_shape)
    if count > _MAX_LISTED_SIZES:
        raise UnknownShape
    if register.constant is None:
        return [new_size() for _ in range(count)]
    return [int(size) for size in register.constant.flat]


@dataclass(frozen=True)
class Reshape(Resizing):
    def result_shape(self, operands: Operands) -> Shape:
        target, x = self.target(operands), operands[0]
        if -1 in target:
            rest = product([size for size in target if size != -1])
            has_shape = x is not None and x.shape is not None
            left = exact_quotient(product(shape_of(x)), rest) if has_shape else None
            target[target.index(-1)] = new_size() if left is None else left
        return tuple(target)


@dataclass(frozen=True)
class Expand(Resizing):
    def result_shape(self, operands: Operands) -> Shape:
        return broadcast(shape_of(operands[0]), tuple(self.target(operands)))
