"""Inline each If whose condition follows from constants and shapes.

PyTorch writes `squeeze(axis)` as an If on that axis's size, and a cell's test for a missing batch
axis as one on the rank. Cells, layouts and state pairs can only be followed once those have gone.
"""

from collections import Counter

import onnx_ir as ir

from ort_recurrent.compiler.editing.editor import Editor, graph_of
from ort_recurrent.compiler.facts.dead_ends import decided_branch
from ort_recurrent.compiler.graph.nodes import all_graphs, subgraphs, values_in


def inline_decided_branches(editor: Editor) -> None:
    _Inliner(editor).visit(editor.model.graph)


class _Inliner:
    def __init__(self, editor: Editor) -> None:
        self.editor, self.facts = editor, editor.facts
        self.name_counts: Counter[tuple[type, str | None]] = Counter()
        for graph in all_graphs(editor.model.graph):
            self.name_counts.update((type(item), item.name) for item in (*graph, *values_in(graph)))

    def visit(self, graph: ir.Graph) -> None:
        pending = list(reversed(graph))
        while pending:
            node = pending.pop()
            if self.editor.facts_are_stale:
                self.facts.add_node(node)  # more is known after an If that has gone
            if (branch := decided_branch(self.facts, node)) is not None:
                pending += reversed(self._inline(node, branch))
            else:
                for inner in subgraphs(node):
                    self.visit(inner)

    def _inline(self, node: ir.Node, branch: ir.Graph) -> list[ir.Node]:
        """Replace an If by one of its branches, and return the nodes that have moved."""
        results = list(branch.outputs)
        moved = list(branch)
        constants = list(branch.initializers.values())
        branch.outputs.clear()
        branch.initializers.clear()
        branch.remove(moved)
        # Sibling graphs may use the same names.
        named: list[ir.Value | ir.Node] = [*constants, *moved]
        for item in named + [value for each in moved for value in each.outputs]:
            if item.name and self.name_counts[type(item), item.name] > 1:
                item.name = self.editor.fresh_name(item.name)
        for value in constants:
            graph_of(node).register_initializer(value)
        graph_of(node).insert_before(node, moved)
        for old, new in zip(node.outputs, results, strict=True):
            self.editor.replace(old, new)
        return moved
