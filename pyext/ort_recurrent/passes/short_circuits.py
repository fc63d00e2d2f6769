"""Give one shape to the two sides of an `a and b` that only serves as a condition.

TorchScript exports it as an If, one branch of which may give shape [1] and the other a scalar. A
condition may have either shape, but a program needs to know which.
"""

import onnx_ir as ir

from ort_recurrent.editing.editor import Editor
from ort_recurrent.graph.loop_node import LoopNode
from ort_recurrent.graph.nodes import all_nodes, is_used, op_of, subgraphs

# Casts and negations, between an If and the test of its result.
_LONGEST_WAY = 8


def unify_short_circuits(editor: Editor) -> None:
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
    if depth > _LONGEST_WAY or (value.is_graph_output() and value not in exits):
        return False
    return all(
        _is_only_tested(reader.outputs[0], exits, depth + 1)
        if op_of(reader) in ("Cast", "Identity", "Not")
        else op_of(reader) == "If"
        for reader in value.consumers()
    )
