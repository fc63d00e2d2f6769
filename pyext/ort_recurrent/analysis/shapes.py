"""The shapes of nodes' outputs, in symbols.

Only our own rules count. ONNX's inference gives types, which ORT enforces, but its shapes are not
always those that ORT computes.
"""

import contextlib
import math
from typing import TYPE_CHECKING, Any

import onnx
import onnx_ir as ir

from ort_recurrent.analysis import arguments as args
from ort_recurrent.analysis.fact import INTEGERS, Fact, Shape
from ort_recurrent.analysis.layer_shapes import LAYER_RULES, Rule, first_shape, unknown_sizes
from ort_recurrent.graph.nodes import Declined, attribute, describe, operand, operands
from ort_recurrent.graph.symbols import Int, exact_quotient, is_size, new_size

if TYPE_CHECKING:
    from ort_recurrent.analysis.facts import Facts

UNARY = {
    *("Abs", "Cast", "CastLike", "Ceil", "Celu", "Clip", "Cos", "Elu", "Erf", "Exp", "Floor"),
    *("Gelu", "HardSigmoid", "HardSwish", "Identity", "IsNaN", "LeakyRelu", "Log", "Mish", "Neg"),
    *("Not", "Reciprocal", "Relu", "Round", "Selu", "Sigmoid", "Sign", "Sin", "Softplus"),
    *("Softsign", "Sqrt", "Swish", "Tanh", "ThresholdedRelu"),
}
COMPARISONS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
BROADCASTING = {
    *COMPARISONS,
    *("Add", "And", "Div", "Max", "Mean", "Min", "Mul", "Or", "Pow", "PRelu", "Sub", "Sum"),
    *("Where", "Xor"),
}
REDUCTIONS = {
    f"Reduce{name}"
    for name in (
        "L1",
        "L2",
        "LogSum",
        "LogSumExp",
        "Max",
        "Mean",
        "Min",
        "Prod",
        "Sum",
        "SumSquare",
    )
}
# These keep the elements in their order.
RESHAPES = {"Flatten", "Reshape", "Squeeze", "Unsqueeze"}
_NORMALIZATIONS = {"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"}
# The first output of these has the shape of the first input.
_SAME_SHAPE = {
    *(*UNARY, *_NORMALIZATIONS, "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh"),
    *("BatchNormalization", "Bernoulli", "BitwiseNot", "Cosh", "CumProd", "CumSum"),
    *("DequantizeLinear", "Dropout", "DynamicQuantizeLinear", "EyeLike", "GroupNormalization"),
    *("Hardmax", "InstanceNormalization", "IsInf", "LogSoftmax", "LpNormalization", "LRN"),
    *("MeanVarianceNormalization", "QuantizeLinear", "RandomNormalLike", "RandomUniformLike"),
    *("ReverseSequence", "RotaryEmbedding", "Scatter", "ScatterElements", "ScatterND", "Shrink"),
    *("Sinh", "Softmax", "Tan", "Trilu"),
}


def product(dims: Any) -> Int:
    result: Int = math.prod(dims)
    return result


def _broadcast(facts: "Facts", node: ir.Node) -> Shape:
    return facts.broadcast(*(args.shape_of(facts, value) for value in operands(node)))


def _reduce(facts: "Facts", node: ir.Node) -> Shape:
    axes, keep = args.reduced_axes(facts, node), attribute(node, "keepdims", 1)
    return tuple(
        1 if i in axes else d
        for i, d in enumerate(first_shape(facts, node))
        if keep or i not in axes
    )


def _transpose(facts: "Facts", node: ir.Node) -> Shape:
    shape = facts(operand(node)).shape
    return tuple(
        shape[i] if shape else facts.size_for((operand(node), i))
        for i in args.permutation(facts, node)
    )


def _squeeze(facts: "Facts", node: ir.Node) -> Shape:
    axes, shape = args.squeezed_axes(facts, node), first_shape(facts, node)
    if any(isinstance(shape[axis], int) and shape[axis] != 1 for axis in axes):
        raise Declined(f"{describe(node)} is not valid")
    return tuple(dim for i, dim in enumerate(shape) if i not in axes)


