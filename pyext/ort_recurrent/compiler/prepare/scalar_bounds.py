"""Give scalar shapes to trip counts, conditions and the bounds of slices, as programs need."""

import onnx_ir as ir

from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.graph.loop_node import LoopNode
from ort_recurrent.compiler.graph.nodes import (
    all_nodes,
    is_used,
    made_by,
    op_of,
    operand,
    operands,
    subgraphs,
)
from ort_recurrent.compiler.ops.table import COMPARISONS

_ELEMENTWISE = (*COMPARISONS, "Add", "And", "Cast", "Div", "Identity", "Mul", "Neg", "Not", "Sub")
_MOST_CASTS = 8  # and negations, from an If to the test of its result


def pin_scalar_bounds(editor: Editor) -> None:
    """Reshape to scalars the model's inputs that give a Loop its trip count or condition.

    ORT lets such an input have any shape. But a Loop fails unless its trip count and its condition
    have one element each, and then so has all that they are computed from. So these, and the loop's
    exit, may as well be computed from the input reshaped to a scalar.
    """
    for node in list(all_nodes(editor.model.graph)):
        if op_of(node) == "Loop":
            _pin(editor, LoopNode(node))


def pin_scalar_offsets(editor: Editor) -> None:
    """Reshape to scalars the model's inputs that are unsqueezed to give a Slice its bounds.

    A Slice fails unless its bounds are vectors, so then all that they come from are scalars.
    """
    graph = editor.model.graph
    pending = []
    for node in graph:
        for bound in operands(node)[1:3] if op_of(node) == "Slice" else ():
            if unsqueeze := made_by(bound, "Unsqueeze"):
                pending.append(operand(unsqueeze))
    seen = set()
    while pending:
        value = pending.pop()
        if value in seen or editor.facts(value).rank is not None:
            continue
        seen.add(value)
        if value.is_graph_input():
            uses, scalar = list(value.uses()), editor.as_scalar(graph[0], value)
            for reader, index in uses:
                reader.replace_input_with(index, scalar)
            editor.note_change()
        elif maker := made_by(value, *_ELEMENTWISE):
            pending += operands(maker)


def _pin(editor: Editor, view: LoopNode) -> None:
    loop, body = view.node, view.body
    copies: dict[ir.Value, ir.Value] = {}

    def pinned(value: ir.Value, is_enforced: bool) -> ir.Value:
        if value in copies or editor.facts(value).rank is not None:
            return copies.get(value, value)
        copies[value] = value
        if is_enforced and value.is_graph_input() and value.graph is editor.model.graph:
            copies[value] = editor.as_scalar(loop, value)
        elif node := made_by(value, *_ELEMENTWISE):
            inputs = [pinned(each, is_enforced) for each in operands(node)]
            if inputs != operands(node):
                before = node if node.graph is body else loop
                copy = editor.add_node(before, node.op_type, inputs, node.attributes)
                copies[value] = copy.outputs[0]
        return copies[value]

    for index, value in enumerate((view.trip_count, view.condition)):
        if value is not None and (new := pinned(value, is_enforced=True)) is not value:
            loop.replace_input_with(index, new)
            editor.note_change()
    # The body may never run, so it proves nothing about an input that only it reads.
    goes_on = view.continue_while
    if (new := pinned(goes_on, is_enforced=False)) is not goes_on and new.graph is body:
        new.type, new.shape = goes_on.type, goes_on.shape
        body.outputs[0] = new


def unify_short_circuits(editor: Editor) -> None:
    """Give one shape to the two sides of an `a and b` that only serves as a condition.

    TorchScript exports it as an If, one branch of which may give shape [1] and the other a scalar.
    """
    nodes = list(all_nodes(editor.model.graph))
    loops = [LoopNode(node) for node in nodes if op_of(node) == "Loop"]
    # A step is also given the condition that let it run, so it must not look at that.
    exits = {
        loop.continue_while
        for loop in loops
        if not is_used(loop.inner_condition)
        and list(loop.body.outputs).count(loop.continue_while) == 1
    }
    for node in nodes:
        for index, output in enumerate(node.outputs if op_of(node) == "If" else ()):
            a, b = (editor.facts(branch.outputs[index]) for branch in subgraphs(node))
            are_single = a.dtype == ir.DataType.BOOL and a.size == b.size == 1
            if are_single and a.rank != b.rank and _is_only_tested(output, exits):
                for branch in subgraphs(node):
                    _make_scalar(editor, branch, index)


def _make_scalar(editor: Editor, branch: ir.Graph, index: int) -> None:
    # A branch may have no node before which to add one.
    copy = ir.Value(name=editor.fresh_name("condition"), type=ir.TensorType(ir.DataType.BOOL))
    branch.append(identity := ir.node("Identity", [None], outputs=[copy]))
    identity.replace_input_with(0, editor.as_scalar(identity, branch.outputs[index]))
    branch.outputs[index] = copy
    editor.note_change()


def _is_only_tested(value: ir.Value, exits: set[ir.Value], depth: int = 0) -> bool:
    if depth > _MOST_CASTS or (value.is_graph_output() and value not in exits):
        return False
    return all(
        _is_only_tested(reader.outputs[0], exits, depth + 1)
        if op_of(reader) in ("Cast", "Identity", "Not")
        else op_of(reader) == "If"
        for reader in value.consumers()
    )
