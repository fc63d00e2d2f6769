"""Further ops that are worth compiling around a streaming model's cells, though not in a loop."""

import numpy as np
import onnx_ir as ir

from ort_recurrent.analysis import arguments as args
from ort_recurrent.graph.nodes import (
    Declined,
    attribute,
    describe,
    operand,
    operands,
    optional_input,
)
from ort_recurrent.program.compiler import Compiler, Lowering
from ort_recurrent.program.lowerings import LOWERINGS, floats, linear
from ort_recurrent.program.stored import Register


def _fixed_shape(c: Compiler, node: ir.Node) -> list[int]:
    if c.facts(operand(node)).size is None:
        raise Declined(f"{describe(node)} has sizes that are not fixed")
    return [dim for dim in args.shape_of(c.facts, operand(node)) if isinstance(dim, int)]


def _pointwise_convolution(c: Compiler, node: ir.Node) -> Register:
    """A convolution with a kernel of one is a product over the channels."""
    (x,), weights = floats(c, node, 1), c.facts.constant(operand(node, 1))
    bias = c.facts.constant(optional_input(node, 2))
    plain = (
        attribute(node, "group", 1) == 1
        and set(attribute(node, "strides", [1])) == {1}
        and not any(
            any(attribute(node, name, ())) for name in ("pads", "output_padding", "output_shape")
        )
    )
    if weights is None or set(weights.shape[2:]) != {1} or not plain or not weights.size:
        raise Declined(f"{describe(node)} is a real convolution")
    matrix = weights.reshape(weights.shape[:2])
    matrix = matrix.T if node.op_type == "ConvTranspose" else matrix
    if len(operands(node)) > 2 and (bias is None or bias.shape != matrix.shape[:1]):
        raise Declined(f"{describe(node)} has a bias that is not constant")
    rank = weights.ndim
    product = linear(c, c.emit("Transpose", x, integers=[0, *range(2, rank), 1]), matrix, bias)
    return c.emit("Transpose", product, integers=[0, rank - 1, *range(1, rank - 1)])


def _batch_normalization(c: Compiler, node: ir.Node) -> Register:
    (x,), shape = floats(c, node, 1), args.shape_of(c.facts, operand(node))
    given = [
        array for value in operands(node)[1:] if (array := c.facts.constant(value)) is not None
    ]
    if (
        [array.shape for array in given] != [shape[1:2]] * 4
        or len(node.outputs) > 1
        or attribute(node, "training_mode")
    ):
        raise Declined(f"{describe(node)} does not have constant statistics")
    scale, bias, mean, variance = (
        a.astype(np.float64).reshape(-1, *[1] * (len(shape) - 2)) for a in given
    )
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return c.emit(
            "MulAdd", x, *(c.constant(a.astype(np.float32)) for a in (factor, bias - mean * factor))
        )


def _pad(c: Compiler, node: ir.Node) -> Register:
    (x,), shape = floats(c, node, 1), _fixed_shape(c, node)
    pads, given = args.fixed_list(c.facts, node, "pads", 1) or [], optional_input(node, 2)
    fill = attribute(node, "value", 0.0) if given is None else c.facts(given).scalar
    if (
        attribute(node, "mode", "constant") != "constant"
        or len(pads) != 2 * len(shape)
        or optional_input(node, 3)
    ):
        raise Declined(f"{describe(node)} does more than add a constant border")
    if min(pads, default=0) < 0 or fill is None:
        raise Declined(f"{describe(node)} crops, or its value is not constant")
    for axis, (before, after) in enumerate(zip(pads, pads[len(shape) :], strict=False)):
        sizes = [[*shape[:axis], width, *shape[axis + 1 :]] for width in (before, after)]
        first, last = (
            [c.constant(np.full(size, fill, np.float32))] if size[axis] else [] for size in sizes
        )
        x = c.emit("Concat", *first, x, *last, integers=[axis]) if before or after else x
        shape[axis] += before + after
    return x


def _scatter_block(c: Compiler, node: ir.Node) -> Register:
    """Exporters write `cache[:, :, a:b] = new` as a ScatterND with every element's index."""
    data, updates = (c[operand(node, i)] for i in (0, 2))
    shape, indices = _fixed_shape(c, node), c.facts.constant(operand(node, 1))
    if indices is None or not indices.size or attribute(node, "reduction", "none") != "none":
        raise Declined(f"{describe(node)} does not write a fixed block")
    points = indices.reshape(-1, indices.shape[-1])
    low, high = points.min(axis=0).tolist(), (points.max(axis=0) + 1).tolist()
    extent = [b - a for a, b in zip(low, high, strict=True)]
    inside = min(low) >= 0 and all(b <= size for b, size in zip(high, shape, strict=False))
    if (
        not inside
        or np.prod(extent, dtype=float) != len(points)
        or not np.array_equal(points, np.argwhere(np.ones(extent)) + low)
    ):
        raise Declined(f"{describe(node)} does not write a fixed block")
    if c.facts(operand(node, 2)).shape != (*indices.shape[:-1], *shape[len(low) :]):
        raise Declined(f"{describe(node)} is not valid")

    def patched(whole: Register, axis: int) -> Register:
        if axis == len(low):
            return c.emit(
                "Reshape",
                updates,
                integers=[n for dim in (*extent, *shape[axis:]) for n in (-1, dim)],
            )
        if extent[axis] == shape[axis]:
            return patched(whole, axis + 1)
        bounds = (0, low[axis]), (low[axis], high[axis]), (high[axis], args.END)
        before, middle, after = (
            c.emit("Slice", whole, integers=[axis, *bound, 1]) for bound in bounds
        )
        return c.emit("Concat", before, patched(middle, axis + 1), after, integers=[axis])

    return patched(data, 0)


STEP_LOWERINGS: dict[str, Lowering] = LOWERINGS | {
    "BatchNormalization": _batch_normalization,
    "Conv": _pointwise_convolution,
    "ConvTranspose": _pointwise_convolution,
    "Pad": _pad,
    "ScatterND": _scatter_block,
}
