"""Move into a program the small step-wise nodes that only prepare its sliced inputs.

They then run on a chunk of steps that is in the cache, and not on the whole sequence in ORT:

    rates = Softplus(xs @ W)            for x in xs:
    for rate in rates:          ->          rate = Softplus(x @ W)
        h = h * rate                        h = h * rate

The moved nodes are the *prelude*, and what they read, here xs, its *roots*.
"""

import onnx_ir as ir

from ort_recurrent.compiler import policy
from ort_recurrent.compiler.facts.finder import Facts
from ort_recurrent.compiler.graph.nodes import Declined, operands, reads, subgraphs
from ort_recurrent.compiler.loops.form import Recurrence, SlicedInput
from ort_recurrent.compiler.ops.axes import Kept, Window
from ort_recurrent.compiler.ops.compiler import why_not_compiled
from ort_recurrent.compiler.ops.table import record_of


def _is_stepwise(facts: Facts, node: ir.Node, port: SlicedInput) -> bool:
    """Return whether each step of the result comes from that step of the inputs, and constants."""
    record, time = record_of(facts, node), Kept(port.axis)
    steps = (facts(port.outer).shape or ())[port.axis]
    if len(node.outputs) > 1 or record.result.load or subgraphs(node):
        return False
    if record.result_shape()[port.axis : port.axis + 1] != (steps,):
        return False
    for index, value in enumerate(node.inputs):
        if value is None:
            continue
        fact, uses = facts(value), record.axes(index)
        # Integers may be sizes, the number of steps among them. A window is not small work.
        is_data = fact.dtype in (ir.DataType.FLOAT, ir.DataType.BOOL)
        if not is_data or any(isinstance(use, Window) for use in uses):
            return False
        size_along_time = record.input_shape(index)[uses.index(time)] if time in uses else 1
        if fact.load:
            fits = size_along_time == 1 and (fact.size or 0) <= policy.MOST_SUNK_WEIGHTS
        else:
            fits = size_along_time == steps and uses[port.axis : port.axis + 1] == [time]
        if not fits:
            return False
    return not why_not_compiled(facts, [node])


def sink_preludes(r: Recurrence) -> tuple[list[ir.Value], list[ir.Node]]:
    """Return the roots, which are to be sliced as the recurrence's own inputs are, and the prelude.

    The recurrence's ports on the prelude's results must then be read from it.
    """
    # Before an exit, a program does no work for many steps at once.
    if not r.sliced_inputs or r.continue_while:
        return [], []
    facts, first = r.editor.facts, r.sliced_inputs[0]
    # A chain's body lies in the same graph as its prelude, and may read from it directly.
    if not subgraphs(r.anchor) or facts(first.outer).shape is None:
        return [], []
    if any((port.axis, port.reverse) != (first.axis, first.reverse) for port in r.sliced_inputs):
        return [], []
    used = [value for node in r.nodes for value in reads(node)]
    used += r.results() + [state.initial for state in r.states]
    whole, sliced = set(map(facts.source, used)), [port.outer for port in r.sliced_inputs]

    def stays(value: ir.Value) -> bool:
        node = value.producer()
        if node is None or node.graph is not r.anchor.graph or value.is_graph_output():
            return True
        stepped = [each for each in (*operands(node), value) if not facts(each).load]
        if any(facts.source(each) is not each or each in whole for each in stepped):
            return True
        try:
            return not _is_stepwise(facts, node, first)
        except Declined:
            return True

    # A node moves only after all of its readers have, so the search ends at a value that is shared,
    # as in a stack of residual layers. Reads in the body are the ports themselves.
    moved = {r.anchor, *(port.inner.producer() for port in r.sliced_inputs)}
    prelude, pending = [], list(sliced)
    while pending:
        value = pending.pop()
        node = value.producer()
        if node and node not in moved and moved.issuperset(value.consumers()) and not stays(value):
            moved.add(node)
            prelude.append(node)
            pending += operands(node)
    prelude.reverse()
    read = dict.fromkeys(value for node in prelude for value in operands(node))
    made = {node.outputs[0] for node in prelude}
    return [v for v in read if v not in made and not facts(v).load], prelude
