"""Shape rules for the layers around a recurrence: convolutions, pools, padding and the like."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import onnx_ir as ir

from ort_recurrent.analysis import arguments as args
from ort_recurrent.analysis.fact import Shape
from ort_recurrent.graph.nodes import Declined, attribute, describe, operand, optional_input
from ort_recurrent.graph.symbols import Int, is_size, new_size

if TYPE_CHECKING:
    from ort_recurrent.analysis.facts import Facts

Rule = Callable[["Facts", ir.Node], Shape]


def first_shape(facts: "Facts", node: ir.Node) -> Shape:
    return args.shape_of(facts, operand(node))


def unknown_sizes(rank: int) -> Shape:
    return tuple(new_size() for _ in range(rank))


def _windows(node: ir.Node, sizes: Shape, kernel: Shape) -> Shape:
    """Return the sizes that a convolution or a pool makes of its spatial axes."""
    count, padding = len(kernel), attribute(node, "auto_pad", "NOTSET")
    strides, dilations = (attribute(node, name) or [1] * count for name in ("strides", "dilations"))
    pads = attribute(node, "pads") or [0] * 2 * count
    extra = attribute(node, "output_padding") or [0] * count
    lengths = {len(sizes), len(strides), len(dilations), len(extra), len(pads) / 2}
    if lengths != {count} or min(strides, default=1) < 1:
        raise Declined(f"{describe(node)} is not valid")
    # ORT's sizes for these have changed between releases, and differ from ONNX's.
    if (
        attribute(node, "ceil_mode")
        or attribute(node, "output_shape")
        or (padding != "NOTSET" and any(pads))
    ):
        return unknown_sizes(count)
    is_same = padding in ("SAME_UPPER", "SAME_LOWER")
    found: list[Int] = []
    for i, (size, width) in enumerate(zip(sizes, kernel, strict=True)):
        border, reach = pads[i] + pads[count + i], (width - 1) * dilations[i] + 1
        result: Int | None = None
        if width == strides[i] == 1 and not (pads[i] or pads[count + i] or extra[i]):
            result = size
        elif not isinstance(size, int) or not isinstance(reach, int):
            pass
        elif node.op_type == "ConvTranspose":
            result = None if is_same else (size - 1) * strides[i] + reach + extra[i] - border
        elif is_same:
            result = -(-size // strides[i]) if reach == width else None
        elif size + border >= reach:
            result = (size + border - reach) // strides[i] + 1
        found.append(result if result is not None and is_size(result) else new_size())
    return tuple(found)


def _convolution(facts: "Facts", node: ir.Node) -> Shape:
    weights = args.shape_of(facts, operand(node, 3 if node.op_type == "QLinearConv" else 1))
    shape = facts(operand(node)).shape or unknown_sizes(len(weights))
    if len(weights) < 3:
        raise Declined(f"{describe(node)} is not valid")
    channels = weights[0]
    if node.op_type == "ConvTranspose":
        channels = weights[1] * attribute(node, "group", 1)
    return shape[0], channels, *_windows(node, shape[2:], weights[2:])


def _pool(facts: "Facts", node: ir.Node) -> Shape:
    shape = first_shape(facts, node)
    return shape[:2] + _windows(node, shape[2:], tuple(attribute(node, "kernel_shape", ())))


def _global_pool(facts: "Facts", node: ir.Node) -> Shape:
    shape = first_shape(facts, node)
    return shape[:2] + (1,) * (len(shape) - 2)


def _pad(facts: "Facts", node: ir.Node) -> Shape:
    shape = list(first_shape(facts, node))
    pads = args.symbolic_list(facts, node, "pads", 1) or []
    axes = args.fixed_list(facts, node, "axes", 3) or range(len(shape))
    if len(pads) != 2 * len(axes):
        raise Declined(f"{describe(node)} is not valid")
    for i, given in enumerate(axes):
        axis = args.positive_axis(given, len(shape))
        size = shape[axis] + pads[i] + pads[len(axes) + i]
        shape[axis] = size if is_size(size) else new_size()
    return tuple(shape)


def _resize(facts: "Facts", node: ir.Node) -> Shape:
    shape = first_shape(facts, node)
    scales = facts.constant(optional_input(node, 2 if len(node.inputs) > 2 else 1))
    if scales is None or scales.shape != (len(shape),) or "axes" in node.attributes:
        return unknown_sizes(len(shape))
    if attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        return unknown_sizes(len(shape))
    return tuple(
        dim * int(scale) if scale >= 1 and scale.is_integer() else new_size()
        for dim, scale in zip(shape, scales.tolist(), strict=True)
    )


def _arg_extreme(facts: "Facts", node: ir.Node) -> Shape:
    shape, axis = first_shape(facts, node), args.axis_of(facts, node)
    kept = (1,) if attribute(node, "keepdims", 1) else ()
    return shape[:axis] + kept + shape[axis + 1 :]


def _top_k(facts: "Facts", node: ir.Node) -> Shape:
    shape, axis = first_shape(facts, node), args.axis_of(facts, node, -1)
    count = attribute(node, "k") if len(node.inputs) == 1 else facts(operand(node, 1)).scalar
    return *shape[:axis], count if is_size(count) else new_size(), *shape[axis + 1 :]


def _one_hot(facts: "Facts", node: ir.Node) -> Shape:
    shape, depth = first_shape(facts, node), facts(operand(node, 1)).scalar
    axis = args.positive_axis(attribute(node, "axis", -1), len(shape) + 1)
    return *shape[:axis], depth if is_size(depth) else new_size(), *shape[axis:]


def _gather_nd(facts: "Facts", node: ir.Node) -> Shape:
    indices = args.shape_of(facts, operand(node, 1))
    if not indices or not isinstance(indices[-1], int):
        raise Declined(f"{describe(node)} has indices of an unknown depth")
    return indices[:-1] + first_shape(facts, node)[attribute(node, "batch_dims", 0) + indices[-1] :]


def _einsum(facts: "Facts", node: ir.Node) -> Shape:
    left, arrow, right = str(attribute(node, "equation")).replace(" ", "").partition("->")
    terms = left.split(",")
    if not arrow or len(terms) != len(node.inputs):
        raise Declined(f"{describe(node)} does not name its output's axes")
    sizes: dict[str, Shape] = {}
    for index, term in enumerate(terms):
        shape, letters = args.shape_of(facts, operand(node, index)), term.replace("...", ".")
        start = 0
        for letter in letters:
            count = max(len(shape) - len(letters) + 1, 0) if letter == "." else 1
            sizes[letter] = facts.broadcast(sizes.get(letter, ()), shape[start : start + count])
            start += count
        if start != len(shape):
            raise Declined(f"{describe(node)} is not valid")
    letters = right.replace("...", ".")
    if not sizes.keys() >= set(letters):
        raise Declined(f"{describe(node)} is not valid")
    return tuple(dim for letter in letters for dim in sizes[letter])


def _stft(facts: "Facts", node: ir.Node) -> Shape:
    shape, window = first_shape(facts, node), optional_input(node, 2)
    length = facts(operand(node, 3)).scalar if window is None else facts(window).size
    bins: Int = new_size()
    if isinstance(length, int) and length > 0:
        bins = length // 2 + 1 if attribute(node, "onesided", 1) else length
    return *shape[:1], new_size(), bins, 2


def _batch_only(facts: "Facts", node: ir.Node) -> Shape:
    shape = first_shape(facts, node)
    return shape[:1] + unknown_sizes(len(shape) - 1)


def _random(facts: "Facts", node: ir.Node) -> Shape:
    return tuple(dim if dim >= 0 else new_size() for dim in attribute(node, "shape"))


# Each rule gives the shape of all of its op's outputs.
LAYER_RULES: dict[str, Rule] = {
    **dict.fromkeys(("ArgMax", "ArgMin"), _arg_extreme),
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _pool),
    **dict.fromkeys(("Conv", "ConvInteger", "ConvTranspose", "QLinearConv"), _convolution),
    **dict.fromkeys(("DepthToSpace", "GridSample", "SpaceToDepth"), _batch_only),
    **dict.fromkeys(("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool"), _global_pool),
    **dict.fromkeys(("RandomNormal", "RandomUniform"), _random),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "Einsum": _einsum,
    "GatherElements": lambda facts, node: args.shape_of(facts, operand(node, 1)),
    "GatherND": _gather_nd,
    "NonZero": lambda facts, node: unknown_sizes(2),
    "OneHot": _one_hot,
    "Pad": _pad,
    "STFT": _stft,
    "TopK": _top_k,
}
