"""Dividing a graph's nodes into groups that can each become one node, without making a cycle.

    a = Relu(x);  b = TopK(a);  c = Add(a, b)

If TopK is a *barrier*, which must stay a node of its own, then Relu and Add cannot be one node: it
would both feed TopK and wait for it. So each node gets a *level*, the most barriers on any path to
it. Here Relu has level 0 and Add level 1. No path between two nodes of one level has a barrier.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

import onnx_ir as ir

from ort_recurrent.compiler.graph.nodes import reads


def _producers(node: ir.Node) -> list[ir.Node]:
    return [producer for value in reads(node) if (producer := value.producer()) is not None]


def levels_of(
    nodes: Sequence[ir.Node], members: Collection[ir.Node], barriers: Collection[ir.Node]
) -> list[list[ir.Node]]:
    """Return the ``members`` by level, each level in order. ``nodes`` are all the graph's.

    Those that are neither members nor barriers, such as arithmetic on shapes, add no level.
    """
    levels: dict[ir.Node, int] = {}
    readers: defaultdict[ir.Node, list[ir.Node]] = defaultdict(list)
    for node in nodes:
        level = 0
        for producer in _producers(node):
            if producer in levels:
                level = max(level, levels[producer] + (1 if producer in barriers else 0))
                readers[producer].append(node)
        levels[node] = level

    # A node that only prepares the input of a later level, such as a state, moves up to it.
    for node in reversed(nodes):
        is_returned = any(value.is_graph_output() for value in node.outputs)
        feeds_only_members = all(reader in members for reader in readers[node])
        if node in members and readers[node] and feeds_only_members and not is_returned:
            levels[node] = min(levels[reader] for reader in readers[node])

    by_level: defaultdict[int, list[ir.Node]] = defaultdict(list)
    for node in nodes:
        if node in members:
            by_level[levels[node]].append(node)
    return [by_level[level] for level in sorted(by_level)]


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
