"""Inline each If in a loop's body whose condition follows from shapes.

PyTorch writes `squeeze(axis)` as an If on that axis's size.
"""

import onnx_ir as ir

from ort_recurrent.analysis.control_flow import decided_branch
from ort_recurrent.editing.editor import Editor, graph_of
from ort_recurrent.graph.nodes import nodes_in_loops


def inline_decided_branches(editor: Editor) -> None:
    for node in nodes_in_loops(editor.model.graph):
        if (branch := decided_branch(editor.facts, node)) is not None:
            _inline(editor, node, branch)


def _inline(editor: Editor, node: ir.Node, branch: ir.Graph) -> None:
    results = list(branch.outputs)
    moved = list(branch)
    constants = list(branch.initializers.values())
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(moved)
    # Sibling graphs may use the same names.
    named: list[ir.Value | ir.Node] = [*constants, *moved]
    for item in named + [value for each in moved for value in each.outputs]:
        item.name = item.name and editor.fresh_name(item.name)
    for value in constants:
        graph_of(node).register_initializer(value)
    graph_of(node).insert_before(node, moved)
    for old, new in zip(node.outputs, results, strict=True):
        editor.replace(old, new)
