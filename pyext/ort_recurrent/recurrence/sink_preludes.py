"""Move into a program the small step-wise nodes that only prepare its sliced inputs.

They then run on a chunk of steps that is in the cache, and not on the whole sequence in ORT.
"""

import dataclasses

import onnx_ir as ir

from ort_recurrent.analysis.facts import Facts
from ort_recurrent.analysis.shapes import BROADCASTING, UNARY
from ort_recurrent.graph.nodes import ancestors, op_of, operand, operands, reads, subgraphs
from ort_recurrent.program.lowerings import LOWERINGS
from ort_recurrent.recurrence.form import Recurrence, Sliced

# A larger matrix wants more rows at once than a chunk may have.
_MAX_MATRIX_ELEMENTS = 1 << 15


def _is_stepwise(facts: Facts, node: ir.Node, port: Sliced) -> bool:
    """Return whether each step of the result comes from that step of the inputs, and constants."""
    op, steps = op_of(node), (facts(port.outer).shape or ())[port.axis]
    rank = facts(port.outer).rank or 0
    if op == "MatMul":
        matrix = facts(operand(node, 1))
        if (
            port.axis + 1 == rank
            or matrix.rank != 2
            or not matrix.load
            or (matrix.size or 0) > _MAX_MATRIX_ELEMENTS
        ):
            return False
    elif op not in LOWERINGS or op not in (*UNARY, *BROADCASTING):
        return False
    for value in (*operands(node)[: 1 if op == "MatMul" else None], *node.outputs):
        fact = facts(value)
        if fact.shape is None or fact.dtype not in (ir.DataType.FLOAT, ir.DataType.BOOL):
            return False
        size = ((1,) * rank + fact.shape)[port.axis - rank]
        if size != 1 if fact.load else (size, fact.rank) != (steps, rank):
            return False
    return not facts(node.outputs[0]).load


def sink_preludes(r: Recurrence) -> tuple[list[Sliced], list[ir.Node]]:
    """Return ports for what the moved nodes read, each keeping its axis, and those nodes in order.

    The recurrence's own ports on their results must then be read from them.
    """
    facts, first = r.editor.facts, r.slices[0]
    # A chain's body lies in the same graph as its prelude, and may read from it directly.
    if (
        not subgraphs(r.anchor)
        or facts(first.outer).shape is None
        or any((p.axis, p.reverse) != (first.axis, first.reverse) for p in r.slices)
    ):
        return [], []
    used = [v for node in r.nodes for v in reads(node)] + [p.inner for p in r.stacked]
    whole = set(
        map(facts.source, used + [v for state in r.states for v in (state.initial, state.next)])
    )

    def stays(value: ir.Value) -> bool:
        node = value.producer()
        if (
            node is None
            or node.graph is not r.anchor.graph
            or value.is_graph_output()
            or not _is_stepwise(facts, node, first)
        ):
            return True
        fed = [v for v in (*operands(node), value) if not facts(v).load]
        return any(facts.source(v) is not v or v in whole for v in fed)

    moved = ancestors([port.outer for port in r.slices], stays)
    # Reads in the body are the ports themselves.
    harmless = {r.anchor, *(port.inner.producer() for port in r.slices)}
    while shared := {
        node for node in moved if not (moved | harmless).issuperset(node.outputs[0].consumers())
    }:
        moved -= shared
    moved = ancestors(
        [port.outer for port in r.slices], lambda value: value.producer() not in moved
    )
    nodes = [node for node in r.anchor.graph or () if node in moved] if moved else []
    roots = dict.fromkeys(
        v
        for node in nodes
        for v in operands(node)
        if v.producer() not in moved and not facts(v).load
    )
    return [
        dataclasses.replace(first, outer=v, inner=v, keeps_axis=True, is_counter=False)
        for v in roots
    ], nodes
