"""What a value means: a polynomial in leaves, constant vectors, products and activations.

Exporters spell one formula in many ways, and all of them arrive at the same polynomial. Meanings
are taken over a range of columns, so it does not matter where the gates are split apart. Only
row-shaped values have a meaning beyond themselves: those with a fixed last axis and at most one
other that is not of size one.

Take z = Sigmoid(x @ W), whose meaning is one *atom*: an Activation of a Product of the Leaf x. Then
`z * h + (1 - z) * n` and `n + z * (h - n)` are both the polynomial z h - z n + n. And the second
half of a Split of `x @ W` means the Product of x and the second half of W's columns.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler.facts.finder import Facts
from ort_recurrent.compiler.graph.fact import Array, Shape
from ort_recurrent.compiler.graph.geometry import slice_indices
from ort_recurrent.compiler.graph.nodes import (
    Declined,
    attribute,
    made_by,
    op_of,
    operand,
    operands,
    optional_input,
)
from ort_recurrent.compiler.graph.symbols import product
from ort_recurrent.compiler.ops import arguments as args
from ort_recurrent.compiler.ops.activations import PARAMETERS
from ort_recurrent.compiler.ops.record import Trait, has_trait
from ort_recurrent.compiler.ops.table import RESHAPES


@dataclass(eq=False)
class Atom:
    """A variable of a polynomial. Atoms are interned, so equal ones are identical."""

    serial: int = field(default_factory=itertools.count().__next__, init=False)


Term: TypeAlias = tuple[Atom, ...]
Poly: TypeAlias = frozenset[tuple[Term, float]]


@dataclass(eq=False)
class Leaf(Atom):
    value: ir.Value


@dataclass(eq=False)
class Vector(Atom):
    values: Array


@dataclass(eq=False)
class Product(Atom):
    operand: ir.Value  # a whole row-shaped value
    matrix: Array  # [inputs, columns]


@dataclass(eq=False)
class Activation(Atom):
    function: tuple[str, tuple[float, ...]]  # ONNX's name, and alpha and beta if it has them
    argument: Poly


ZERO: Poly = frozenset()
ONE: Poly = frozenset({((), 1.0)})

# No cell comes near these, and they keep the work for each value constant.
_MAX_TERMS = 24
_MAX_DEGREE = 4
_MAX_DEPTH = 60
# Floats obey the algebra only at ordinary magnitudes: (x + 12582912) - 12582912 rounds x.
_LARGEST = 2.0**7
_SMALLEST_FACTOR = 2.0**-20


def add(terms: Iterable[tuple[Term, float]]) -> Poly:
    sums: defaultdict[Term, float] = defaultdict(float)
    for term, factor in terms:
        sums[term] += factor
    return frozenset((term, _snapped(factor)) for term, factor in sums.items() if factor)


def _snapped(factor: float) -> float:
    """Round a factor to 1 or -1 if float32 cannot tell them apart, as in 6 * float32(1 / 6)."""
    return float(round(factor)) if abs(abs(factor) - 1) < 6e-8 else factor


def scaled(poly: Poly, factor: float) -> Poly:
    return add((term, old * factor) for term, old in poly)


def minus(a: Poly, b: Poly) -> Poly:
    return add([*a, *scaled(b, -1)])


def times(a: Poly, b: Poly) -> Poly:
    return add((_term(s + t), f * g) for s, f in a for t, g in b)


def _term(atoms: Iterable[Atom]) -> Term:
    return tuple(sorted(atoms, key=lambda atom: atom.serial))


def of(*atoms: Atom) -> Poly:
    """Return the product of the atoms."""
    return frozenset({(_term(atoms), 1.0)})


def _as_number(poly: Poly) -> float | None:
    factors = dict(poly)
    return factors[()] if list(factors) == [()] else None


def _is_ordinary(poly: Poly) -> bool:
    for term, factor in poly:
        is_tiny = bool(term) and abs(factor) < _SMALLEST_FACTOR
        if len(term) > _MAX_DEGREE or is_tiny or not abs(factor) <= _LARGEST:
            return False
    return len(poly) <= _MAX_TERMS


def _sum_without_cancelling(parts: list[Poly]) -> Poly | None:
    """Return the sum, or None if terms would cancel: in floats, (x + y) - y need not be x."""
    terms = [item for part in parts for item in part]
    added = {term for term, factor in terms if term and factor > 0}
    return None if any(term in added and factor < 0 for term, factor in terms) else add(terms)


def is_row_shaped(shape: Shape | None) -> bool:
    if not shape or not isinstance(shape[-1], int):
        return False
    return sum(dim != 1 for dim in shape[:-1]) <= 1


def row_layout(shape: Shape, last: str) -> list[str]:
    """Return a letter for each axis of a row-shaped value."""
    rows = next((i for i, dim in enumerate(shape[:-1]) if dim != 1), len(shape) - 2)
    return ["N" if i == rows else "1" for i in range(len(shape) - 1)] + [last]


class Algebra:
    """Gives the meaning of a value when called with it.

    ``leaves`` are not looked into, and mean the value that each maps to. ``masks`` hold one boolean
    for each row, and are assumed to be true or false throughout.
    """

    def __init__(
        self,
        facts: Facts,
        leaves: Mapping[ir.Value, ir.Value] | None = None,
        masks: Mapping[ir.Value, bool] | None = None,
    ) -> None:
        self.facts = facts
        self.leaves = dict(leaves or {})
        self.masks = masks or {}
        # A leaf that stands for x @ matrix + bias, computed for all steps before the loop.
        self.projections: dict[ir.Value, tuple[ir.Value, Array, Array | None]] = {}
        self.value_of: dict[Poly, ir.Value] = {}
        # For each piece of a Concat that a product reads, the last few such Concats.
        self._concats: defaultdict[Poly, deque[dict[Poly, ir.Value]]] = defaultdict(
            lambda: deque(maxlen=16)
        )
        self._meanings: dict[tuple[ir.Value, range], Poly] = {}
        self._atoms: dict[Hashable, Atom] = {}
        self._depth = 0

    def width(self, value: ir.Value) -> int:
        shape = self.facts(value).shape
        if shape is None or not is_row_shaped(shape) or not isinstance(shape[-1], int):
            raise Declined(f"{value.name!r} is not a batch of rows of a known width")
        return shape[-1]

    def __call__(self, value: ir.Value, columns: range | None = None) -> Poly:
        whole = range(self.width(value))
        key = value, whole if columns is None else columns
        if key not in self._meanings:
            self._depth += 1
            try:
                poly = self._expand(*key) if self._depth < _MAX_DEPTH else None
            except Declined:
                poly = None
            finally:
                self._depth -= 1
            if poly is None or not _is_ordinary(poly):
                leaf = self.leaves.get(value, value)
                poly = self._atom((leaf, key[1]), Leaf(leaf))
            self._meanings[key] = poly
            if key[1] == whole:
                self.value_of.setdefault(poly, value)
        return self._meanings[key]

    def joined(self, meanings: list[Poly]) -> list[ir.Value] | None:
        """Return values with these meanings, if one Concat has them all among its pieces."""
        for pieces in self._concats.get(meanings[0], ()):
            if pieces.keys() >= set(meanings):
                return [pieces[meaning] for meaning in meanings]
        return None

    def _note_concat(self, concat: ir.Node) -> None:
        pieces = {self(piece): piece for piece in operands(concat)}
        for meaning in pieces:
            self._concats[meaning].appendleft(pieces)

    def visited(self) -> set[ir.Value]:
        return {value for value, _ in self._meanings}

    def forget(self) -> None:
        """Clear the cached meanings, which a change to the graph makes stale."""
        self.value_of.clear()
        self._concats.clear()
        self._meanings.clear()

    def _atom(self, key: Hashable, atom: Atom) -> Poly:
        return of(self._atoms.setdefault(key, atom))

    def _broadcast(self, value: ir.Value, columns: range) -> Poly:
        """Return the meaning of an element-wise node's operand."""
        fact = self.facts(value)
        if fact.size == 1 and fact.constant is not None and np.isfinite(fact.constant).all():
            return scaled(ONE, float(fact.constant.item()))
        return self(value, range(1) if self.width(value) == 1 else columns)

    def _vector(self, values: Array, columns: range) -> Poly:
        part = values.reshape(-1)[columns.start : columns.stop].astype(np.float64)
        if not part.size or not np.all(np.abs(part) <= _LARGEST):
            raise Declined("a constant is too large, or not a number")
        if np.all(part == part[0]):
            return scaled(ONE, float(part[0]))
        return self._atom(part.tobytes(), Vector(part))

    def _assumed(self, value: ir.Value) -> bool | None:
        """Return what is assumed of a mask that has been made into a column."""
        if not self.masks or self.width(value) != 1:
            return None
        while value not in self.masks:
            if (node := made_by(value, "Cast", "Identity", *RESHAPES)) is None:
                return None
            value = operand(node)
        return self.masks[value]

    def _expand(self, value: ir.Value, columns: range) -> Poly | None:
        facts, node = self.facts, value.producer()
        if (assumed := self._assumed(value)) is not None:
            return ONE if assumed else ZERO
        if value in self.projections:
            x, matrix, bias = self.projections[value]
            block = matrix[:, columns.start : columns.stop]
            part = self._atom((value, columns, x), Product(x, block))
            return add([*part, *(ZERO if bias is None else self._vector(bias, columns))])
        if value in self.leaves or not columns:
            return None
        is_one_row = facts(value).size == self.width(value)
        if is_one_row and (constant := facts.constant(value)) is not None:
            return self._vector(constant, columns)
        if self.masks and facts(value).uniform == 0:
            return ZERO
        if (source := facts.source(value)) is not value:
            return self(source, columns)
        if node is None:
            return None
        op = op_of(node)
        if op in ("MatMul", "Gemm"):
            return self._product(node, columns)
        if op in ("Slice", "Split", "Concat", "Transpose", *RESHAPES):
            return self._moved(node, value, columns)
        if has_trait(node, Trait.IN_CELLS):
            parameters = tuple(attribute(node, *item) for item in PARAMETERS[op].items())
            return self._activation((op, parameters), self(operand(node), columns))
        if op == "Clip":
            return self._clip(node, self(operand(node), columns))
        return self._arithmetic(node, columns)

    def _arithmetic(self, node: ir.Node, columns: range) -> Poly | None:
        op = op_of(node)
        if op not in ("Add", "Sum", "Sub", "Neg", "Mul", "Div", "Where", "Not", "Cast", "Expand"):
            return None
        a = self._broadcast(operand(node), columns)
        if op in ("Where", "Not", "Cast", "Expand"):
            if a not in (ZERO, ONE) or not self.masks:
                return None
            if op == "Where":
                return self._broadcast(operand(node, 1 if a == ONE else 2), columns)
            return minus(ONE, a) if op == "Not" else a
        if op == "Neg":
            return scaled(a, -1)
        others = [self._broadcast(value, columns) for value in operands(node)[1:]]
        if op in ("Add", "Sum"):
            return _sum_without_cancelling([a, *others])
        (b,) = others
        if op == "Div":
            divisor = _as_number(b)
            return scaled(a, 1 / divisor) if divisor else None
        if op == "Sub":
            return _sum_without_cancelling([a, scaled(b, -1)])
        # Zero times infinity is not zero. Only a masked step is skipped whatever it holds.
        return times(a, b) if self.masks or ZERO not in (a, b) else None

    def _activation(self, function: tuple[str, tuple[float, ...]], argument: Poly) -> Poly:
        return self._atom((function, argument), Activation(function, argument))

    def _clip(self, node: ir.Node, x: Poly) -> Poly | None:
        low, high = (
            attribute(node, name) if value is None else self.facts(value).scalar
            for name, value in (("min", optional_input(node, 1)), ("max", optional_input(node, 2)))
        )
        # Hard sigmoids are written as a clip from zero, and nothing else here is.
        if low != 0 or high is None or not 0 < high < 1e6:
            return None
        return scaled(self._activation(("HardSigmoid", (1 / high, 0.0)), x), high)

    def _product(self, node: ir.Node, columns: range) -> Poly | None:
        x, weights = operand(node), operand(node, 1)
        matrix = self.facts.constant(weights) if self.facts(weights).rank == 2 else None
        if matrix is None or attribute(node, "transA", 0):
            return None
        transposed = attribute(node, "transB", 0)
        matrix = (matrix.T if transposed else matrix)[:, columns.start : columns.stop]
        concat, pieces = made_by(self.facts.source(x), "Concat"), [x]
        if concat is not None and args.axis_of(self.facts, concat) + 1 == self.facts(x).rank:
            pieces = operands(concat)
            self._note_concat(concat)
        ends = list(itertools.accumulate(map(self.width, pieces), initial=0))
        if ends[-1] != len(matrix):
            return None
        terms: list[tuple[Term, float]] = []
        for piece, (start, stop) in zip(pieces, itertools.pairwise(ends), strict=True):
            key = piece, self.facts.source(weights), transposed, start, columns
            part = self._atom(key, Product(piece, matrix[start:stop]))
            terms += scaled(part, attribute(node, "alpha", 1.0))
        if (addend := optional_input(node, 2)) is not None:
            terms += scaled(self._broadcast(addend, columns), attribute(node, "beta", 1.0))
        return add(terms)

    def _moved(self, node: ir.Node, value: ir.Value, columns: range) -> Poly | None:
        facts, op, x = self.facts, op_of(node), operand(node)
        before, after = args.shape_of(facts, x), args.shape_of(facts, value)
        last = len(before) - 1

        def shifted(source: ir.Value, by: int) -> Poly:
            return self(source, range(columns.start + by, columns.stop + by))

        if op == "Split":
            axis, ranges = args.split_ranges(facts, node)
            return shifted(x, ranges[value.index() or 0].start) if axis == last else None
        if op == "Slice":
            (axis, start, end, step), *others = args.slices(facts, node)
            if others or (axis, step) != (last, 1):
                return None
            if not isinstance(start, int) or not isinstance(end, int):
                return None
            return shifted(x, slice_indices(self.width(x), start, end, 1).start)
        if op == "Concat":
            start = 0
            for piece in operands(node) if args.axis_of(facts, node) == last else []:
                if start <= columns.start and columns.stop <= start + self.width(piece):
                    return shifted(piece, -start)
                start += self.width(piece)
            return None
        keeps_rows = self.width(x) == after[-1] and product(before[:-1]) == product(after[:-1])
        keeps_columns = op != "Transpose" or args.permutation(facts, node)[-1] == last
        return self(x, columns) if keeps_rows and keeps_columns else None
