"""Reading arguments, whichever opset put them in attributes or in inputs.

Both records and the passes that recognise patterns use these.
"""

import operator
from collections.abc import Callable

import onnx_ir as ir

from ort_recurrent.compiler.graph.fact import INTEGERS, Fact, Shape
from ort_recurrent.compiler.graph.geometry import END, INT32_MAX, is_past_any_end
from ort_recurrent.compiler.graph.nodes import (
    Declined,
    attribute,
    describe,
    made_by,
    operand,
    optional_input,
)
from ort_recurrent.compiler.graph.symbols import Expr, Int, is_size

FactOf = Callable[[ir.Value], Fact]

# The opset that introduced each op that passes add, where that is not opset 1.
_FIRST_OPSETS = {"Expand": 8, "Erf": 9, "Where": 9, "Range": 11, "DynamicQuantizeLinear": 11}
# The opset from which these attributes are inputs, in this order after the data.
_LATER_INPUTS = {
    "Clip": (11, ("min", "max")),
    "Pad": (11, ("pads",)),
    "Slice": (10, ("starts", "ends", "axes", "steps")),
    "Squeeze": (13, ("axes",)),
    "Unsqueeze": (13, ("axes",)),
}
_ARITHMETIC: dict[str, Callable[[Int, Int], Int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
}


def opset_has(opset: int, op: str) -> bool:
    return opset >= _FIRST_OPSETS.get(op, 1)


def input_for(op: str, name: str, opset: int) -> int | None:
    """Return which input an argument is at an opset, or None if it is an attribute."""
    since, names = _LATER_INPUTS.get(op, (1, ()))
    return names.index(name) + 1 if opset >= since and name in names else None


class UnknownRank(Declined):
    def __init__(self, value: ir.Value) -> None:
        super().__init__(f"the rank of {value.name!r} is not known")
        self.value = value


def symbolic_list(facts: FactOf, node: ir.Node, name: str, index: int) -> list[Int] | None:
    """Return a list of integers, which may be symbols, or None if the node does not give it."""
    if name in node.attributes:
        return list(attribute(node, name))
    value = optional_input(node, index)
    if value is None:
        return None
    fact = facts(value)
    values = fact.symbolic if fact.constant is None else fact.constant
    if values is None or fact.dtype not in INTEGERS:
        raise Declined(f"{describe(node)} has {name} that are not known in advance")
    return list(values.reshape(-1).tolist())


def fixed_list(facts: FactOf, node: ir.Node, name: str, index: int) -> list[int] | None:
    values = symbolic_list(facts, node, name, index)
    fixed = [value for value in values or [] if isinstance(value, int)]
    if values is not None and len(fixed) < len(values):
        raise Declined(f"{describe(node)} has {name} that are not constant")
    return None if values is None else fixed


def shape_of(facts: FactOf, value: ir.Value) -> Shape:
    shape = facts(value).shape
    if shape is None:
        raise UnknownRank(value)
    return shape


def positive_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Declined(f"there is no axis {axis} at rank {rank}")
    return axis % rank


def axis_of(facts: FactOf, node: ir.Node, default: int = 0) -> int:
    return positive_axis(attribute(node, "axis", default), len(shape_of(facts, operand(node))))


def permutation(facts: FactOf, node: ir.Node) -> list[int]:
    order = list(attribute(node, "perm") or reversed(range(len(shape_of(facts, operand(node))))))
    if sorted(order) != list(range(facts(operand(node)).rank or len(order))):
        raise Declined(f"{describe(node)} has a wrong perm")
    return order


def slices(facts: FactOf, node: ir.Node) -> list[tuple[int, Int, Int, int]]:
    """Return a Slice's (axis, start, end, step) for each axis that it does not take whole."""
    shape = shape_of(facts, operand(node))
    starts = symbolic_list(facts, node, "starts", 1) or []
    ends = symbolic_list(facts, node, "ends", 2) or []
    listed = fixed_list(facts, node, "axes", 3) or range(len(starts))
    axes = [positive_axis(axis, len(shape)) for axis in listed]
    steps = fixed_list(facts, node, "steps", 4) or [1] * len(starts)
    if len({len(set(axes)), len(axes), len(starts), len(ends), len(steps)}) > 1 or 0 in steps:
        raise Declined(f"{describe(node)} is not valid")
    found = []
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = shape[axis]
        if isinstance(size, int):
            to_the_end = isinstance(end, int) and end >= size
        else:
            to_the_end = end == size or is_past_any_end(end)
        if step < 0 and end in (INT32_MAX, END):
            end = -INT32_MAX  # as ORT reads it
        if not (start == 0 and step == 1 and to_the_end):
            found.append((axis, start, end, step))
    return found


def split_ranges(facts: FactOf, node: ir.Node) -> tuple[int, list[range]]:
    """Return a Split's axis and each output's indices on it."""
    axis, count = axis_of(facts, node), len(node.outputs)
    size = shape_of(facts, operand(node))[axis]
    sizes = fixed_list(facts, node, "split", 1)
    may_be_uneven = "num_outputs" in node.attributes
    if not sizes and isinstance(size, int) and (may_be_uneven or size % count == 0):
        each = -(-size // count)
        sizes = [each] * (count - 1) + [size - each * (count - 1)]
    if not sizes or len(sizes) != count or min(sizes) < 0 or sum(sizes) != size:
        raise Declined(f"{describe(node)} splits an axis whose size is not known to fit")
    ranges = [range(sizes[0])]
    for part in sizes[1:]:
        ranges.append(range(ranges[-1].stop, ranges[-1].stop + part))
    return axis, ranges


def squeezed_axes(facts: FactOf, node: ir.Node) -> list[int]:
    shape = shape_of(facts, operand(node))
    axes = fixed_list(facts, node, "axes", 1)
    if axes:
        return sorted({positive_axis(axis, len(shape)) for axis in axes})
    if axes is not None or not all(isinstance(dim, int) for dim in shape):
        raise Declined(f"{describe(node)} does not say which axes it removes")
    return [axis for axis, dim in enumerate(shape) if dim == 1]


def reduced_axes(facts: FactOf, node: ir.Node) -> list[int]:
    rank = len(shape_of(facts, operand(node)))
    axes = fixed_list(facts, node, "axes", 1)
    if not axes:
        return [] if attribute(node, "noop_with_empty_axes", 0) else list(range(rank))
    return sorted({positive_axis(axis, rank) for axis in axes})


def count_of_range(facts: FactOf, node: ir.Node) -> Int | None:
    """Return n if a Range is the integers from 0 to n - 1."""
    start, limit, step = (facts(operand(node, i)) for i in range(3))
    counts = limit.dtype in INTEGERS and (start.scalar, step.scalar) == (0, 1)
    return limit.scalar if counts and is_size(limit.scalar) else None


def whole_number(facts: FactOf, value: ir.Value, depth: int = 4) -> Int | None:
    """Return the integer that a scalar holds, even if a few sums and products on floats made it."""
    number = facts(value).scalar
    if isinstance(number, float):
        return int(number) if number.is_integer() else None
    if isinstance(number, int | Expr):
        return number
    node = made_by(value, *_ARITHMETIC) if depth else None
    if node is None:
        return None
    first, second = (whole_number(facts, operand(node, i), depth - 1) for i in (0, 1))
    return None if first is None or second is None else _ARITHMETIC[node.op_type](first, second)


def unbound_tensor(facts: FactOf, sequence: ir.Value) -> tuple[ir.Value, int, bool]:
    """Return the tensor and the axis whose entries a sequence holds, and if they keep that axis."""
    node = made_by(sequence, "SplitToSequence")
    split = None if node is None else optional_input(node, 1)
    if node is None or (split is not None and (facts(split).rank, facts(split).scalar) != (0, 1)):
        raise Declined(f"the sequence {sequence.name!r} is not the entries of one tensor")
    # With a split of 1, ORT honours keepdims, though ONNX says not to.
    return operand(node), axis_of(facts, node), bool(attribute(node, "keepdims", 1))
