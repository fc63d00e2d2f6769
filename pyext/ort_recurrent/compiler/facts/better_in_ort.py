"""Find the nodes that stay with ORT although a program could take them, by the policy's numbers."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from ort_recurrent.compiler import policy
from ort_recurrent.compiler.facts.finder import Facts
from ort_recurrent.compiler.graph.nodes import made_by, op_of, operands, subgraphs
from ort_recurrent.compiler.graph.recurrent_node import is_recurrent
from ort_recurrent.compiler.ops.record import Trait, has_trait
from ort_recurrent.compiler.ops.table import FLOAT_LAYERS, RESHAPES, ops_with
from ort_recurrent.compiler.program.registers import LEVELS

# ORT copies or transposes the operands of these before it multiplies them.
_WORTH_IT_ALONE = ops_with(Trait.CONVOLUTION | Trait.CONTRACTION) - ops_with(Trait.QUANTIZED)
# These cost ORT no copy, but a program that has nothing else to do must make one.
_VIEWS = RESHAPES | {"Identity"}


def better_in_ort(
    facts: Facts, nodes: Sequence[ir.Node], runs_per_frame: bool
) -> dict[ir.Node, str]:
    """Return the reason for each of a graph's nodes that ORT should keep."""
    reasons = {}
    takes_quantized = runs_per_frame and not any(_needs_integer_kernel(facts, n) for n in nodes)
    for node in nodes:
        if policy.is_large_synthesis(facts, node):
            reasons[node] = "it has a long stride and few output channels, which ORT does as well"
        elif not takes_quantized and _is_quantized(facts, node):
            reasons[node] = "ORT fuses it with the quantized nodes around it"
        elif any(better_in_ort(facts, list(branch), runs_per_frame) for branch in subgraphs(node)):
            reasons[node] = "a branch has work that ORT does as well"
    return reasons


def is_worth_a_program(nodes: Sequence[ir.Node], runs_per_frame: bool) -> bool:
    """Return whether there are enough nodes. Over a sequence, only those that do work count."""
    if runs_per_frame:
        # Only as one program can a cell and its layer run for many frames or callers at once.
        has_layer = any(op_of(node) in FLOAT_LAYERS for node in nodes)
        is_cell_and_layer = has_layer and any(map(is_recurrent, nodes))
        return len(nodes) >= policy.FEWEST_NODES or is_cell_and_layer or any(map(subgraphs, nodes))
    working = [node for node in nodes if op_of(node) not in _VIEWS]
    return len(working) >= policy.FEWEST_NODES or any(
        op_of(node) in _WORTH_IT_ALONE for node in working
    )


def has_few_weights(facts: Facts, nodes: Iterable[ir.Node]) -> bool:
    """Return whether calls matter beside the nodes' products. A lookup table does not count."""
    constants = {
        facts.source(value)
        for node in nodes
        if op_of(node) != "Gather" and not all(facts(result).load for result in node.outputs)
        for value in operands(node)
        if facts(value).load
    }
    return sum(facts(value).size or 0 for value in constants) <= policy.MOST_WEIGHTS_IN_A_FRAME


def _needs_integer_kernel(facts: Facts, node: ir.Node) -> bool:
    """Return whether the node is a convolution on integers, or reads many quantized weights."""
    for value in operands(node):
        if facts(value).dtype not in LEVELS and not made_by(value, "DequantizeLinear"):
            continue
        if (facts(value).size or 0) > policy.MOST_QUANTIZED_WEIGHTS:
            return True
        is_matrix = has_trait(node, Trait.MATRIX_PRODUCT) and facts(value).load
        if is_matrix and policy.is_large_when_quantized(facts, node, value):
            return True
    return has_trait(node, Trait.CONVOLUTION | Trait.QUANTIZED)


def _is_quantized(facts: Facts, node: ir.Node) -> bool:
    """Return whether ORT may turn the node, with its neighbours, into one kernel on integers."""
    if any(facts(value).dtype in LEVELS for value in (*operands(node), *node.outputs)):
        return True
    if any(made_by(value, "DequantizeLinear", "DynamicQuantizeLinear") for value in node.inputs):
        return True
    return _ends_integer_product(node, ("Cast", "Mul", "Add"))


def _ends_integer_product(node: ir.Node | None, chain: Sequence[str]) -> bool:
    """Return whether the node is an integer product, or follows one as ``chain`` lists."""
    if node is None or op_of(node) not in chain:
        return has_trait(node, Trait.INTEGER_SUMS)
    earlier = chain[: chain.index(op_of(node))]
    return any(_ends_integer_product(value.producer(), earlier) for value in operands(node))
