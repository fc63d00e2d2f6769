"""Following a value through the nodes that read it, one after another."""

from collections.abc import Iterator

import onnx_ir as ir

from ort_recurrent.analysis.facts import Facts
from ort_recurrent.graph import layouts
from ort_recurrent.graph.nodes import attribute, op_of


def _fed_by_shape(facts: Facts, measure: ir.Node) -> set[ir.Node | None]:
    """Return the nodes at which arithmetic on a shape ends; None stands for a graph's output."""
    ends: set[ir.Node | None] = set()
    pending, seen = [measure], {measure}
    while pending:
        node = pending.pop()
        if any(facts(v).elements is None and facts(v).fill is None for v in node.outputs):
            ends.add(node)
            continue
        for output in node.outputs:
            ends |= {None} if output.is_graph_output() else set()
            pending += [reader for reader in output.consumers() if reader not in seen]
            seen.update(output.consumers())
    return ends


def reader_chain(facts: Facts, value: ir.Value) -> Iterator[tuple[ir.Node, bool]]:
    """Yield the only node that reads the value's elements, then the only one that reads that's.

    Exporters also take such values' shapes, to give a later Reshape or ReverseSequence its sizes.
    With each node comes whether all such uses end in it or before: then nothing else needs the
    values so far.
    """
    waiting: set[ir.Node | None] = set()
    while not value.is_graph_output():
        uses = [(node, index) for node, index in value.uses() if op_of(node) != "Shape"]
        if len(uses) != 1 or uses[0][1] != 0 or uses[0][0].graph is not value.graph:
            return
        for measure in value.consumers():
            waiting |= _fed_by_shape(facts, measure) if op_of(measure) == "Shape" else set()
        node = uses[0][0]
        waiting.discard(node)
        yield node, not waiting
        value = node.outputs[0]


def joined_on_features(values: list[ir.Value], layout: str) -> ir.Value | None:
    """Return the Concat of ``values`` on their axis H, if that is all that reads them."""
    readers = {node for value in values for node in value.consumers()}
    if len(readers) != 1 or any(value.is_graph_output() for value in values):
        return None
    (concat,) = readers
    if (
        op_of(concat) != "Concat"
        or list(concat.inputs) != values
        or concat.graph is not values[0].graph
    ):
        return None
    axes = layouts.axes_of(layout)
    on_features = "H" in axes and axes.index("H") - attribute(concat, "axis") in (0, len(axes))
    return concat.outputs[0] if on_features else None