def _unsqueeze(facts: "Facts", node: ir.Node) -> Shape:
    shape, axes = list(first_shape(facts, node)), args.fixed_list(facts, node, "axes", 1) or []
    for axis in sorted(args.positive_axis(axis, len(shape) + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return tuple(shape)


def _flatten(facts: "Facts", node: ir.Node) -> Shape:
    shape, axis = first_shape(facts, node), attribute(node, "axis", 1)
    return product(shape[:axis]), product(shape[axis:])


def _target(facts: "Facts", value: ir.Value) -> list[Any]:
    """Return the elements of a shape tensor, with None for those that are not known."""
    fact = facts(value)
    if fact.rank != 1 or not fact.is_small or fact.dtype not in INTEGERS:
        raise Declined(f"the length of the shape {value.name!r} is not known")
    return [None] * (fact.size or 0) if fact.elements is None else list(fact.elements)


def _sizes(facts: "Facts", value: ir.Value) -> Shape:
    return tuple(dim if is_size(dim) else new_size() for dim in _target(facts, value))


def _reshape(facts: "Facts", node: ir.Node) -> Shape:
    source, target = facts(operand(node)).shape, _target(facts, operand(node, 1))
    for i, dim in enumerate(target):
        if dim == 0 and not attribute(node, "allowzero", 0):
            target[i] = source[i] if source and i < len(source) else None
    free = [i for i, dim in enumerate(target) if not is_size(dim)]
    if source is not None and len(free) == 1:
        others = product(dim for i, dim in enumerate(target) if i != free[0])
        target[free[0]] = exact_quotient(product(source), others)
    return tuple(dim if is_size(dim) else new_size() for dim in target)


def _slice(facts: "Facts", node: ir.Node) -> Shape:
    shape = list(first_shape(facts, node))
    for axis, start, end, step in args.slices(facts, node):
        size = shape[axis]
        if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
            shape[axis] = len(args.slice_range(size, start, end, step))
        elif start == end:
            shape[axis] = 0
        elif step == 1 and end == start + 1 and facts.counts_below.get(start) == size:
            shape[axis] = 1
        elif not args.is_reversal(size, start, end, step):
            shape[axis] = facts.size_for(("slice", size, start, end, step))
    return tuple(shape)


def _gather(facts: "Facts", node: ir.Node) -> Shape:
    shape, axis = first_shape(facts, node), args.axis_of(facts, node)
    return shape[:axis] + args.shape_of(facts, operand(node, 1)) + shape[axis + 1 :]


def _concat(facts: "Facts", node: ir.Node) -> Shape:
    shapes, axis = [args.shape_of(facts, v) for v in operands(node)], args.axis_of(facts, node)
    # ORT does not check the shape of an empty piece, so one that may be empty proves nothing.
    full = [shape for shape in shapes if 0 not in shape] or shapes
    if len({len(shape) for shape in (shapes[0], *full)}) > 1:
        raise Declined(f"{describe(node)} joins tensors of different ranks")
    solid = [shape for shape in full if is_size(shape[axis] - 1)]
    dims: list[Int] = []
    for options in zip(*(solid or full), strict=True):
        if solid or len(set(options)) == 1:
            dims.append(next((dim for dim in options if isinstance(dim, int)), options[0]))
        else:
            dims.append(new_size())
    dims[axis] = sum(shape[axis] for shape in full)
    return tuple(dims)


def _matmul(facts: "Facts", node: ir.Node) -> Shape:
    a = first_shape(facts, node)
    b = args.shape_of(facts, operand(node, 3 if node.op_type == "QLinearMatMul" else 1))
    if not a or not b:
        raise Declined(f"{describe(node)} multiplies a scalar")
    return facts.broadcast(a[:-2], b[:-2]) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


def _gemm(facts: "Facts", node: ir.Node) -> Shape:
    a, b = (facts(operand(node, i)).shape for i in (0, 1))
    a, b = unknown_sizes(2) if a is None else a, unknown_sizes(2) if b is None else b
    if len(a) != 2 or len(b) != 2:
        raise Declined(f"{describe(node)} does not multiply matrices")
    return a[1 if attribute(node, "transA", 0) else 0], b[0 if attribute(node, "transB", 0) else 1]


def _shape(facts: "Facts", node: ir.Node) -> Shape:
    return (len(first_shape(facts, node)[attribute(node, "start") : attribute(node, "end")]),)


def _range(facts: "Facts", node: ir.Node) -> Shape:
    start, limit, step = (facts(operand(node, i)).scalar for i in range(3))
    if all(isinstance(bound, int) for bound in (start, limit, step)) and step:
        return (max(-((start - limit) // step), 0),)
    count = args.count_of_range(facts, node)
    return (new_size() if count is None else count,)


def _tile(facts: "Facts", node: ir.Node) -> Shape:
    shape, repeats = first_shape(facts, node), _sizes(facts, operand(node, 1))
    if len(shape) != len(repeats):
        raise Declined(f"{describe(node)} is not valid")
    return tuple(dim * count for dim, count in zip(shape, repeats, strict=True))


def _sequence_at(facts: "Facts", node: ir.Node) -> Shape:
    whole, axis, keeps_axis = args.unbound_tensor(facts, operand(node))
    shape = args.shape_of(facts, whole)
    return shape[:axis] + (1,) * keeps_axis + shape[axis + 1 :]


_RULES: dict[str, Rule] = {
    **LAYER_RULES,
    **dict.fromkeys(_SAME_SHAPE, first_shape),
    **dict.fromkeys(BROADCASTING, _broadcast),
    **dict.fromkeys(("BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Mod"), _broadcast),
    **dict.fromkeys(("MatMul", "MatMulInteger", "QLinearMatMul"), _matmul),
    **dict.fromkeys(REDUCTIONS, _reduce),
    "Concat": _concat,
    "ConstantOfShape": lambda facts, node: _sizes(facts, operand(node)),
    "Expand": lambda facts, node: facts.broadcast(
        first_shape(facts, node), _sizes(facts, operand(node, 1))
    ),
    "Flatten": _flatten,
    "Gather": _gather,
    "Gemm": _gemm,
    "Range": _range,
    "Reshape": _reshape,
    "SequenceAt": _sequence_at,
    "SequenceLength": lambda facts, node: (),
    "Shape": _shape,
    "Size": lambda facts, node: (),
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}


# These give the type of their first input.
_SAME_TYPE = {
    *(*UNARY, *BROADCASTING, *REDUCTIONS, *RESHAPES, "Concat", "Expand", "Gather", "Gemm"),
    *("MatMul", "Slice", "Split", "Transpose"),
}


def _dtypes(facts: "Facts", node: ir.Node) -> list[ir.DataType | None]:
    op, count = node.op_type, len(node.outputs)
    if op in COMPARISONS or op == "IsNaN":
        return [ir.DataType.BOOL]
    if op in ("Shape", "SequenceLength", "Size"):
        return [ir.DataType.INT64]
    if op == "Cast":
        return [_named_type(attribute(node, "to"))]
    if op == "SequenceAt":
        return [facts(args.unbound_tensor(facts, operand(node))[0]).dtype]
    if op in ("Where", "CastLike"):
        return [facts(operand(node, 1)).dtype]
    if op in _NORMALIZATIONS:
        statistics = _named_type(attribute(node, "stash_type", 1))
        return [facts(operand(node, 1)).dtype, statistics, statistics][:count]
    if op in _SAME_TYPE:
        return [facts(operand(node)).dtype] * count
    return _types_from_onnx(facts, node)


def _named_type(number: int) -> ir.DataType | None:
    return next((dtype for dtype in ir.DataType if dtype == number), None) or None


def _types_from_onnx(facts: "Facts", node: ir.Node) -> list[ir.DataType | None]:
    if node.op_type == "ConstantOfShape":
        value = attribute(node, "value")
        return [ir.DataType.FLOAT if value is None else value.dtype]
    types = {
        value.name or "": onnx.helper.make_tensor_type_proto(int(facts(value).dtype or 0), None)
        for value in operands(node)
    }
    schema, proto = onnx.defs.get_schema(node.op_type, facts.opset), ir.serde.serialize_node(node)
    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError):
        inferred = {}  # an input's type is not known, or the node is not valid
    found = (inferred.get(value.name or "", onnx.TypeProto()) for value in node.outputs)
    return [_named_type(each.tensor_type.elem_type) for each in found]


def _shapes(facts: "Facts", node: ir.Node) -> list[Shape]:
    """Return the shapes of the node's first outputs."""
    op = node.op_type
    if op == "Split":
        shape, axis = first_shape(facts, node), args.axis_of(facts, node)
        sizes = unknown_sizes(len(node.outputs))
        with contextlib.suppress(Declined):
            sizes = tuple(len(part) for part in args.split_ranges(facts, node)[1])
        return [(*shape[:axis], size, *shape[axis + 1 :]) for size in sizes]
    if op not in _RULES:
        return []
    shape = _RULES[op](facts, node)
    if op in _NORMALIZATIONS:
        axis = args.axis_of(facts, node, -1)
        statistics = shape[:axis] + (1,) * (len(shape) - axis)
        return [shape, statistics, statistics]
    if op == "DynamicQuantizeLinear":
        return [shape, (), ()]
    return [shape, shape] if op in ("Dropout", "MaxPool", "TopK") else [shape]


def _rank(facts: "Facts", node: ir.Node) -> int | None:
    """Return the rank of the first output of a node whose rule cannot tell its sizes."""
    op = node.op_type
    if op == "Shape":
        return 1
    if op in ("Flatten", "Gemm"):
        return 2
    is_kept_reduction = op in REDUCTIONS and attribute(node, "keepdims", 1)
    if op in ("Pad", "Slice", "Tile") or is_kept_reduction:
        return facts(operand(node)).rank
    if op == "Concat":
        # A piece that is not empty has the result's rank.
        for value in operands(node):
            shape, axis = facts(value).shape, attribute(node, "axis", 1)
            if shape and -len(shape) <= axis < len(shape) and is_size(shape[axis] - 1):
                return len(shape)
    return None


def infer(facts: "Facts", node: ir.Node) -> list[Fact]:
    """Return the type and shape of each output of a standard node without subgraphs."""
    try:
        shapes = _shapes(facts, node)
    except Declined:
        rank = _rank(facts, node)
        shapes = [] if rank is None else [unknown_sizes(rank)]
    return [
        Fact(dtype, shapes[index] if index < len(shapes) else None)
        for index, dtype in enumerate(_dtypes(facts, node))
    ]
