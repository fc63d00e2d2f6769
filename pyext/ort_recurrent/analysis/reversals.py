"""Which nodes reverse an axis."""

from dataclasses import dataclass

import onnx_ir as ir

from ort_recurrent.analysis.facts import Facts
from ort_recurrent.graph.geometry import is_reversal
from ort_recurrent.graph.nodes import Declined, attribute, op_of, operand
from ort_recurrent.ops import arguments as args


@dataclass(frozen=True)
class Reversal:
    axis: int
    lengths: ir.Value | None = None  # None if the whole axis is reversed, in every row


def reversal_of(facts: Facts, node: ir.Node | None) -> Reversal | None:
    if node is None or op_of(node) not in ("ReverseSequence", "Slice"):
        return None
    try:
        shape = args.shape_of(facts, operand(node))
        if op_of(node) == "Slice":
            cuts = args.slices(facts, node)
            reverses = len(cuts) == 1 and is_reversal(shape[cuts[0][0]], *cuts[0][1:])
            return Reversal(cuts[0][0]) if reverses else None
    except Declined:
        return None
    time, batch = attribute(node, "time_axis", 0), attribute(node, "batch_axis", 1)
    if {time, batch} != {0, 1} or len(shape) < 2:
        return None
    lengths = facts(operand(node, 1))
    is_whole = lengths.shape == (shape[batch],) and lengths.uniform == shape[time]
    return Reversal(time, None if is_whole else operand(node, 1))
