"""Which nodes pick one fixed entry of an axis."""

from dataclasses import dataclass

import onnx_ir as ir

from ort_recurrent.analysis.facts import Facts
from ort_recurrent.graph.nodes import Declined, op_of, operand
from ort_recurrent.graph.symbols import Int
from ort_recurrent.ops import arguments as args


@dataclass(frozen=True)
class PickedAxis:
    source: ir.Value
    axis: int
    keeps_axis: bool


def _entries(facts: Facts, node: ir.Node) -> tuple[int, list[Int | None]]:
    if op_of(node) == "Split":
        axis, ranges = args.split_ranges(facts, node)
        return axis, [r.start if len(r) == 1 else None for r in ranges]
    if op_of(node) == "Gather":
        index = facts(operand(node, 1))
        return args.axis_of(facts, node), [index.scalar if index.rank == 0 else None]
    cuts = args.slices(facts, node)
    if len(cuts) != 1 or args.shape_of(facts, node.outputs[0])[cuts[0][0]] != 1:
        return 0, [None]
    return cuts[0][0], [cuts[0][1]]


def picks_of(facts: Facts, node: ir.Node) -> dict[ir.Value, tuple[PickedAxis, int]]:
    """Return the axis and the index for each of the node's outputs that is one entry."""
    if (
        op_of(node) not in ("Gather", "Slice", "Split")
        or facts(node.outputs[0]).symbolic is not None
    ):
        return {}
    try:
        axis, indices = _entries(facts, node)
        size = args.shape_of(facts, operand(node))[axis]
    except Declined:
        return {}
    picked = PickedAxis(facts.source(operand(node)), axis, op_of(node) != "Gather")
    return {
        value: (picked, index)
        for value, index in zip(node.outputs, indices, strict=True)
        if isinstance(index, int) and index >= 0 and not (isinstance(size, int) and index >= size)
    }
