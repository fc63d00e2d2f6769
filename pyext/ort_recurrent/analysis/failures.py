"""Proving that a node cannot fail, so that it may run before a loop that might take no steps."""

import onnx_ir as ir

from ort_recurrent.analysis import arguments as args
from ort_recurrent.analysis.fact import INTEGERS, Shape
from ort_recurrent.analysis.facts import Facts
from ort_recurrent.analysis.shapes import BROADCASTING, REDUCTIONS, UNARY, product
from ort_recurrent.graph.nodes import Declined, attribute, op_of, operand, operands
from ort_recurrent.graph.symbols import is_size

_ANY_SHAPE = {
    *(UNARY - {"Clip"}),
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "IsInf", "Shape", "Sinh", "Size"),
    *("Tan", "Transpose"),
}
# These fail only through their further operands, or on an empty axis.
_FIXED_ARGUMENTS = {
    *REDUCTIONS,
    *("ArgMax", "ArgMin", "CumSum", "DequantizeLinear", "Pad", "QuantizeLinear", "Tile", "Trilu"),
}


def may_fail(facts: Facts, node: ir.Node) -> bool:
    try:
        return not _is_safe(facts, node)
    except Declined:
        return True


def _stretches(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(dim in (1, wanted) for dim, wanted in pairs)


def _are_sizes(facts: Facts, value: ir.Value) -> bool:
    elements = facts(value).elements
    return elements is not None and all(map(is_size, elements.flat))


def _is_safe(facts: Facts, node: ir.Node) -> bool:
    op = op_of(node)
    if op in _ANY_SHAPE:
        return True
    shapes = [args.shape_of(facts, value) for value in operands(node)]
    result = args.shape_of(facts, node.outputs[0])
    if op == "Div" and facts(operand(node)).dtype in INTEGERS:
        divisor = facts(operand(node, 1)).constant
        if divisor is None or not divisor.all():
            return False
    if op in BROADCASTING:
        return all(_stretches(shape, result) for shape in shapes)
    if op in ("Flatten", "LogSoftmax", "Softmax", "Unsqueeze"):
        return True
    if op == "Clip":
        return all(shape in ((), (1,)) for shape in shapes[1:])
    if op in _FIXED_ARGUMENTS:
        is_fixed = facts(operand(node)).size not in (None, 0)
        is_sum = op in ("ReduceSum", "CumSum")
        return (is_fixed or is_sum) and all(facts(value).load for value in operands(node)[1:])
    if op == "Slice":
        args.slices(facts, node)
        return True
    if op == "Split":
        args.split_ranges(facts, node)
        return True
    if op == "Squeeze":
        return all(shapes[0][axis] == 1 for axis in args.squeezed_axes(facts, node))
    if op == "Reshape":
        return product(shapes[0]) == product(result) and _is_plain_target(facts, node, result)
    if op == "Expand":
        target = facts(operand(node, 1)).elements
        if target is None or not _are_sizes(facts, operand(node, 1)):
            return False
        return _stretches(shapes[0], result) and _stretches(tuple(target.flat), result)
    if op == "ConstantOfShape":
        return _are_sizes(facts, operand(node))
    if op == "Range":
        return isinstance(step := facts(operand(node, 2)).scalar, int) and step != 0
    if op == "Concat":
        axis = args.axis_of(facts, node)
        return len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) == 1
    if op == "Gather":
        size, indices = shapes[0][args.axis_of(facts, node)], facts(operand(node, 1)).constant
        if indices is None or not isinstance(size, int):
            return False
        return bool(((-size <= indices) & (indices < size)).all())
    if op == "MatMul":
        a, b = shapes
        return len(b) <= 2 and a[-1:] == b[:1]
    if op == "Gemm":
        a, b, *addend = shapes
        inner = a[0 if attribute(node, "transA", 0) else 1]
        fits = inner == b[1 if attribute(node, "transB", 0) else 0]
        return fits and all(_stretches(shape, result) for shape in addend)
    return False


def _is_plain_target(facts: Facts, node: ir.Node, result: Shape) -> bool:
    """A size of zero makes a -1 beside it ambiguous, and itself means "as before"."""
    if all(isinstance(dim, int) for dim in result):
        return True
    target, before = facts(operand(node, 1)).elements, args.shape_of(facts, operand(node))
    if target is None:
        return False
    free = [axis for axis, dim in enumerate(result) if not isinstance(dim, int)]
    if -1 in list(target):
        return [target[axis] for axis in free] == [-1]
    return all(before[axis : axis + 1] == result[axis : axis + 1] for axis in free)
