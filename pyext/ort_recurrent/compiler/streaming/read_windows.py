"""Reading a node as a window over time. Its record says where the window lies."""

from collections.abc import Mapping

import onnx_ir as ir

from ort_recurrent.compiler.facts.finder import Facts
from ort_recurrent.compiler.graph.fact import Fact
from ort_recurrent.compiler.graph.geometry import with_size
from ort_recurrent.compiler.graph.nodes import (
    Declined,
    attribute,
    is_standard,
    op_of,
)
from ort_recurrent.compiler.graph.symbols import Expr, Int, new_size
from ort_recurrent.compiler.ops import arguments as args
from ort_recurrent.compiler.ops.axes import Kept, Window
from ort_recurrent.compiler.ops.record import Trait, has_trait
from ort_recurrent.compiler.ops.table import record_of
from ort_recurrent.compiler.streaming.delays import Fill, Length


def window_over(
    facts: Facts, node: ir.Node, frames: ir.Value, axis: int, lengths: Mapping[Expr, Length]
) -> Window | None:
    """Return the window through which the node reads ``frames``, whose time is on ``axis``.

    ``lengths`` has the length that each symbol for a number of frames stands for.
    """
    size = args.shape_of(facts, frames)[axis]
    if not isinstance(size, Expr) or size not in lengths or node.inputs.count(frames) != 1:
        return None
    own = lengths[size]

    def shortfall(bound: Int, lowest: int) -> int | None:
        for symbol, length in lengths.items():
            more = bound - symbol
            if (
                isinstance(more, int)
                and length.rate == own.rate
                and length.shortest + more >= lowest
            ):
                return max(own.offset - length.offset - more, 0)
        return None

    record = record_of(_with_whole_strides(facts, node, frames, axis, own), node)
    try:
        return record.window_along(node.inputs.index(frames), axis, shortfall)
    except Declined:
        return None  # the proof that it treats each step on its own will give the reason


def _with_whole_strides(
    facts: Facts, node: ir.Node, frames: ir.Value, axis: int, length: Length
) -> Facts:
    """Return facts that tell what the stride leaves of the length, for `auto_pad` and the like."""
    strides = attribute(node, "strides") if is_standard(node) else None
    if not strides or not 0 <= axis - 2 < len(strides):
        return facts
    size = new_size() * strides[axis - 2] + length.offset
    supposed = facts.supposing()
    supposed.set(
        frames, Fact(facts(frames).dtype, with_size(args.shape_of(facts, frames), axis, size))
    )
    return supposed


def fill_of(facts: Facts, node: ir.Node, frames: ir.Value) -> Fill:
    """Return the value that the node's padding has, or acts as."""
    return record_of(facts, node).padding_value(node.inputs.index(frames))


def has_window_on_one_entry(facts: Facts, node: ir.Node) -> bool:
    """Return whether a window lies on an axis of size one, which may be time."""
    record = record_of(facts, node)
    if has_trait(node, Trait.CUTS) or not node.outputs or record.result.load:
        return False
    uses = {axis: record.axes(0)[axis] for axis in record.window_axes()}
    return any(
        record.input_shape()[a] == 1 and not isinstance(use, Kept) for a, use in uses.items()
    )


def leaves_padding_uncounted(node: ir.Node, window: Window) -> bool:
    is_padded = bool(window.before or window.after)
    return is_padded and op_of(node) == "AveragePool" and not attribute(node, "count_include_pad")
