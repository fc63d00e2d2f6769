"""What a record's `lower` works with: a builder that knows the registers of a graph's values."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler.graph.fact import Shape
from ort_recurrent.compiler.graph.nodes import Declined
from ort_recurrent.compiler.graph.symbols import Expr, Int, Quotient, exact_quotient, ordered_terms
from ort_recurrent.compiler.program.builder import Builder
from ort_recurrent.compiler.program.instructions.resizing import Size, SizeOf, SizesIn
from ort_recurrent.compiler.program.registers import Register


def shape_in(register: Register) -> Shape:
    if register.shape is None:
        raise Declined("the shapes in it do not fit together")
    return register.shape


class Emitter(Builder, ABC):
    # Whether the program is a loop's body. ORT runs the branches and loops of any other as well.
    takes_steps = False

    @abstractmethod
    def __getitem__(self, value: ir.Value) -> Register:
        """Return the register that holds a value, or raise Declined."""

    @abstractmethod
    def known(self, value: ir.Value) -> Register:
        """Return the register of a value that follows from constants and shapes, or decline."""

    @abstractmethod
    def condition(self, value: ir.Value) -> Register:
        """Return the register of a condition, and specialise plans on the inputs behind it."""

    @abstractmethod
    def branch(self, graph: ir.Graph) -> list[Register]:
        """Lower a graph that has no inputs, and return its results."""

    @abstractmethod
    def axis_of_size(self, size: Int) -> SizeOf | None:
        """Return an axis that has this size, of some value that the program can read."""

    def affine(self, x: Register, factor: float, offset: float = 0.0) -> Register:
        return self.elementwise("Affine", x, alpha=factor, beta=offset)

    def _find_axis(self, size: Int, near: Sequence[Register]) -> SizeOf | None:
        for register in near:
            if register.shape is not None and size in register.shape:
                return SizeOf(register, register.shape.index(size))
        return self.axis_of_size(size)

    def integer(self, value: Int, *near: Register) -> Register:
        """Return a known vector of one integer, worked out from the sizes of registers.

        Those of ``near`` are tried first.
        """
        if isinstance(value, int):
            return self.constant(np.array([value], np.int64))
        if found := self._find_axis(value, near):
            return self.slice(self.shape(found.register), 0, found.axis, found.axis + 1)
        for size in (size for register in near for size in register.shape or ()):
            if isinstance(size, Expr) and isinstance(times := exact_quotient(value, size), int):
                return self.elementwise("Mul", self.integer(size, *near), times)
        terms = []
        for factors, coefficient in ordered_terms(value):
            term = self.integer(coefficient)
            for factor in factors:
                term = self.elementwise("Mul", term, self._factor(factor, near))
            terms.append(term)
        return functools.reduce(functools.partial(self.elementwise, "Add"), terms)

    def _factor(self, factor: int | Quotient, near: Sequence[Register]) -> Register:
        alone = Expr(frozenset({((factor,), 1)}))
        if self._find_axis(alone, near):
            return self.integer(alone, *near)
        if isinstance(factor, Quotient):
            dividend = self.integer(factor.dividend, *near)
            return self.elementwise("FloorDiv", dividend, factor.divisor)
        raise Declined("it needs a size that is not known in advance")

    def sizes(self, shape: Sequence[Int], *near: Register) -> list[Size]:
        """Return a shape in the form that `reshape` and `expand` take."""
        return [
            size
            if isinstance(size, int)
            else self._find_axis(size, near) or SizesIn(self.integer(size, *near))
            for size in shape
        ]

    def reshape_to(self, x: Register, shape: Sequence[Int], *near: Register) -> Register:
        """Reshape to symbolic sizes. A 0 among them is a size, and does not copy one."""
        free = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
        if len(free) == 1 and 0 not in shape and shape[free[0]] not in (x.shape or ()):
            sizes: list[Size] = [size if isinstance(size, int) else -1 for size in shape]
        else:
            sizes = self.sizes(shape, x, *near)
        return self.declare(self.reshape(x, sizes), tuple(shape))

    def repeat(self, x: Register, axis: int, count: Int, *, each_entry: bool) -> Register:
        """Repeat along an axis: each entry in turn, or else all of them together."""
        shape = list(shape_in(x))
        new_axis = axis + 1 if each_entry else axis
        counts: list[Int] = [1] * len(shape)
        counts.insert(new_axis, count)
        repeated = self.expand(self.unsqueeze(x, [new_axis]), self.sizes(counts))
        shape[axis] *= count
        return self.reshape_to(repeated, shape, x)
