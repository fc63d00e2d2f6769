"""Read an attention's masks as functions of the distance from a query to a key.

A mask is made from positions and constants. If it depends only on that distance, and no longer
changes beyond some radius, then its values at one length give them at all. So this proves those two
things by the form of its nodes, and then has the facts compute it at one length.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Final, Literal

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler.facts.finder import Facts
from ort_recurrent.compiler.graph.fact import Array, Fact, constant_fact
from ort_recurrent.compiler.graph.nodes import Declined, ancestors, describe
from ort_recurrent.compiler.graph.symbols import Expr, Int, substituted
from ort_recurrent.compiler.ops import arguments as args
from ort_recurrent.compiler.ops.axes import Kept
from ort_recurrent.compiler.ops.elementwise import Elementwise
from ort_recurrent.compiler.ops.logic import Comparison
from ort_recurrent.compiler.ops.moving import Move
from ort_recurrent.compiler.ops.record import Op
from ort_recurrent.compiler.ops.table import record_of

_LONGEST = 4096
_HOLD_POSITIONS = ir.DataType.INT32, ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.DOUBLE


@dataclass(frozen=True)
class _Linear:
    """A whole number, plus for each axis (counted from the back) a multiple of the index."""

    slopes: Mapping[int, int]
    offset: int  # the size of that number is at most this

    def is_distance(self) -> bool:
        return len(self.slopes) == 2 and sum(self.slopes.values()) == 0


@dataclass(frozen=True)
class _Magnitude:
    """The size of a distance plus a whole number."""

    offset: int


# A function of the distance that stays the same beyond the radius, as a constant does.
_BANDED: Final = "banded"
_Form = _Linear | _Magnitude | Literal["banded"]


class Masks:
    """The masks of one attention, over a sequence whose length has the symbol ``size``."""

    def __init__(
        self, facts: Facts, graph: ir.Graph, masks: Collection[ir.Value], size: Expr
    ) -> None:
        self._facts, self._size = facts, size
        self._forms: dict[ir.Value, _Form] = {}
        self._radius = 0
        self._cuts: set[Int] = set()  # the sizes of axes that are cut from a table
        self._table_lengths: set[int] = set()  # of the constants that masks are cut from
        found = ancestors(masks, self._is_given)
        self._nodes = [node for node in graph if node in found]
        for node in self._nodes:
            self._forms[node.outputs[0]] = self._form_of(record_of(facts, node))
        for mask in masks:
            if self._form(mask) != _BANDED:
                raise Declined(
                    f"{mask.name!r} keeps changing with the distance, or with a position"
                )
        self.length = min(self._table_lengths, default=self._radius + 2)
        if not self._radius < self.length <= _LONGEST:
            raise Declined(f"its mask reaches too far; the limit is {_LONGEST} frames")

    def _is_given(self, value: ir.Value) -> bool:
        fact = self._facts(value)
        return bool(fact.load) or fact.symbolic is not None

    def _form(self, value: ir.Value) -> _Form:
        fact = self._facts(value)
        if fact.load:
            return _BANDED
        if value not in self._forms:
            raise Declined(f"its mask depends on {value.name!r}, and not only on positions")
        return self._forms[value]

    def _form_of(self, op: Op) -> _Form:
        if isinstance(op.result.fill, int | float) or op.name == "ConstantOfShape":
            return _BANDED
        if (count := op.counting()) and count.length == self._size and not count.is_table:
            return _Linear({-1: count.step}, abs(count.start))
        if op.name == "Trilu" and self._form(op.input()) == _BANDED and self._has_pairs(op):
            return self._banded(self._number(op.input(1)) if op.optional(1) else 0)
        if op.name == "Slice" and self._cuts_a_table(op):
            return _BANDED
        if op.name == "Gather" and op.fact().load and self._form(op.input(1)) == _BANDED:
            return _BANDED
        if isinstance(op, Move) and len(op.data()) == 1 and op.name not in ("Slice", "Gather"):
            return self._moved(op)
        if isinstance(op, Elementwise):
            return self._computed(op)
        raise self._unread(op)

    def _banded(self, radius: int) -> _Form:
        self._radius = max(self._radius, radius)
        return _BANDED

    def _has_pairs(self, op: Op) -> bool:
        """Return whether both of the last two axes of its input may be time."""
        sizes = op.input_shape()[-2:]
        return all(self._size in self._facts.roots(size) or size in self._cuts for size in sizes)

    def _unread(self, op: Op) -> Declined:
        return Declined(
            f"its mask is not known to depend only on the distance, from {describe(op.node)} on"
        )

    def _number(self, value: ir.Value) -> int:
        """Return the size of a constant whole number."""
        number = self._facts(value).scalar
        if not isinstance(number, int | float) or not float(number).is_integer():
            raise Declined(f"its mask uses {value.name!r}, which is not one whole number")
        return abs(int(number))

    def _cuts_a_table(self, op: Op) -> bool:
        """Return whether it takes the first rows or columns of a constant, up to the length."""
        cuts, shape = args.slices(self._facts, op.node), op.input_shape()
        if self._form(op.input()) != _BANDED or any(c[1:] != (0, self._size, 1) for c in cuts):
            return False
        self._cuts.update(op.result_shape()[cut[0]] for cut in cuts)
        lengths = [shape[cut[0]] for cut in cuts]
        self._table_lengths.update(each for each in lengths if isinstance(each, int))
        return all(isinstance(each, int) for each in lengths)

    def _moved(self, op: Move) -> _Form:
        form, uses, rank = self._form(op.input()), op.axes(0), len(op.result_shape())
        free = [
            a for a, size in enumerate(op.input_shape()) if self._size in self._facts.roots(size)
        ]
        places = {axis - len(uses): uses[axis] for axis in free}
        moved = {old: use.axis - rank for old, use in places.items() if isinstance(use, Kept)}
        if len(moved) < len(free):
            raise self._unread(op)
        if isinstance(form, _Linear):
            return _Linear({moved[axis]: slope for axis, slope in form.slopes.items()}, form.offset)
        return form

    def _computed(self, op: Elementwise) -> _Form:
        forms = [self._form(value) for value in op.inputs]
        if all(form == _BANDED for form in forms):
            return _BANDED
        terms = [
            _Linear({}, self._number(value)) if form == _BANDED else form
            for value, form in zip(op.inputs, forms, strict=True)
        ]
        offset = sum(term.offset for term in terms)
        match op.name, terms:
            case "Cast", [term] if op.result.dtype in _HOLD_POSITIONS:
                return term
            case "Neg", [_Linear() as line]:
                return _sum(_Linear({}, 0), line, -1)
            case "Add" | "Sub", [_Linear() as first, _Linear() as second]:
                return _sum(first, second, 1 if op.name == "Add" else -1)
            case "Abs", [_Linear() as line] if line.is_distance():
                return _Magnitude(offset)
            case "Clip", [_Linear() as line, _, _] if forms[1:] == [_BANDED] * 2:
                if line.is_distance():
                    return self._banded(offset)
            case _, [_Linear() as first, _Linear() as second] if isinstance(op, Comparison):
                if _sum(first, second, -1).is_distance():
                    return self._banded(offset)
            case _ if isinstance(op, Comparison) and _BANDED in forms:  # a magnitude and a number
                return self._banded(offset)
        raise self._unread(op)

    def computed(self) -> Facts:
        """Return facts in which the masks are constants, for `length` frames and a batch of 1."""
        supposed = self._facts.supposing()
        for node in self._nodes:
            for value in node.inputs:
                if value is not None and (sizes := self._facts(value).symbolic) is not None:
                    supposed.set(value, constant_fact(self._at_length(sizes, self._facts(value))))
            supposed.add_node(node)
        return supposed

    def _at_length(self, sizes: Array, fact: Fact) -> Array:
        if fact.dtype is None or not all(isinstance(size, int | Expr) for size in sizes.flat):
            raise Declined("its mask depends on a condition on sizes")
        numbers = [substituted(size, {self._size: self.length}, others=1) for size in sizes.flat]
        return np.array(numbers, fact.dtype.numpy()).reshape(sizes.shape)


def _sum(first: _Linear, second: _Linear, sign: int) -> _Linear:
    axes = first.slopes.keys() | second.slopes.keys()
    sums = {a: first.slopes.get(a, 0) + sign * second.slopes.get(a, 0) for a in axes}
    slopes = {axis: slope for axis, slope in sums.items() if slope}
    return _Linear(slopes, first.offset + second.offset)


def by_distance(facts: Facts, value: ir.Value, length: int) -> Array:
    """Return a constant [..., queries, keys] as [..., key - query], from 1 - length upwards."""
    square = facts(value).constant
    if square is None or square.shape[-2:] != (length, length):
        raise Declined(f"{value.name!r} cannot be computed for each pair of frames")
    if not np.array_equal(square[..., 1:, 1:], square[..., :-1, :-1]):
        raise Declined(f"{value.name!r} differs between pairs of frames that are as far apart")
    return np.concatenate([square[..., :0:-1, 0], square[..., 0, :]], axis=-1)
