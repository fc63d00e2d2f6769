"""Telling that a model runs a frame at a time, although no cell or loop is found in it.

    y, s2 = f(x, s)

An input s is *carried* to an output s2 of its type and rank that is computed from it and from
another input. As much holds of many a model with two inputs and no recurrence. So their names must
also match, or a further output must depend on s.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ort_recurrent.analysis.facts import Facts
from ort_recurrent.base.state_metadata import names_match
from ort_recurrent.graph.nodes import made_by, op_of, operand, operands, reads
from ort_recurrent.graph.symbols import could_be_equal, symbols_in
from ort_recurrent.ops.table import RESHAPES

_KEEP_EVERY_ELEMENT = ("Cast", "Identity", "Transpose", *RESHAPES)


@dataclass(frozen=True)
class Carried:
    state: ir.Value
    output: ir.Value
    grows: bool


def carried_states(facts: Facts, graph: ir.Graph) -> Iterator[Carried]:
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    if len(inputs) < 2:
        return
    behind = _inputs_behind(graph, inputs)
    for state in inputs:
        outputs = [output for output in graph.outputs if state in behind.get(output, ())]
        for output in outputs:
            a, b = facts(state), facts(output)
            if a.shape is None or b.shape is None or (a.dtype, a.rank) != (b.dtype, b.rank):
                continue
            is_named_so = names_match(state.name or "", output.name or "")
            if not is_named_so and (len(outputs) < 2 or len(behind[output]) < 2):
                continue
            pairs = zip(a.shape, b.shape, strict=True)
            is_longer = any(old != new and symbols_in(old) & symbols_in(new) for old, new in pairs)
            if is_longer or (a.shape != b.shape and _extends(output, state)):
                yield Carried(state, output, grows=True)
            elif could_be_equal(a.shape, b.shape):
                yield Carried(state, output, grows=False)


def _inputs_behind(graph: ir.Graph, inputs: list[ir.Value]) -> dict[ir.Value, frozenset[ir.Value]]:
    """Return for each value the inputs whose elements it is computed from."""
    behind = {value: frozenset({value}) for value in inputs}
    for node in graph:
        if op_of(node) not in ("Shape", "Size"):
            found = frozenset[ir.Value]().union(*(behind.get(value, ()) for value in reads(node)))
            behind |= dict.fromkeys(node.outputs, found)
    return behind


def _before_moves(value: ir.Value) -> ir.Value:
    while node := made_by(value, *_KEEP_EVERY_ELEMENT):
        value = operand(node)
    return value


def _extends(output: ir.Value, state: ir.Value) -> bool:
    """Return whether the output is all of the state, joined to something."""
    concat = made_by(_before_moves(output), "Concat")
    return concat is not None and state in map(_before_moves, operands(concat))
