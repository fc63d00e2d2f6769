"""Reading nodes and walking graphs."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import onnx_ir as ir


class Declined(Exception):
    """A rewrite cannot be proved right. The message is the reason that `explain` gives."""


def set_aside(node: ir.Node, reason: str) -> None:
    """Keep every rule from reading the node. ``reason`` continues a sentence about it."""
    node.meta["set_aside"] = reason


def why_set_aside(node: ir.Node) -> str | None:
    reason: str | None = node.meta.get("set_aside")
    return reason


def is_standard(node: ir.Node) -> bool:
    """Return whether the node is an ONNX op in a form that the rules were written for."""
    return not node.domain and not why_set_aside(node)


def op_of(node: ir.Node | None) -> str:
    """Return a standard node's op type, "domain.Op" for another's, and "" for one set aside."""
    if node is None or why_set_aside(node):
        return ""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def label(node: ir.Node) -> str:
    """Return the node's name, or else that of its first output."""
    return node.name or next((value.name for value in node.outputs if value.name), "")


def describe(node: ir.Node) -> str:
    return f"{node.op_type} node {label(node)!r}"


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {
        k: list(a.value) if isinstance(a.value, tuple) else a.value
        for k, a in node.attributes.items()
    }


def optional_input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    value = optional_input(node, index)
    if value is None:
        raise Declined(f"{describe(node)} lacks input {index}")
    return value


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def made_by(value: ir.Value | None, *ops: str) -> ir.Node | None:
    """Return the value's producer if it is one of ``ops``."""
    node = None if value is None else value.producer()
    return node if op_of(node) in ops else None


def is_used(value: ir.Value | None) -> bool:
    return value is not None and (bool(value.uses()) or value.is_graph_output())


def sole_reader(value: ir.Value) -> ir.Node | None:
    """Return the one node that reads ``value``, if it does so as its data, in the same graph."""
    uses = value.uses()
    if len(uses) != 1 or value.is_graph_output():
        return None
    ((node, index),) = uses
    return node if index == 0 and node.graph is value.graph else None


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def all_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """Yield the graph's subgraphs, innermost first, and then the graph."""
    for node in list(graph):
        for inner in subgraphs(node):
            yield from all_graphs(inner)
    yield graph


def all_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yield every node, inner graphs first. Nodes added meanwhile to a graph begun are left out."""
    for each in all_graphs(graph):
        yield from list(each)


def values_in(graph: ir.Graph) -> list[ir.Value]:
    """Return the values that the graph itself defines."""
    results = [value for node in graph for value in node.outputs]
    return [*graph.inputs, *graph.initializers.values(), *results]


def nodes_in_loops(graph: ir.Graph) -> list[ir.Node]:
    loops = (node for node in all_nodes(graph) if op_of(node) in ("Loop", "Scan"))
    return [node for loop in loops for body in subgraphs(loop) for node in body]


def reads(node: ir.Node) -> list[ir.Value]:
    """Return the node's inputs and the outer values that its subgraphs capture."""
    values = operands(node)
    for graph in subgraphs(node):
        used = [value for inner in graph for value in reads(inner)]
        values += [value for value in used if value.graph is not graph]
    return values


def ancestors(
    values: Iterable[ir.Value], stop: Callable[[ir.Value], bool] = lambda value: False
) -> set[ir.Node]:
    """Return the nodes that compute ``values``, going back no further than where ``stop`` holds."""
    found: set[ir.Node] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is not None and node not in found and not stop(value):
            found.add(node)
            pending += reads(node)
    return found
