"""Proving that one branch of an If can lead only to an error.

PyTorch writes `squeeze(2)` before an LSTM cell as

    y = If(size of x on axis 2 == 1) then Squeeze(x, 2) else x

so the rank of y is not known. But suppose the second branch: the LSTM then gets an input of the
wrong rank, and fails. Facts hold only for runs that do not fail, so those of y are the first's.
"""

import itertools

import onnx_ir as ir

from ort_recurrent.compiler.graph.fact import Fact, FactFinder, FactSource
from ort_recurrent.compiler.graph.nodes import (
    Declined,
    ancestors,
    attribute,
    made_by,
    op_of,
    operand,
)
from ort_recurrent.compiler.ops.table import record_of

# How many nodes after an If are searched for the one that fails.
_LOOK_AHEAD = 128


def branch_for(node: ir.Node, condition: bool) -> ir.Graph:
    branch: ir.Graph = attribute(node, "then_branch" if condition else "else_branch")
    return branch


def decided_branch(facts: FactSource, node: ir.Node) -> ir.Graph | None:
    """Return the branch that an If always takes."""
    condition = facts(operand(node)).scalar if op_of(node) == "If" else None
    return branch_for(node, condition) if isinstance(condition, bool) else None


def required_condition(facts: FactFinder, node: ir.Node) -> bool | None:
    """Return what an If's condition must be, if its branches differ in rank and one must fail."""
    pairs = zip(branch_for(node, True).outputs, branch_for(node, False).outputs, strict=True)
    if all(facts(a).rank == facts(b).rank for a, b in pairs):
        return None
    for condition in (True, False):
        if _leads_to_failure(facts, node, branch_for(node, not condition)):
            return condition
    return None


def _leads_to_failure(facts: FactFinder, node: ir.Node, branch: ir.Graph) -> bool:
    assert node.graph is not None
    supposed = facts.supposing()
    for output, result in zip(node.outputs, branch.outputs, strict=True):
        supposed.set(output, Fact(facts(result).dtype, facts(result).shape))
    from_here = itertools.dropwhile(lambda each: each is not node, node.graph)
    for later in itertools.islice(from_here, 1, _LOOK_AHEAD):
        supposed.add_node(later)
        if _must_fail(supposed, later):
            return True
    return False


def _must_fail(facts: FactSource, node: ir.Node) -> bool:
    try:
        branch = decided_branch(facts, node)
        if branch is None:
            fails = record_of(facts, node).must_fail()
        else:
            fails = any(_must_fail(facts, inner) for inner in branch)
    except Declined:
        return False
    return fails and _surely_runs(node)


def _surely_runs(node: ir.Node) -> bool:
    """Return whether ORT must run the node. It may drop one that is unread, or only measured."""
    assert node.graph is not None
    return node in ancestors(node.graph.outputs, lambda v: bool(made_by(v, "Shape", "Size")))
