"""The shapes of nodes' outputs, in symbols. Ops without a rule here get ONNX's own inference."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import onnx
import onnx_ir as ir

from ort_recurrent.analysis import arguments as args
from ort_recurrent.analysis.fact import Fact, Shape
from ort_recurrent.analysis.symbols import Int, exact_quotient, is_size, new_size
from ort_recurrent.nodes import Declined, attribute, describe, op_of, operand, operands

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

Rule = Callable[["Facts", ir.Node], Shape]


def product(dims: Any) -> Int:
    result: Int = math.prod(dims)
    return result


def _first(facts: "Facts", node: ir.Node) -> Shape:
    return args.shape_of(facts, operand(node))


def _broadcast(facts: "Facts", node: ir.Node) -> Shape:
    return facts.broadcast(*(args.shape_of(facts, value) for value in operands(node)))


def _reduce(facts: "Facts", node: ir.Node) -> Shape:
    axes, keep = args.reduced_axes(facts, node), attribute(node, "keepdims", 1)
    return tuple(
        1 if i in axes else d for i, d in enumerate(_first(facts, node)) if keep or i not in axes
    )


def _transpose(facts: "Facts", node: ir.Node) -> Shape:
    shape = facts(operand(node)).shape
    return tuple(
        shape[i] if shape else facts.size_for((operand(node), i))
        for i in args.permutation(facts, node)
    )


def _squeeze(facts: "Facts", node: ir.Node) -> Shape:
    axes, shape = args.squeezed_axes(facts, node), _first(facts, node)
    if any(isinstance(shape[axis], int) and shape[axis] != 1 for axis in axes):
        raise Declined(f"{describe(node)} is not valid")
    return tuple(dim for i, dim in enumerate(shape) if i not in axes)


def _unsqueeze(facts: "Facts", node: ir.Node) -> Shape:
    shape, axes = list(_first(facts, node)), args.fixed_list(facts, node, "axes", 1) or []
    for axis in sorted(args.positive_axis(axis, len(shape) + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return tuple(shape)


def _flatten(facts: "Facts", node: ir.Node) -> Shape:
    shape, axis = _first(facts, node), attribute(node, "axis", 1)
    return product(shape[:axis]), product(shape[axis:])


def _target(facts: "Facts", value: ir.Value) -> list[Any]:
    """Return the elements of a shape tensor, with None for those that are not known."""
    fact = facts(value)
    if fact.rank != 1 or not fact.is_small:
        raise Declined(f"the length of the shape {value.name!r} is not known")
    return [None] * (fact.size or 0) if fact.elements is None else list(fact.elements)


def _sizes(facts: "Facts", value: ir.Value) -> Shape:
    return tuple(dim if is_size(dim) else new_size() for dim in _target(facts, value))


def _reshape(facts: "Facts", node: ir.Node) -> Shape:
    source, target = facts(operand(node)).shape, _target(facts, operand(node, 1))
    for i, dim in enumerate(target):
        if dim == 0 and not attribute(node, "allowzero", 0):
            target[i] = source[i] if source else None
    free = [i for i, dim in enumerate(target) if not is_size(dim)]
    if source is not None and len(free) == 1:
        others = product(dim for i, dim in enumerate(target) if i != free[0])
        target[free[0]] = exact_quotient(product(source), others)
    return tuple(dim if is_size(dim) else new_size() for dim in target)


def _slice(facts: "Facts", node: ir.Node) -> Shape:
    shape = list(_first(facts, node))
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
    shape, axis = _first(facts, node), args.axis_of(facts, node)
    return shape[:axis] + args.shape_of(facts, operand(node, 1)) + shape[axis + 1 :]


def _concat(facts: "Facts", node: ir.Node) -> Shape:
    shapes, axis = [args.shape_of(facts, v) for v in operands(node)], args.axis_of(facts, node)
    # ORT does not check the shape of an empty piece.
    full = [shape for shape in shapes if 0 not in shape] or shapes
    dims = [
        next((dim for dim in options if isinstance(dim, int)), options[0])
        for options in zip(*full, strict=True)
    ]
    dims[axis] = sum(shape[axis] for shape in full)
    return tuple(dims)


def _matmul(facts: "Facts", node: ir.Node) -> Shape:
    a, b = (args.shape_of(facts, value) for value in operands(node))
    return facts.broadcast(a[:-2], b[:-2]) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


def _gemm(facts: "Facts", node: ir.Node) -> Shape:
    a, b = (facts(operand(node, i)).shape or (new_size(), new_size()) for i in (0, 1))
    return a[1 if attribute(node, "transA", 0) else 0], b[0 if attribute(node, "transB", 0) else 1]


def _shape(facts: "Facts", node: ir.Node) -> Shape:
    return (len(_first(facts, node)[attribute(node, "start") : attribute(node, "end")]),)


def _conv(facts: "Facts", node: ir.Node) -> Shape:
    shape, kept = _first(facts, node), args.pointwise_axes(facts, node)
    inferred = _infer_with_onnx(facts, node)[0].shape or ()
    return tuple(
        a if i in kept else b for i, (a, b) in enumerate(zip(shape, inferred, strict=True))
    )


def _range(facts: "Facts", node: ir.Node) -> Shape:
    if (count := args.count_of_range(facts, node)) is None:
        raise Declined(f"{describe(node)} does not count from zero")
    return (count,)


def _tile(facts: "Facts", node: ir.Node) -> Shape:
    pairs = zip(_first(facts, node), _sizes(facts, operand(node, 1)), strict=True)
    return tuple(dim * repeats for dim, repeats in pairs)


def _sequence_at(facts: "Facts", node: ir.Node) -> Shape:
    whole, axis, keeps_axis = args.unbound_tensor(facts, operand(node))
    shape = args.shape_of(facts, whole)
    return shape[:axis] + (1,) * keeps_axis + shape[axis + 1 :]


_RULES: dict[str, Rule] = {
    **dict.fromkeys(UNARY, _first),
    **dict.fromkeys(("Softmax", "LogSoftmax", "ReverseSequence", "ScatterND", "CumSum"), _first),
    **dict.fromkeys(BROADCASTING, _broadcast),
    **dict.fromkeys(REDUCTIONS, _reduce),
    "Concat": _concat,
    "ConstantOfShape": lambda facts, node: _sizes(facts, operand(node)),
    "Expand": lambda facts, node: facts.broadcast(
        _first(facts, node), _sizes(facts, operand(node, 1))
    ),
    "Conv": _conv,
    "Flatten": _flatten,
    "Gather": _gather,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "Range": _range,
    "Reshape": _reshape,
    "SequenceAt": _sequence_at,
    "SequenceLength": lambda facts, node: (),
    "Shape": _shape,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}


def _dtype(facts: "Facts", node: ir.Node) -> ir.DataType | None:
    op = node.op_type
    if op in COMPARISONS or op == "IsNaN":
        return ir.DataType.BOOL
    if op in ("Shape", "SequenceLength"):
        return ir.DataType.INT64
    if op == "Cast":
        return ir.DataType(attribute(node, "to"))
    if op == "ConstantOfShape":
        value = attribute(node, "value")
        return ir.DataType.FLOAT if value is None else ir.DataType(value.dtype)
    if op == "SequenceAt":
        return facts(args.unbound_tensor(facts, operand(node))[0]).dtype
    return facts(operand(node, 1 if op in ("Where", "CastLike") else 0)).dtype


def infer(facts: "Facts", node: ir.Node) -> list[Fact]:
    """Return the type and shape of each output of a standard node without subgraphs."""
    op = op_of(node)
    try:
        if op == "Split":
            axis, ranges = args.split_ranges(facts, node)
            shape, dtype = _first(facts, node), _dtype(facts, node)
            return [Fact(dtype, (*shape[:axis], len(r), *shape[axis + 1 :])) for r in ranges]
        if op in _RULES:
            return [Fact(_dtype(facts, node), _RULES[op](facts, node))]
    except Declined:
        pass
    return _infer_with_onnx(facts, node)


def _infer_with_onnx(facts: "Facts", node: ir.Node) -> list[Fact]:
    names: dict[Int, str] = {}
    types, data = {}, {}
    for value in operands(node):
        fact, name = facts(value), value.name or ""
        dims = None
        if fact.shape is not None:
            dims = [
                d if isinstance(d, int) else names.setdefault(d, f"d{len(names)}")
                for d in fact.shape
            ]
        types[name] = onnx.helper.make_tensor_type_proto(int(fact.dtype or 0), dims)
        if fact.is_small and fact.constant is not None:
            data[name] = onnx.numpy_helper.from_array(fact.constant, name)
    schema = onnx.defs.get_schema(node.op_type, facts.opset)
    inferred = onnx.shape_inference.infer_node_outputs(
        schema, ir.serde.serialize_node(node), types, data
    )
    symbols = {name: dim for dim, name in names.items()}

    def read(tensor: onnx.TypeProto.Tensor) -> Fact:
        shape = tuple(
            dim.dim_value if dim.HasField("dim_value") else symbols.get(dim.dim_param) or new_size()
            for dim in tensor.shape.dim
        )
        known = tensor.HasField("shape") and all(map(is_size, shape))
        return Fact(ir.DataType(tensor.elem_type) or None, shape if known else None)

    return [
        read(inferred.get(value.name or "", onnx.TypeProto()).tensor_type) for value in node.outputs
    ]
