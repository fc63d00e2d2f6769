"""Find the nodes that stay with ORT although a program could take them, by `costs` and `policy`."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from ort_recurrent.base.signatures import DOMAIN
from ort_recurrent.compiler import costs, policy
from ort_recurrent.compiler.facts.finder import Facts
from ort_recurrent.compiler.graph.nodes import made_by, op_of, operand, operands, subgraphs
from ort_recurrent.compiler.graph.recurrent_node import is_recurrent
from ort_recurrent.compiler.ops.record import Trait, has_trait
from ort_recurrent.compiler.ops.table import FLOAT_LAYERS, ops_with
from ort_recurrent.compiler.program.registers import LEVELS

# A step may run for several frames or callers at once, which share its program's fixed cost.
_SHARE_OF_A_FRAME = 0.75
# The ops that round by scales which the model holds. ORT fuses whole chains of these.
_STATIC = {"QuantizeLinear"} | ops_with(Trait.QUANTIZED) - ops_with(Trait.INTEGER_SUMS)


def better_in_ort(
    facts: Facts, nodes: Sequence[ir.Node], runs_per_frame: bool
) -> dict[ir.Node, str]:
    """Return the reason for each of a graph's nodes that ORT should keep."""
    reasons = {}
    is_dynamic = not any(op_of(node) in _STATIC for node in nodes)
    needs_ort = any(_needs_integer_kernel(facts, node) for node in nodes)
    takes_quantized = (runs_per_frame or is_dynamic) and not needs_ort
    for node in nodes:
        if not takes_quantized and _is_quantized(facts, node):
            reasons[node] = "ORT fuses it with the quantized nodes around it"
        elif any(better_in_ort(facts, list(branch), runs_per_frame) for branch in subgraphs(node)):
            reasons[node] = "a branch has work that ORT does as well"
    return reasons


def slower_in_a_program(facts: Facts, nodes: Iterable[ir.Node]) -> dict[ir.Node, str]:
    """Return the reason for each node that would lose more than a split of its region costs."""
    reasons = {}
    for node in nodes:
        estimate = costs.Estimate.of(costs.work_of(facts, node))
        # A split also ends the fusing and the caching around the node, so the loss must be sure.
        if estimate.in_a_program > costs.ERROR * (estimate.in_ort + _cost_of_split(facts, node)):
            reasons[node] = f"in a program it would take {estimate}"
    return reasons


def beyond_weight_budget(facts: Facts, nodes: Sequence[ir.Node]) -> dict[ir.Node, str]:
    """Return the reason for each layer whose weights find no room, as others gain more a byte."""
    packed = {
        node: facts.source(weights)
        for node in nodes
        if (weights := costs.weights_or_factor(node)) and facts(weights).load
        if facts(weights).size and not facts(node.outputs[0]).load
    }
    sizes = {weights: _bytes(facts, weights) for weights in packed.values()}
    # The recurrences are ours already, so their weights come first.
    ours = {value for node in nodes if node.domain == DOMAIN for value in operands(node)}
    room = policy.WEIGHT_BUDGET - sum(_bytes(facts, value) for value in ours if facts(value).load)
    if sum(sizes.values()) <= room:
        return {}

    def gain_for_a_byte(node: ir.Node) -> float:
        gain = costs.Estimate.of(costs.work_of(facts, node)).gain + _cost_of_split(facts, node)
        return gain / sizes[packed[node]]

    reason = (
        f"we pack {policy.WEIGHT_BUDGET >> 20} MiB of a large model's weights, "
        "and other layers gain more for each byte"
    )
    reasons = {}
    # Layers that share weights each count, since they may end up in different programs.
    for node in sorted(packed, key=gain_for_a_byte, reverse=True):
        if sizes[packed[node]] <= room:
            room -= sizes[packed[node]]
        else:
            reasons[node] = reason
    return reasons


def why_no_gain(
    facts: Facts, region: Sequence[ir.Node], results: Iterable[ir.Value], runs_per_frame: bool
) -> str | None:
    """Return why a region is not worth a program, or None if it is expected to gain."""
    if any(has_trait(node, Trait.RECURRENT_LAYER) for node in region):
        return None
    work = costs.work_of_region(facts, region, results)
    if runs_per_frame:
        # Only as one program can a cell and its layer run for many frames or callers at once.
        has_layer = any(op_of(node) in FLOAT_LAYERS for node in region)
        if (has_layer and any(map(is_recurrent, region))) or any(map(subgraphs, region)):
            return None
        work = work._replace(regions=_SHARE_OF_A_FRAME)
    estimate = costs.Estimate.of(work)
    return None if estimate.gain > 0 else f"as a program, its region would take {estimate}"


def _bytes(facts: Facts, weights: ir.Value) -> int:
    return 4 * (facts(weights).size or 0)  # packed as float32


def _cost_of_split(facts: Facts, node: ir.Node) -> float:
    """Return the cost of one more region, and of each side's changing the layout at its edges."""
    work = costs.work_at_edges(facts, [*operands(node), *node.outputs])
    return sum(costs.Estimate.of(work._replace(moved=work.edges)))


def has_few_weights(facts: Facts, nodes: Iterable[ir.Node]) -> bool:
    """Return whether calls matter beside the nodes' products. A lookup table does not count."""
    constants = {
        facts.source(value)
        for node in nodes
        if op_of(node) != "Gather" and not all(facts(result).load for result in node.outputs)
        for value in operands(node)
        if facts(value).load
    }
    return sum(facts(value).size or 0 for value in constants) <= policy.MOST_UNROLLED_WEIGHTS


def _needs_integer_kernel(facts: Facts, node: ir.Node) -> bool:
    """Return whether the node is a product for which ORT has a kernel on integers, and we none."""
    if has_trait(node, Trait.INTEGER_SUMS):
        return not facts(operand(node, 1)).load
    if has_trait(node, Trait.QUANTIZED):
        return has_trait(node, Trait.CONVOLUTION)
    for value in operands(node):
        if not made_by(value, "DequantizeLinear"):
            continue
        if (facts(value).size or 0) > policy.MOST_QUANTIZED_WEIGHTS:
            return True
        is_matrix = has_trait(node, Trait.MATRIX_PRODUCT) and facts(value).load
        if is_matrix and policy.is_large_when_quantized(facts, node, value):
            return True
    return False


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
