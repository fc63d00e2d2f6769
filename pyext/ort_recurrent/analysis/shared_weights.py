"""Finding the products that use one matrix again and again, as an unrolled loop's steps do."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

import onnx_ir as ir

from ort_recurrent.analysis.facts import Facts
from ort_recurrent.graph.nodes import op_of, operands
from ort_recurrent.graph.recurrent_node import is_recurrent
from ort_recurrent.ops.record import Trait
from ort_recurrent.ops.table import FLOAT_LAYERS, ops_with

_PRODUCTS = FLOAT_LAYERS | ops_with(Trait.CONTRACTION) | {"MatMulInteger"}
# An exporter may store a copy for each step. This many elements tell different matrices apart.
_SAMPLE = 64


def products_by_weights(facts: Facts, nodes: Iterable[ir.Node], fewest: int) -> list[list[ir.Node]]:
    """Return the groups of ``fewest`` or more products that seem to share weights, in order."""
    by_shape: defaultdict[Hashable, list[tuple[ir.Node, ir.Value]]] = defaultdict(list)
    for node in nodes:
        if op_of(node) in _PRODUCTS or (is_recurrent(node) and node.op_type.endswith("Cell")):
            weights = [v for v in operands(node) if facts(v).load and (facts(v).rank or 0) >= 2]
            if weights and not facts(node.outputs[0]).load:
                by_shape[op_of(node), facts(weights[0]).shape].append((node, weights[0]))
    groups: defaultdict[Hashable, list[ir.Node]] = defaultdict(list)
    for key, uses in by_shape.items():
        for node, value in uses if len(uses) >= fewest else ():
            if (matrix := facts.constant(value)) is not None:
                groups[key, matrix.flat[:: matrix.size // _SAMPLE + 1].tobytes()].append(node)
    return [group for group in groups.values() if len(group) >= fewest]
