"""Proving that one branch of an If can lead only to an error, by the rank of what it returns."""

import itertools

import onnx_ir as ir

from ort_recurrent.analysis import arguments as args
from ort_recurrent.analysis.control_flow import decided_branch
from ort_recurrent.analysis.facts import Facts
from ort_recurrent.base.signatures import GATE_COUNT
from ort_recurrent.graph.nodes import Declined, attribute, made_by, op_of, operand, operands, reads
from ort_recurrent.graph.symbols import Expr, Int

# How many nodes after an If are searched for the one that fails.
_LOOK_AHEAD = 128


def only_way_through(facts: Facts, node: ir.Node) -> ir.Graph | None:
    """Return an If's first branch if the second is a dead end, and the first fails in its place."""
    first: ir.Graph = attribute(node, "then_branch")
    second: ir.Graph = attribute(node, "else_branch")
    pairs = zip(first.outputs, second.outputs, strict=True)
    if all(facts(a).rank == facts(b).rank for a, b in pairs):
        return None
    tested = _size_tested(facts, operand(node))
    if tested is None or not any(tested in _required_sizes(facts, inner) for inner in first):
        return None
    return first if _leads_to_failure(facts, node, second) else None


def _size_tested(facts: Facts, condition: ir.Value) -> tuple[Int, int] | None:
    """Return the size and the number, if the condition is that the two are equal."""
    comparison = made_by(facts.source(condition), "Equal")
    if comparison is None:
        return None
    size, number = (facts(value).scalar for value in operands(comparison))
    if isinstance(size, int):
        size, number = number, size
    return (size, number) if isinstance(size, Expr) and isinstance(number, int) else None


def _required_sizes(facts: Facts, node: ir.Node) -> list[tuple[Int, Int]]:
    """Return sizes of the node's input, each with what it must be for the node not to fail."""
    try:
        if op_of(node) == "Squeeze":
            shape = args.shape_of(facts, operand(node))
            axes = args.fixed_list(facts, node, "axes", 1) or []
            return [(shape[args.positive_axis(axis, len(shape))], 1) for axis in axes]
        if op_of(node) == "Conv":
            x, weights = (args.shape_of(facts, operand(node, i)) for i in (0, 1))
            if len(x) == len(weights) > 2:
                return [(x[1], weights[1] * attribute(node, "group", 1))]
    except Declined:
        pass
    return []


def _leads_to_failure(facts: Facts, node: ir.Node, branch: ir.Graph) -> bool:
    """Suppose that the If takes this branch, and work through the nodes that follow from it."""
    supposed = facts.copy()
    for output, result in zip(node.outputs, branch.outputs, strict=True):
        supposed.set(output, facts(result))
    assert node.graph is not None
    after = itertools.dropwhile(lambda each: each is not node, node.graph)
    affected = set(node.outputs)
    for later in itertools.islice(after, _LOOK_AHEAD):
        if not affected.isdisjoint(reads(later)):
            affected.update(later.outputs)
            supposed.add_node(later)
            if _has_wrong_rank(supposed, later):
                return True
    return False


def _has_wrong_rank(facts: Facts, node: ir.Node) -> bool:
    op = op_of(node)
    if op == "If":
        branch = decided_branch(facts, node)
        return branch is not None and any(_has_wrong_rank(facts, inner) for inner in branch)
    required = None
    if op in GATE_COUNT:
        required = 3
    elif op in ("Conv", "ConvTranspose"):
        required = facts(operand(node, 1)).rank
    elif op in ("MaxPool", "AveragePool"):
        required = len(attribute(node, "kernel_shape")) + 2
    return required is not None and facts(operand(node)).rank not in (None, required)
