"""Following a value through the nodes that only move it."""

import onnx_ir as ir

from ort_recurrent.graph.nodes import op_of, operand
from ort_recurrent.ops.table import MOVES

MOVING_OPS = {*MOVES, "Cast", "ScatterElements", "ScatterND"}


def moved_from(value: ir.Value) -> ir.Value:
    """Return the value that this one is a part or a rearrangement of."""
    while (node := value.producer()) is not None and op_of(node) in MOVING_OPS - {"Concat"}:
        value = operand(node)
    return value
