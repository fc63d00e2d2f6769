"""How each ONNX op becomes instructions. Supporting another op is one more rule here.

Every register is float32. Booleans are 0 and 1. Integers may be moved, cast, used as indices and
compared with one that float32 holds exactly, but there is no arithmetic on them.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from ort_recurrent.analysis import arguments as args
from ort_recurrent.analysis.fact import INTEGERS, Array
from ort_recurrent.analysis.shapes import COMPARISONS
from ort_recurrent.base.signatures import DOMAIN, INPUTS
from ort_recurrent.graph.nodes import (
    Declined,
    attribute,
    describe,
    made_by,
    operand,
    operands,
    optional_input,
)
from ort_recurrent.graph.recurrent_node import RecurrentNode
from ort_recurrent.graph.symbols import Int, is_size
from ort_recurrent.program.compiler import Compiler, Lowering
from ort_recurrent.program.stored import Instruction, Register

LOWERINGS: dict[str, Lowering] = {}
_LARGEST = float(np.finfo(np.float32).max)


def lowers(*ops: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(ops, lowering))
        return lowering

    return register


def floats(c: Compiler, node: ir.Node, count: int | None = None) -> list[Register]:
    """Return the first ``count`` operands, or all, which must be float32."""
    values = operands(node)[:count]
    registers = [c[value] for value in values]
    if any(c.facts(value).dtype != ir.DataType.FLOAT for value in values):
        raise Declined(f"{describe(node)} does arithmetic on integers")
    return registers


# Element-wise ops


@lowers("Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "IsNaN", "Log", "Neg", "Reciprocal", "Relu")
@lowers("Round", "Sigmoid", "Sin", "Softplus", "Softsign", "Sqrt", "Tanh")
@lowers("Sub", "Mul", "Div", "PRelu")
def _same_name(c: Compiler, node: ir.Node) -> Register:
    return c.emit(node.op_type, *floats(c, node))


@lowers("And", "Or", "Xor", "Not", "Where")
def _logic(c: Compiler, node: ir.Node) -> Register:
    return c.emit(node.op_type, *(c[value] for value in operands(node)))


@lowers(*COMPARISONS)
def _compare(c: Compiler, node: ir.Node) -> Register:
    a, b = (c[value] for value in operands(node))
    if c.facts(operand(node)).dtype in INTEGERS and not (a.is_exact or b.is_exact):
        raise Declined(f"{describe(node)} compares integers that float32 may not tell apart")
    return c.emit(node.op_type, a, b)


@lowers("Add")
def _add(c: Compiler, node: ir.Node) -> Register:
    for product, other in itertools.permutations(operands(node)):
        matmul = made_by(product, "MatMul")
        if (
            matmul
            and len(product.uses()) == 1
            and (weights := _matrix(c, operand(matmul, 1))) is not None
        ):
            bias = _bias(c, other, weights.shape[1], c.facts(product).rank or 0)
            if bias is not None and c[product].instruction:
                return linear(c, operand(matmul), weights.T, bias)
    return c.emit("Add", *floats(c, node))


@lowers("Sum", "Mean", "Min", "Max")
def _variadic(c: Compiler, node: ir.Node) -> Register:
    name = node.op_type if node.op_type in ("Min", "Max") else "Add"
    result = functools.reduce(functools.partial(c.emit, name), floats(c, node))
    return c.emit("Div", result, c.constant(len(node.inputs))) if node.op_type == "Mean" else result


@lowers("LeakyRelu", "Elu", "HardSigmoid")
def _with_parameters(c: Compiler, node: ir.Node) -> Register:
    alpha = attribute(
        node, "alpha", {"LeakyRelu": 0.01, "Elu": 1.0, "HardSigmoid": 0.2}[node.op_type]
    )
    return c.emit(node.op_type, *floats(c, node), alpha=alpha, beta=attribute(node, "beta", 0.5))


@lowers("ThresholdedRelu", "Sign", "Selu", "Celu", "HardSwish", "Swish", "Mish", "Gelu")
def _composite_activation(c: Compiler, node: ir.Node) -> Register:
    (x,), op, zero = floats(c, node), node.op_type, c.constant(0)
    alpha = attribute(node, "alpha", 1.6732632 if op == "Selu" else 1.0)

    def scale(register: Register, factor: float, offset: float = 0) -> Register:
        return c.emit("Affine", register, alpha=factor, beta=offset)

    if op == "ThresholdedRelu":
        return c.emit("Where", c.emit("Greater", x, c.constant(alpha)), x, zero)
    if op == "Sign":
        sign = c.emit("Sub", c.emit("Greater", x, zero), c.emit("Less", x, zero))
        return c.emit("Where", c.emit("IsNaN", x), x, sign)
    if op == "Selu":
        return scale(c.emit("Elu", x, alpha=alpha), attribute(node, "gamma", 1.050701))
    if op == "Celu" and alpha > 0:
        # Scaled, a large x would overflow.
        curve = scale(c.emit("Elu", scale(x, 1 / alpha), alpha=1), alpha)
        return c.emit("Where", c.emit("Greater", x, zero), x, curve)
    if op == "HardSwish":
        gate = c.emit("HardSigmoid", x, alpha=1 / 6, beta=0.5)
    elif op == "Swish":
        gate = c.emit("Sigmoid", scale(x, alpha))
    elif op == "Mish":
        gate = c.emit("Tanh", c.emit("Softplus", x))
    elif op == "Gelu" and attribute(node, "approximate", "none") == "none":
        gate = scale(c.emit("Erf", scale(x, math.sqrt(0.5))), 0.5, 0.5)
    elif op == "Gelu" and attribute(node, "approximate") == "tanh":
        cubic = c.emit("Mul", x, scale(c.emit("Mul", x, x), 0.044715, 1))
        gate = c.emit("Sigmoid", scale(cubic, math.sqrt(8 / math.pi)))
    else:
        raise Declined(f"{describe(node)} has an attribute that cannot be compiled")
    return c.emit("Mul", x, gate)


@lowers("Clip")
def _clip(c: Compiler, node: ir.Node) -> Register:
    bounds = []
    for index, name, default in ((1, "min", -_LARGEST), (2, "max", _LARGEST)):
        value = optional_input(node, index)
        if value is None:
            bounds.append(c.constant(attribute(node, name, default)))
        elif rank := c.facts(value).rank:
            # ORT takes a vector of one as a scalar, so it must add no axis.
            bounds.append(c.emit("Squeeze", c[value], integers=range(rank)))
        else:
            bounds.append(c[value])
    return c.emit("Clip", *floats(c, node, 1), *bounds)


@lowers("Pow")
def _pow(c: Compiler, node: ir.Node) -> Register:
    (x,), exponent = floats(c, node, 1), c.facts(operand(node, 1))
    keeps_shape = c.facts(operand(node)).rank == c.facts(node.outputs[0]).rank
    if keeps_shape and exponent.constant is not None and exponent.scalar in (2, 3):
        square = c.emit("Mul", x, x)
        return square if exponent.scalar == 2 else c.emit("Mul", square, x)
    if exponent.dtype in INTEGERS and not c[operand(node, 1)].is_exact:
        raise Declined(f"{describe(node)} has an integer exponent that float32 may not hold")
    return c.emit("Pow", x, c[operand(node, 1)])


@lowers("Cast", "CastLike")
def _cast(c: Compiler, node: ir.Node) -> Register:
    x, before, after = (
        c[operand(node)],
        c.facts(operand(node)).dtype,
        c.facts(node.outputs[0]).dtype,
    )
    if after == ir.DataType.BOOL:
        return c.emit("IsNonzero", x)
    if before == ir.DataType.FLOAT and after in INTEGERS:
        whole = c.emit(
            "Where", c.emit("Less", x, c.constant(0)), c.emit("Ceil", x), c.emit("Floor", x)
        )
        return c.emit("Affine", whole, alpha=1)  # an integer has no -0
    if (before, after) == (ir.DataType.INT64, ir.DataType.INT32) and not x.is_exact:
        raise Declined(f"{describe(node)} may wrap round")
    x.is_exact |= before == ir.DataType.BOOL
    return x


# Moving values


def _moved(result: Register, source: Register) -> Register:
    result.is_exact = source.is_exact
    return result


def _sized(
    c: Compiler, node: ir.Node, name: str, x: Register, dims: Sequence[Int | None]
) -> Register:
    """Emit a Reshape or an Expand, whose sizes are numbers or are read from other registers."""
    own = c.facts(operand(node)).shape or ()
    others: list[Register] = []
    integers: list[int] = []
    for dim in dims:
        if isinstance(dim, int):
            integers += [-1, dim]
        elif dim in own:
            integers += [0, own.index(dim)]
        elif dim is not None and dim in c.measurable:
            others.append(c[c.measurable[dim][0]])
            integers += [len(others), c.measurable[dim][1]]
        elif name == "Reshape" and (-1, -1) not in zip(integers[::2], integers[1::2], strict=True):
            integers += [-1, -1]
        else:
            raise Declined(f"{describe(node)} has a shape that is not known in advance")
    result = c.emit(name, x, *others, integers=integers)
    result.stage = x.stage
    return _moved(result, x)


def target_sizes(c: Compiler, node: ir.Node, index: int) -> list[Int | None]:
    shape = c.facts(operand(node, index)).elements
    if shape is None or any(isinstance(dim, int) and dim < 0 for dim in shape):
        raise Declined(f"{describe(node)} has a shape that is not known in advance")
    return list(shape)


@lowers("Reshape", "Flatten")
def _reshape(c: Compiler, node: ir.Node) -> Register:
    return _sized(c, node, "Reshape", c[operand(node)], args.shape_of(c.facts, node.outputs[0]))


@lowers("Expand")
def _expand(c: Compiler, node: ir.Node) -> Register:
    return _sized(c, node, "Expand", c[operand(node)], target_sizes(c, node, 1))


@lowers("ConstantOfShape")
def _constant_of_shape(c: Compiler, node: ir.Node) -> Register:
    fill = c.facts(node.outputs[0]).uniform
    if not isinstance(fill, float | bool):
        raise Declined(f"{describe(node)} makes integers")
    return _sized(c, node, "Expand", c.constant(float(fill)), target_sizes(c, node, 0))


@lowers("Squeeze", "Unsqueeze", "Transpose")
def _axes(c: Compiler, node: ir.Node) -> Register:
    if node.op_type == "Unsqueeze":
        axes = args.fixed_list(c.facts, node, "axes", 1) or []
    else:
        axes = (args.squeezed_axes if node.op_type == "Squeeze" else args.permutation)(
            c.facts, node
        )
    x = c[operand(node)]
    return _moved(c.emit(node.op_type, x, integers=axes), x)


@lowers("Slice")
def _slice(c: Compiler, node: ir.Node) -> Register:
    x = c[operand(node)]
    for bounds in args.slices(c.facts, node):
        fixed = [bound for bound in bounds if isinstance(bound, int)]
        if len(fixed) < len(bounds):
            raise Declined(f"{describe(node)} has bounds that are not constant")
        x = _moved(c.emit("Slice", x, integers=fixed), x)
    return x


@lowers("Split")
def _split(c: Compiler, node: ir.Node) -> list[Register]:
    x, (axis, ranges) = c[operand(node)], args.split_ranges(c.facts, node)
    return [_moved(c.emit("Slice", x, integers=[axis, r.start, r.stop, 1]), x) for r in ranges]


@lowers("Concat")
def _concat(c: Compiler, node: ir.Node) -> Register:
    # ORT does not check the shape of an empty piece.
    pieces = [v for v in operands(node) if 0 not in args.shape_of(c.facts, v)] or operands(node)
    axis, result = args.axis_of(c.facts, node), args.shape_of(c.facts, node.outputs[0])
    for value in pieces:
        shape = args.shape_of(c.facts, value)
        if len(shape) != len(result):
            raise Declined(f"{describe(node)} joins tensors of different ranks")
        fits = shape[:axis] + shape[axis + 1 :] == result[:axis] + result[axis + 1 :]
        if not fits and not is_size(shape[axis] - 1):
            raise Declined(f"{describe(node)} has a piece that may be empty and of any shape")
    return c.emit("Concat", *(c[value] for value in pieces), integers=[attribute(node, "axis")])


@lowers("Gather")
def _gather(c: Compiler, node: ir.Node) -> Register:
    table, axis, indices = c[operand(node)], args.axis_of(c.facts, node), c.facts(operand(node, 1))
    size = args.shape_of(c.facts, operand(node))[axis]
    if indices.rank == 0 and indices.constant is not None:
        start = indices.scalar
        # An index out of range leaves nothing for Squeeze, which then fails as Gather would.
        entry = c.emit("Slice", table, integers=[axis, start, start + 1 or args.END, 1])
        return _moved(c.emit("Squeeze", entry, integers=[axis]), table)
    if isinstance(size, int) and size >= 2**24:
        raise Declined(f"{describe(node)} has a table too large for float32 to index")
    return _moved(c.emit("Gather", table, c[operand(node, 1)], integers=[axis]), table)


# Reductions


def _reduced(c: Compiler, name: str, x: Register, axes: Sequence[int]) -> Register:
    return c.emit(name, x, integers=[1, *axes])


@lowers(
    *(
        f"Reduce{name}"
        for name in (
            "Sum",
            "Mean",
            "Max",
            "Min",
            "Prod",
            "L1",
            "L2",
            "SumSquare",
            "LogSum",
            "LogSumExp",
        )
    )
)
def _reduce(c: Compiler, node: ir.Node) -> Register:
    (x,), op, axes = floats(c, node, 1), node.op_type, args.reduced_axes(c.facts, node)
    if not axes and c.facts(operand(node)).rank:
        raise Declined(f"{describe(node)} reduces no axis")
    if op == "ReduceLogSumExp":
        # The largest value is kept finite, so that infinities do not cancel into NaN.
        peak = c.emit(
            "Clip", _reduced(c, "ReduceMax", x, axes), c.constant(-_LARGEST), c.constant(_LARGEST)
        )
        total = _reduced(c, "ReduceSum", c.emit("Exp", c.emit("Sub", x, peak)), axes)
        x = c.emit("Add", c.emit("Log", total), peak)
    elif op in ("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum"):
        x = (
            x
            if op == "ReduceLogSum"
            else c.emit("Abs", x)
            if op == "ReduceL1"
            else c.emit("Mul", x, x)
        )
        x = _reduced(c, "ReduceSum", x, axes)
        x = (
            c.emit("Sqrt", x)
            if op == "ReduceL2"
            else c.emit("Log", x)
            if op == "ReduceLogSum"
            else x
        )
    else:
        x = _reduced(c, op, x, axes)
    return x if attribute(node, "keepdims", 1) else c.emit("Squeeze", x, integers=axes)


def _trailing_axes(c: Compiler, node: ir.Node, default: int) -> range:
    return range(args.axis_of(c.facts, node, default), len(args.shape_of(c.facts, operand(node))))


@lowers("Softmax", "LogSoftmax")
def _softmax(c: Compiler, node: ir.Node) -> Register:
    (x,) = floats(c, node)
    axes = _trailing_axes(c, node, -1)[:1] if c.facts.opset >= 13 else _trailing_axes(c, node, 1)
    x = c.emit("Sub", x, _reduced(c, "ReduceMax", x, axes))
    powers = c.emit("Exp", x)
    total = _reduced(c, "ReduceSum", powers, axes)
    if node.op_type == "Softmax":
        return c.emit("Div", powers, total)
    return c.emit("Sub", x, c.emit("Log", total))


def _check_broadcasts_plainly(c: Compiler, node: ir.Node, value: ir.Value, count: int) -> None:
    """ORT may read a scale or a bias with one entry for each normalised element as a flat list."""
    x, shape = args.shape_of(c.facts, operand(node)), args.shape_of(c.facts, value)
    is_aligned = shape[-count:] == x[-count:] or set(shape[:-count]) <= {1}
    pairs = zip(reversed(shape), reversed(x), strict=False)
    clashes = any(
        isinstance(size, int) and isinstance(dim, int) and dim not in (1, size)
        for dim, size in pairs
    )
    if len(shape) > len(x) or clashes or not is_aligned:
        raise Declined(f"{describe(node)} has a scale or a bias of another shape than its input")


@lowers("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def _normalization(c: Compiler, node: ir.Node) -> list[Register]:
    (x, scale, *bias), axes = floats(c, node), _trailing_axes(c, node, -1)
    if attribute(node, "stash_type", 1) != 1:
        raise Declined(f"{describe(node)} keeps its statistics in another type")
    for value in operands(node)[1:]:
        _check_broadcasts_plainly(c, node, value, len(axes))
    centres = node.op_type == "LayerNormalization"
    mean = _reduced(c, "ReduceMean", x, axes)
    x = c.emit("Sub", x, mean) if centres else x
    variance = _reduced(c, "ReduceMean", c.emit("Mul", x, x), axes)
    deviation = c.emit(
        "Sqrt", c.emit("Affine", variance, alpha=1, beta=attribute(node, "epsilon", 1e-5))
    )
    x = c.emit("Mul", c.emit("Div", x, deviation), scale)
    y = c.emit("Add", x, *bias) if bias else x
    return [y, mean, c.emit("Reciprocal", deviation)] if centres else [y]


# Products


def _matrix(c: Compiler, value: ir.Value) -> Array | None:
    fact = c.facts(value)
    return (
        fact.constant if fact.rank == 2 and fact.size and fact.dtype == ir.DataType.FLOAT else None
    )


def _bias(c: Compiler, value: ir.Value | None, columns: int, rank: int) -> Array | None:
    bias = c.facts.constant(value) if value is not None and c.facts(value).size == columns else None
    fits = bias is not None and bias.shape[-1:] == (columns,) and bias.ndim <= rank
    return bias.reshape(-1) if bias is not None and fits else None


def linear(c: Compiler, x: ir.Value | Register, weights: Array, bias: Array | None) -> Register:
    """Emit x @ weights.T + bias. Of a joined x, the part that needs no state can be hoisted."""
    concat = made_by(c.facts.source(x), "Concat") if isinstance(x, ir.Value) else None
    parts = [(c[x] if isinstance(x, ir.Value) else x, weights)]
    if (
        concat
        and parts[0][0].instruction
        and args.axis_of(c.facts, concat) + 1 == c.facts(concat.outputs[0]).rank
    ):
        pieces = operands(concat)
        widths = [w for v in pieces if isinstance(w := args.shape_of(c.facts, v)[-1], int) and w]
        if (
            len(widths) == len(pieces)
            and sum(widths) == weights.shape[1]
            and len({c[v].stage for v in pieces}) > 1
        ):
            blocks = np.split(weights, np.cumsum(widths)[:-1], axis=1)
            parts = sorted(
                zip((c[v] for v in pieces), blocks, strict=True), key=lambda part: part[0].stage
            )
    products = [
        c.emit(
            "Linear",
            piece,
            c.constant(block),
            *([c.constant(bias)] if i == 0 and bias is not None else []),
        )
        for i, (piece, block) in enumerate(parts)
    ]
    return functools.reduce(functools.partial(c.emit, "Add"), products)


@lowers("MatMul")
def _matmul(c: Compiler, node: ir.Node) -> Register:
    a, b = floats(c, node)
    weights = _matrix(c, operand(node, 1))
    return c.emit("MatMul", a, b) if weights is None else linear(c, operand(node), weights.T, None)


@lowers("Gemm")
def _gemm(c: Compiler, node: ir.Node) -> Register:
    a, b, *addend = floats(c, node)
    alpha, beta = attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0)
    flip_a, flip_b = attribute(node, "transA", 0), attribute(node, "transB", 0)
    a = c.emit("Transpose", a, integers=[1, 0]) if flip_a else a
    weights, bias = _matrix(c, operand(node, 1)), None
    if weights is None:
        result = c.emit("MatMul", a, c.emit("Transpose", b, integers=[1, 0]) if flip_b else b)
    else:
        weights = weights if flip_b else weights.T
        bias = _bias(c, optional_input(node, 2), len(weights), 2) if alpha == beta == 1 else None
        result = linear(c, a if flip_a else operand(node), weights, bias)
    result = result if alpha == 1 else c.emit("Affine", result, alpha=alpha)
    if not addend or bias is not None or beta == 0:
        return result
    return c.emit(
        "Add", result, addend[0] if beta == 1 else c.emit("Affine", addend[0], alpha=beta)
    )


@lowers(*(f"{DOMAIN}.{op}" for op in INPUTS if op.endswith(("Cell", "Sequence"))))
def _recurrent(c: Compiler, node: ir.Node) -> list[Register]:
    own = RecurrentNode.read(node)
    registers: dict[str, Register] = {}
    for name in own.inputs:
        value, weights = (
            own.value(name),
            None if name in ("X", "H0", "C0") else own.array(c.facts, name),
        )
        if name in ("X", "H0", "C0") and value is not None:
            registers[name] = c[value]
        elif weights is None or name in ("lengths", "mask") or own.attributes.get("reverse_y"):
            raise Declined(
                f"{describe(node)} has lengths, a mask, a reversed output or run-time weights"
            )
        else:
            registers[name] = c.constant(weights)
    listed = [registers.get(name) for name in INPUTS[own.op]]
    instruction = Instruction(own.op, listed, attributes=own.attributes)
    c.program.instructions.append(instruction)
    return instruction.results
