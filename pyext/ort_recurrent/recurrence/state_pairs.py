"""Find the model's inputs that are state, and the outputs that hold their next values.

An input is paired with an output of its shape if, through nodes that only move values, every state
that it starts ends up there. With h, c = state[0], state[1] before an LSTM and
new_state = stack(h2, c2) after it, both states start in `state` and reach `new_state`.
"""

from collections import defaultdict

import onnx_ir as ir

from ort_recurrent.analysis.facts import Facts
from ort_recurrent.analysis.moves import MOVING_OPS, moved_from
from ort_recurrent.base.signatures import DOMAIN
from ort_recurrent.base.state_metadata import StatePair, names_match
from ort_recurrent.editing.editor import Editor
from ort_recurrent.graph import layouts
from ort_recurrent.graph.nodes import all_nodes, ancestors, op_of, operands, subgraphs
from ort_recurrent.graph.symbols import could_be_equal
from ort_recurrent.recurrence.ports import ports_of


def _destinations(value: ir.Value, after_branch: dict[ir.Value, ir.Value]) -> set[ir.Value]:
    reached, pending = {value}, [value]
    while pending:
        value = pending.pop()
        later = [v for node in value.consumers() if op_of(node) in MOVING_OPS for v in node.outputs]
        later += [after_branch[value]] if value in after_branch else []
        pending += set(later) - reached
        reached.update(later)
    return reached


def _could_be_alike(facts: Facts, a: ir.Value, b: ir.Value) -> bool:
    first, second = facts(a), facts(b)
    if first.dtype != second.dtype:
        return False
    return first.shape is None or second.shape is None or could_be_equal(first.shape, second.shape)


def _is_rival(facts: Facts, state: ir.Value, output: ir.Value, finals: set[ir.Value]) -> bool:
    """Return whether the output may be the real next state, adjusted after the cell."""
    if not _could_be_alike(facts, state, output):
        return False
    if names_match(state.name or "", output.name or ""):
        return True
    nodes = ancestors([output], finals.__contains__)
    return any(
        state in operands(node) and op_of(node) not in ("Shape", *MOVING_OPS) for node in nodes
    )


def _is_doubtful(
    facts: Facts, state: ir.Value, output: ir.Value, others: set[ir.Value], finals: set[ir.Value]
) -> bool:
    """Return whether the graph leaves it open that one of the other outputs is the next state."""
    if names_match(state.name or "", output.name or ""):
        return False
    computed = [other for other in others if moved_from(other) not in finals]
    return any(_could_be_alike(facts, state, other) for other in computed)


def _batch_axis(facts: Facts, state: ir.Value, initial: ir.Value, layout: str) -> int | None:
    if "N" in layout and initial is state:
        return layout.index("N")
    rows = layouts.sizes_in(layout, facts(initial).shape).get("N", 1)
    shape = facts(state).shape or ()
    return shape.index(rows) if not isinstance(rows, int) and rows in shape else None


def find_state_pairs(editor: Editor) -> dict[str, StatePair]:
    graph, facts = editor.model.graph, editor.facts
    nodes = list(all_nodes(graph))
    after_branch = {
        inner: outer
        for node in nodes
        if op_of(node) == "If"
        for branch in subgraphs(node)
        for inner, outer in zip(branch.outputs, node.outputs, strict=False)
    }
    candidates: defaultdict[ir.Value, list[ir.Value]] = defaultdict(lambda: list(graph.outputs))
    axes: defaultdict[ir.Value, set[int | None]] = defaultdict(set)
    ports = {node: ports_of(editor, node) for node in nodes if node.domain == DOMAIN}
    states = {node: each.states for node, each in ports.items() if each and each.states}
    for carried in (carried for each in states.values() for carried in each):
        state = moved_from(carried.initial)
        if carried.final is not None and state.graph is graph and state.is_graph_input():
            reached = _destinations(carried.final, after_branch)
            candidates[state] = [
                v for v in candidates[state] if v in reached and _could_be_alike(facts, state, v)
            ]
            axes[state].add(_batch_axis(facts, state, carried.initial, carried.layout))
    unclaimed = set(graph.outputs) - {found[0] for found in candidates.values() if len(found) == 1}
    finals = {value for node in states for value in node.outputs}
    pairs = {}
    for state, outputs in candidates.items():
        if len(outputs) != 1 or any(_is_rival(facts, state, v, finals) for v in unclaimed):
            continue
        axis = axes[state].pop() if len(axes[state]) == 1 else None
        is_doubtful = _is_doubtful(facts, state, outputs[0], unclaimed, finals)
        pairs[state.name or ""] = StatePair(outputs[0].name or "", axis, is_doubtful)
    return pairs
