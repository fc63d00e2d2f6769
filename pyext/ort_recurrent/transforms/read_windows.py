"""Reading a node as a window over time. Its record says where the window lies."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from ort_recurrent.analysis.facts import Facts
from ort_recurrent.graph.fact import Fact
from ort_recurrent.graph.geometry import INT32_MAX
from ort_recurrent.graph.nodes import Declined, attribute, op_of, operand, operands, optional_input
from ort_recurrent.graph.symbols import Expr, Int, new_size
from ort_recurrent.ops import arguments as args
from ort_recurrent.ops.axes import Kept, Window
from ort_recurrent.ops.slicing import cut_as_window
from ort_recurrent.ops.table import record_of
from ort_recurrent.transforms.timing import Fill, Length

CONVOLUTIONS = ("Conv", "ConvTranspose")
POOLS = ("AveragePool", "LpPool", "MaxPool")
PADS = ("Pad", "Concat")


def window_over(
    facts: Facts, node: ir.Node, frames: ir.Value, axis: int, lengths: Mapping[Expr, Length]
) -> Window | None:
    """Return the window through which the node reads ``frames``, whose time is on ``axis``.

    ``lengths`` has the length that each symbol for a number of frames stands for.
    """
    op, shape = op_of(node), args.shape_of(facts, frames)
    size = shape[axis]
    if not isinstance(size, Expr) or size not in lengths or node.inputs.count(frames) > 1:
        return None
    if op == "Concat":
        return _joined_padding(facts, node, frames, axis)
    if op not in (*CONVOLUTIONS, *POOLS, "Pad", "Slice") or frames is not node.inputs[0]:
        return None
    if op == "Slice":
        cut = next((cut for cut in args.slices(facts, node) if cut[0] == axis), None)
        return cut and _cut_from_the_ends(cut, lengths[size], lengths)
    use = record_of(_with_whole_strides(facts, node, axis, lengths[size]), node).axes(0)[axis]
    return use if isinstance(use, Window) else None


def _with_whole_strides(facts: Facts, node: ir.Node, axis: int, length: Length) -> Facts:
    """`auto_pad` and `ceil_mode` go by what the stride leaves of the length, which is known."""
    fact, supposed = facts(operand(node)), facts.supposing()
    shape = list(fact.shape or ())
    strides = attribute(node, "strides") or ()
    stride = strides[axis - 2] if 0 <= axis - 2 < len(strides) else 1
    shape[axis] = new_size() * stride + length.offset
    supposed.set(operand(node), Fact(fact.dtype, tuple(shape)))
    return supposed


def _cut_from_the_ends(
    cut: tuple[int, Int, Int, int], own: Length, lengths: Mapping[Expr, Length]
) -> Window | None:
    """Bounds may be lengths: if y is 2 longer than x, then y[:len(x)] is y[:-2]."""
    axis, start, end, step = cut

    def shorter_by(bound: Int, lowest: int) -> int | None:
        for size, length in lengths.items():
            more = bound - size
            # A bound below ``lowest`` would count from the other end.
            if (
                isinstance(more, int)
                and length.rate == own.rate
                and length.shortest + more >= lowest
            ):
                return max(own.offset - length.offset - more, 0)
        return None

    if isinstance(start, Expr) and (dropped := shorter_by(-start, 1)) is not None:
        start = dropped
    if isinstance(end, Expr) and (dropped := shorter_by(end, 0)) is not None:
        end = -dropped or INT32_MAX
    return cut_as_window(axis, start, end, step)


def _joined_padding(facts: Facts, node: ir.Node, frames: ir.Value, axis: int) -> Window | None:
    """Return the window of a Concat that puts frames of one constant before or after the rest."""
    pieces = operands(node)
    others = [piece for piece in pieces if piece is not frames]
    if args.axis_of(facts, node) != axis or not others:
        return None
    fills = {facts(piece).uniform for piece in others}
    if len(fills) > 1 or not isinstance(fills.pop(), int | float):
        return None
    sizes, place = [args.shape_of(facts, piece)[axis] for piece in pieces], pieces.index(frames)
    before, after = sum(sizes[:place]), sum(sizes[place + 1 :])
    if not isinstance(before, int) or not isinstance(after, int):
        return None
    return Window(axis, 1, before=before, after=after)


def fill_of(facts: Facts, node: ir.Node, frames: ir.Value) -> Fill:
    """Return the value that the node's padding has, or acts as."""
    op, dtype = op_of(node), facts(frames).dtype
    if op == "MaxPool":
        if dtype is None or not dtype.is_floating_point():
            raise Declined("it pools values that are not floats")
        return float(np.finfo(dtype.numpy()).min)
    if op == "Pad" and attribute(node, "mode") == "edge":
        return None
    fill = attribute(node, "value", 0.0) if op == "Pad" else 0.0
    if op == "Concat":
        fill = next(facts(piece).uniform for piece in operands(node) if piece is not frames)
    elif op == "Pad" and (given := optional_input(node, 2)) is not None:
        fill = facts(given).scalar
    if not isinstance(fill, int | float):
        raise Declined("it pads with a value that is not constant")
    return fill


def has_window_on_one_entry(facts: Facts, node: ir.Node) -> bool:
    """In a model of one fixed step, such a node may stand for a window over earlier frames."""
    if op_of(node) not in (*CONVOLUTIONS, *POOLS, "Pad") or facts(node.outputs[0]).load:
        return False
    record = record_of(facts, node)
    uses = list(zip(record.input_shape(), record.axes(0), strict=True))
    first = 0 if op_of(node) == "Pad" else 2  # a kernel does not move along rows or channels
    return any(size == 1 and not isinstance(use, Kept) for size, use in uses[first:])


def leaves_padding_uncounted(node: ir.Node, window: Window) -> bool:
    is_padded = bool(window.before or window.after)
    return is_padded and op_of(node) == "AveragePool" and not attribute(node, "count_include_pad")
