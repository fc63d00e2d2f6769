"""Reason about the indices and counters of a Loop, and compute them before it runs.

The facts give each index as a progression: slope * iteration + first.
"""

import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.graph.fact import INTEGERS, Array
from ort_recurrent.compiler.graph.loop_node import State
from ort_recurrent.compiler.graph.nodes import Declined, reads
from ort_recurrent.compiler.graph.symbols import (
    Expr,
    Int,
    Quotient,
    as_linear,
    is_older,
    is_size,
    ordered_terms,
)


class LoopIndices:
    """Computes a Loop's indices before it. ``steps`` is the most that it takes, if known."""

    def __init__(self, editor: Editor, node: ir.Node, steps: Int | None) -> None:
        self.editor, self.facts, self.node, self.steps = editor, editor.facts, node, steps
        self.add = functools.partial(editor.add, node)
        self.iteration = self.facts.loops[node].iteration
        self.counters = self.facts.loops[node].counters
        self.ranges: dict[tuple[Int, Int, int], ir.Value] = {}

    def scalar(self, value: ir.Value) -> ir.Value:
        return value if self.facts(value).rank == 0 else self.editor.as_scalar(self.node, value)

    def integer(self, value: Int) -> ir.Value | Array:
        """Return an outer int64 scalar with a symbolic value."""
        if isinstance(value, int):
            return np.array(value, np.int64)
        terms = []
        for symbols, number in ordered_terms(value):
            factors = [self._symbol(symbol) for symbol in symbols]
            if number != 1 or not factors:
                factors.append(np.array(number, np.int64))
            terms.append(functools.reduce(functools.partial(self.add, "Mul"), factors))
        total: ir.Value = functools.reduce(functools.partial(self.add, "Add"), terms)
        return total

    def _symbol(self, symbol: int | Quotient) -> Any:
        wanted = Expr(frozenset({((symbol,), 1)}))
        for value in reads(self.node):
            fact = self.facts(value)
            if fact.dtype in INTEGERS and fact.scalar == wanted:
                scalar = self.scalar(value)
                is_int64 = fact.dtype == ir.DataType.INT64
                return scalar if is_int64 else self.add("Cast", scalar, to=int(ir.DataType.INT64))
            if fact.shape is not None and wanted in fact.shape:
                axis = np.array(fact.shape.index(wanted), np.int64)
                return self.add("Gather", self.add("Shape", value), axis)
        raise Declined("its count of steps cannot be computed before it runs")

    def progression(self, index: Any) -> tuple[int, Int] | None:
        """Return (slope, first) if the index is slope * iteration + first."""
        linear = as_linear(index, self.iteration) if isinstance(index, Expr) else None
        return linear if linear and linear[0] and is_older(linear[1], self.iteration) else None

    def in_every_step(self, slope: int, first: Int) -> ir.Value:
        """Return an outer vector of a progression's value in each step."""
        assert self.steps is not None
        bounds = first, first + slope * self.steps, slope
        if bounds not in self.ranges:
            # ORT turns a Gather straight from a Range into a Slice, which treats indices that are
            # negative or out of range differently. The Reshape keeps them apart.
            indices = self.add("Range", *map(self.integer, bounds))
            self.ranges[bounds] = self.add("Reshape", indices, np.array([-1], np.int64))
        return self.ranges[bounds]

    def wrapping_count(self, slope: int, first: Int, dtype: ir.DataType | None) -> ir.Value:
        """Return a counter's value in each step. A Range cannot go past the end of its type."""
        offsets = self.in_every_step(slope, 0)
        return self.add("Cast", self.add("Add", offsets, self.integer(first)), to=int(dtype or 0))

    def runs_backwards(self, index: Any, size: Int) -> bool | None:
        """Return whether the index runs backwards, if it visits each of ``size`` entries once."""
        progression = self.progression(index)
        if progression is None or size != self.steps:
            return None
        slope, first = progression
        if slope == 1 and first in (0, -size):
            return False
        if slope == -1 and first in (size - 1, -1):
            return True
        return None

    def never_repeats(self, index: Any) -> bool:
        """Return whether no two steps reach one entry. They may if the index changes its sign."""
        progression = self.progression(index)
        if progression is None:
            return False
        slope, first = progression
        last = None if self.steps is None else first + slope * (self.steps - 1)
        return is_size(first) if slope > 0 else is_size(-first - 1) or is_size(last)

    def final_count(self, state: State) -> ir.Value:
        assert self.steps is not None
        steps = self.integer(self.steps)
        if not is_size(self.steps):
            zero = np.array(0, np.int64)
            steps = self.add("Size", self.add("Range", zero, steps, zero + 1))
        total = self.add("Mul", steps, np.array(self.counters[state.inner][1], np.int64))
        total = self.add("Cast", total, to=int(self.facts(state.initial).dtype or 0))
        return self.add("Add", state.initial, total)
