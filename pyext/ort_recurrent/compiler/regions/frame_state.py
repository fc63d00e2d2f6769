"""Find signs that a model runs a frame at a time, although it has no cell or loop.

    y, s2 = f(x, s)

This decides only whether the model is worth compiling, so it need not know which input is the
state: x and s may both look carried. `find_state` decides that.
"""

from collections.abc import Iterator

import onnx_ir as ir

from ort_recurrent.base.state_evidence import Flow
from ort_recurrent.base.state_names import names_match
from ort_recurrent.compiler.facts.finder import Facts
from ort_recurrent.compiler.graph.fact import Shape
from ort_recurrent.compiler.graph.nodes import made_by, operand, operands
from ort_recurrent.compiler.graph.symbols import could_be_equal, symbols_in
from ort_recurrent.compiler.ops.table import RESHAPES

_KEEP_EVERY_ELEMENT = ("Cast", "Identity", "Transpose", *RESHAPES)


def possibly_carried(facts: Facts, graph: ir.Graph, flow: Flow) -> Iterator[str]:
    """Yield each input that the graph relates to an output as a state to its next value."""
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
            if (
                grows(a.shape, b.shape)
                or _extends(output, state)
                or could_be_equal(a.shape, b.shape)
            ):
                yield names[0]


def grows(before: Shape, after: Shape) -> bool:
    """Return whether a size of the next value is another function of the present size."""
    pairs = zip(before, after, strict=True)
    return any(old != new and symbols_in(old) & symbols_in(new) for old, new in pairs)


def _before_moves(value: ir.Value) -> ir.Value:
    while node := made_by(value, *_KEEP_EVERY_ELEMENT):
        value = operand(node)
    return value


def _extends(output: ir.Value, state: ir.Value) -> bool:
    """Return whether the output is all of the state, joined to something."""
    concat = made_by(_before_moves(output), "Concat")
    return concat is not None and state in map(_before_moves, operands(concat))
