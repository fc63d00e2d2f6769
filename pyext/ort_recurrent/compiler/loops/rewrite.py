"""Lift each Loop and Scan, into a sequence op if it is one cell and a TensorIterator if not."""

import onnx_ir as ir

from ort_recurrent.compiler.cells.flat_cells import replace_cells_in
from ort_recurrent.compiler.editing.editor import Editor, sweep
from ort_recurrent.compiler.editing.report import Decision
from ort_recurrent.compiler.facts.finder import Facts
from ort_recurrent.compiler.graph.nodes import (
    Declined,
    all_graphs,
    all_nodes,
    attribute,
    describe,
    is_used,
    label,
    op_of,
    reads,
    subgraphs,
    why_set_aside,
)
from ort_recurrent.compiler.loops.batches import runs_in_batches
from ort_recurrent.compiler.loops.emit import emit_compiled, emit_if_one_cell
from ort_recurrent.compiler.loops.lift import lift
from ort_recurrent.compiler.loops.lists import simplify_lists
from ort_recurrent.compiler.ops.arguments import UnknownRank
from ort_recurrent.compiler.ops.record import RECORDS


def rewrite_loops(editor: Editor) -> None:
    _visit(editor, editor.model.graph)


def _visit(editor: Editor, graph: ir.Graph) -> bool:
    """Rewrite a graph's loops, the innermost first. Return whether any was rewritten."""
    changed = False
    for node in list(graph):
        if node.graph is None:
            continue  # it joined a list that an earlier loop no longer makes
        if changed:
            editor.facts.add_node(node)  # more is known about what a loop's op returns
        if runs_in_batches(node):
            continue
        list_fault = None
        if op_of(node) == "Loop" and node in editor.facts.loops:
            node, list_fault = simplify_lists(editor, node)
        inner_changed = [_visit(editor, inner) for inner in subgraphs(node)]
        if any(inner_changed):
            editor.facts.add_node(node)
            changed = True
        if op_of(node) in ("Loop", "Scan"):
            with editor.report.deciding(label(node), node.op_type) as decision:
                if list_fault:
                    raise list_fault
                try:
                    _rewrite(editor, node, decision)
                except UnknownRank as unknown:
                    cause = _cause_of_unknown_rank(editor.facts, node, unknown.value)
                    raise Declined(f"{cause}, so {unknown}" if cause else str(unknown)) from None
                changed = True
    if changed and graph is not editor.model.graph:
        graph.sort()
        sweep(graph)
    return changed


def _rewrite(editor: Editor, node: ir.Node, decision: Decision) -> None:
    body: ir.Graph = attribute(node, "body")
    for inner in body:
        if reason := why_set_aside(inner):
            raise Declined(f"{describe(inner)} {reason}")
    for inner in all_nodes(body):
        if runs_in_batches(inner):
            raise Declined(
                "nothing bounds the steps of a loop inside it, which ORT must be able to stop"
            )
        if op_of(inner) in ("Loop", "Scan") and any(map(is_used, inner.outputs)):
            raise Declined(f"its inner loop {label(inner)!r} stays")
    recurrence = lift(editor, node)
    if emit_if_one_cell(recurrence, decision):
        return
    # Cells within a larger body become cell ops, and the body is then read afresh.
    if sum(replace_cells_in(editor, graph) for graph in list(all_graphs(body))):
        body.sort()
        sweep(body)
        recurrence = lift(editor, node)
    emit_compiled(recurrence, decision)


def _cause_of_unknown_rank(facts: Facts, loop: ir.Node, value: ir.Value) -> str | None:
    """Return a clause that names the input or node from which a value has its unknown rank."""
    (body,) = subgraphs(loop)
    # A Loop's body takes one input more than it gives before its states: the step's number.
    results = body.outputs if op_of(loop) == "Scan" else [None, *body.outputs]
    fed_by = {inner: pair for inner, *pair in zip(body.inputs, loop.inputs, results, strict=False)}
    pending: list[ir.Value | None] = [value]
    seen = set()
    while pending:
        each = pending.pop()
        if each is None or each in seen or facts(each).rank is not None:
            continue
        seen.add(each)
        node = each.producer()
        if node is None and each not in fed_by:
            return f"ORT lets the input {each.name!r} have any shape"
        if node is None:
            pending += fed_by[each]
        elif op_of(node) not in RECORDS or all(facts(v).rank is not None for v in reads(node)):
            return f"nothing says what rank {describe(node)} gives"
        else:
            pending += reads(node)
    return None
