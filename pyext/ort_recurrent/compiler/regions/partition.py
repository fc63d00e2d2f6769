"""Divide a graph's nodes into groups that can each become one node, without making a cycle.

    a = Relu(x);  b = TopK(a);  c = Add(a, b)

If TopK is a *barrier*, which must stay a node of its own, then Relu and Add cannot be one node: it
would both feed TopK and wait for it. So each node gets a *depth*, the most barriers on any path to
it. Here Relu has depth 0 and Add depth 1. No path between two nodes of one depth has a barrier.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

import onnx_ir as ir

from ort_recurrent.compiler.graph.nodes import reads


def _producers(node: ir.Node) -> list[ir.Node]:
    return [producer for value in reads(node) if (producer := value.producer()) is not None]


def group_by_depth(
    nodes: Sequence[ir.Node], members: Collection[ir.Node], barriers: Collection[ir.Node]
) -> list[list[ir.Node]]:
    """Return the ``members`` of each depth, in order. ``nodes`` are all the graph's.

    Those that are neither members nor barriers, such as arithmetic on shapes, add no depth.
    """
    depths: dict[ir.Node, int] = {}
    readers: defaultdict[ir.Node, list[ir.Node]] = defaultdict(list)
    for node in nodes:
        depth = 0
        for producer in _producers(node):
            if producer in depths:
                depth = max(depth, depths[producer] + (1 if producer in barriers else 0))
                readers[producer].append(node)
        depths[node] = depth

    # A node that only prepares the input of a later depth, such as a state, moves up to it.
    for node in reversed(nodes):
        is_returned = any(value.is_graph_output() for value in node.outputs)
        feeds_only_members = all(reader in members for reader in readers[node])
        if node in members and readers[node] and feeds_only_members and not is_returned:
            depths[node] = min(depths[reader] for reader in readers[node])

    by_depth: defaultdict[int, list[ir.Node]] = defaultdict(list)
    for node in nodes:
        if node in members:
            by_depth[depths[node]].append(node)
    return [by_depth[depth] for depth in sorted(by_depth)]


def connected_parts(nodes: Sequence[ir.Node]) -> list[list[ir.Node]]:
    """Return the groups of nodes that pass values among themselves, each in order."""
    neighbours: dict[ir.Node, list[ir.Node]] = {node: [] for node in nodes}
    for node in nodes:
        for producer in _producers(node):
            if producer in neighbours:
                neighbours[node].append(producer)
                neighbours[producer].append(node)
    first_of_part: dict[ir.Node, ir.Node] = {}
    parts: defaultdict[ir.Node, list[ir.Node]] = defaultdict(list)
    for node in nodes:
        pending = [node]
        while pending:
            reached = pending.pop()
            if reached not in first_of_part:
                first_of_part[reached] = node
                pending += neighbours[reached]
        parts[first_of_part[node]].append(node)
    return list(parts.values())
