"""Lift each Loop and Scan, into a sequence op if it is one cell and a TensorIterator if not."""

import contextlib

import onnx_ir as ir

from ort_recurrent.editing.editor import Decision, Editor
from ort_recurrent.graph.nodes import (
    Declined,
    attribute,
    describe,
    label,
    op_of,
    subgraphs,
    why_set_aside,
)
from ort_recurrent.graph.recurrent_node import RecurrentNode
from ort_recurrent.passes.flat_cells import recognise_flat_cells
from ort_recurrent.recurrence.emit_iterator import emit_iterator
from ort_recurrent.recurrence.emit_sequence import emit_sequence
from ort_recurrent.recurrence.fold_ports import fold_ports
from ort_recurrent.recurrence.form import Recurrence
from ort_recurrent.recurrence.lift_loop import lift_loop
from ort_recurrent.recurrence.lift_scan import lift_scan


def rewrite_loops(editor: Editor) -> None:
    _visit(editor, editor.model.graph)
    editor.tidy()


def _visit(editor: Editor, graph: ir.Graph) -> bool:
    changed = False
    for node in list(graph):
        if changed:
            editor.facts.add_node(node)  # more is known about what a loop's op returns
        for inner in subgraphs(node):
            _visit(editor, inner)
        if op_of(node) in ("Loop", "Scan"):
            with editor.deciding(label(node), node.op_type) as decision:
                _rewrite(editor, node, decision)
                changed = True
    return changed


def lift(editor: Editor, node: ir.Node) -> Recurrence:
    return (lift_loop if op_of(node) == "Loop" else lift_scan)(editor, node)


def _rewrite(editor: Editor, node: ir.Node, decision: Decision) -> None:
    for inner in attribute(node, "body"):
        if reason := why_set_aside(inner):
            raise Declined(f"{describe(inner)} {reason}")
    recurrence = lift(editor, node)
    if not emit_if_one_cell(recurrence, decision):
        if recognise_flat_cells(editor, attribute(node, "body")):
            recurrence = lift(editor, node)
        emit_compiled(recurrence, decision)


def _adopt(r: Recurrence, new: ir.Node, decision: Decision) -> None:
    r.editor.succeed(new, r.anchor, *r.nodes, decision=decision)


def emit_if_one_cell(r: Recurrence, decision: Decision) -> bool:
    fold_ports(r)
    with contextlib.suppress(Declined):
        new = emit_sequence(r)
        decision.sizes = RecurrentNode.read(new).summary(r.editor.facts)
        _adopt(r, new, decision)
        return True
    return False


def emit_compiled(r: Recurrence, decision: Decision) -> None:
    fold_ports(r)
    facts, first = r.editor.facts, r.slices[0]
    steps = (facts(first.outer).shape or [None] * (first.axis + 1))[first.axis]
    sizes = {"T": steps}
    if r.states:
        sizes["H"] = (facts(r.states[0].inner).shape or [1])[-1]
    decision.sizes = {name: size if isinstance(size, int) else None for name, size in sizes.items()}
    _adopt(r, emit_iterator(r), decision)
