"""Find signs that a model runs a frame at a time, although it has no cell or loop.

    y, s2 = f(x, s)

This decides only whether the model is worth compiling, so it need not know which input is the
state: x and s may both look carried. `find_state` decides that.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ort_recurrent.base.state_evidence import Flow
from ort_recurrent.base.state_names import names_match
from ort_recurrent.compiler import policy
from ort_recurrent.compiler.facts.finder import Facts
from ort_recurrent.compiler.graph.nodes import made_by, operand, operands
from ort_recurrent.compiler.graph.symbols import could_be_equal
from ort_recurrent.compiler.ops.table import RESHAPES

_KEEP_EVERY_ELEMENT = ("Cast", "Identity", "Transpose", *RESHAPES)


@dataclass(frozen=True)
class Carried:
    name: str  # of the input
    output: str
    grows: bool


def possibly_carried(facts: Facts, graph: ir.Graph, flow: Flow) -> Iterator[Carried]:
    """Yield each input and output that the graph relates as it would a state and its next value."""
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    if len(inputs) < 2:
        return
    for state in inputs:
        for output in graph.outputs:
            names = state.name or "", output.name or ""
            if names[0] not in flow.computed_from[names[1]]:
                continue
            a, b = facts(state), facts(output)
            if a.shape is None or b.shape is None or (a.dtype, a.rank) != (b.dtype, b.rank):
                continue
            if not flow.feeds_back(*names) and not names_match(*names):
                continue
            is_longer = policy.state_grows(a.shape, b.shape)
            if is_longer or (a.shape != b.shape and _extends(output, state)):
                yield Carried(*names, grows=True)
            elif could_be_equal(a.shape, b.shape):
                yield Carried(*names, grows=False)


def growing_cache(facts: Facts, graph: ir.Graph) -> ir.Value | None:
    """Return an input of a free length that an output extends, as `Concat(past, key)` does."""
    for output in graph.outputs:
        joined = facts(_before_moves(output)).shape
        for piece in _pieces_of(output):
            source = _before_moves(piece)
            if source.is_graph_input() and policy.state_grows(facts(piece).shape, joined):
                return source
    return None


def _before_moves(value: ir.Value) -> ir.Value:
    while node := made_by(value, *_KEEP_EVERY_ELEMENT):
        value = operand(node)
    return value


def _pieces_of(output: ir.Value) -> list[ir.Value]:
    """Return the values that a Concat joins into the output, or none if it is no join."""
    concat = made_by(_before_moves(output), "Concat")
    return list(operands(concat)) if concat else []


def _extends(output: ir.Value, state: ir.Value) -> bool:
    """Return whether the output is all of the state, joined to something."""
    return state in map(_before_moves, _pieces_of(output))
