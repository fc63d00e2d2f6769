"""Proving that a node treats each step of a sequence on its own."""

from dataclasses import dataclass

import onnx_ir as ir

from ort_recurrent.analysis import arguments as args
from ort_recurrent.analysis.facts import Facts
from ort_recurrent.analysis.shapes import BROADCASTING, REDUCTIONS, RESHAPES, UNARY, product
from ort_recurrent.analysis.values import MOVES
from ort_recurrent.graph.nodes import Declined, attribute, op_of, operand, optional_input, subgraphs
from ort_recurrent.graph.symbols import AllPositive, Expr, Int, exact_quotient

_ALONG_AN_AXIS = {
    **dict.fromkeys(("ArgMax", "ArgMin", "Concat", "Split"), 0),
    **dict.fromkeys(("Hardmax", "LogSoftmax", "LpNormalization", "Softmax", "TopK"), -1),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), -1),
}
_FOR_EACH_BATCH_ENTRY = {
    *("AveragePool", "Conv", "ConvTranspose", "GlobalAveragePool", "GlobalMaxPool"),
    *("GroupNormalization", "InstanceNormalization", "MaxPool"),
}


@dataclass(frozen=True)
class TimeAxis:
    axis: int
    # If a Reshape has merged time with other axes: the number of entries that come before it.
    merged_after: Int | None = None


def time_axis_in(facts: Facts, value: ir.Value, steps: Expr) -> int:
    shape = args.shape_of(facts, value)
    axes = [i for i, dim in enumerate(shape) if steps in facts.roots(dim)]
    if len(axes) != 1:
        raise Declined("its result does not have exactly one entry for each step")
    return axes[0]


def depends_on_length(facts: Facts, value: ir.Value, steps: Expr) -> bool:
    """Return whether a value that holds no frames would still differ with the chunk."""
    fact = facts(value)
    numbers = [fact.fill] if fact.symbolic is None else list(fact.symbolic.flat)
    numbers += [v for n in numbers if isinstance(n, AllPositive) for v in n.values]
    numbers += list(fact.shape or ()) if fact.fill is None else []
    return any(isinstance(n, Expr) and steps in facts.roots(n) for n in numbers)


def repeated_over_time(facts: Facts, node: ir.Node, steps: Expr) -> TimeAxis | None:
    """Return the axis along which an Expand or a Tile repeats one entry for each step."""
    if op_of(node) not in ("Expand", "Tile"):
        return None
    before, after = facts(operand(node)).shape, facts(node.outputs[0]).shape
    if before is None or after is None or steps not in after:
        return None
    axis = time_axis_in(facts, node.outputs[0], steps)
    return TimeAxis(axis) if ((1,) * len(after) + before)[axis - len(after)] == 1 else None


def _axes_mixed(facts: Facts, node: ir.Node, index: int) -> list[int]:
    """Return the axes of an input along which the node combines or selects entries."""
    op, rank = op_of(node), len(args.shape_of(facts, operand(node, index)))
    if op in (*UNARY, *BROADCASTING, *RESHAPES, "Dropout", "Expand", "Transpose") or (
        op,
        index,
    ) == ("Gather", 1):
        return []
    if op in REDUCTIONS:
        return args.reduced_axes(facts, node)
    if op == "Gather":
        return [args.axis_of(facts, node)]
    if op == "Tile":
        repeats = args.symbolic_list(facts, node, "repeats", 1) or []
        return [axis for axis, count in enumerate(repeats) if count != 1]
    if op == "CumSum" and isinstance(along := facts(operand(node, 1)).scalar, int):
        return [args.positive_axis(along, rank)]
    if op in ("QuantizeLinear", "DequantizeLinear") and facts(operand(node, 1)).size == 1:
        return []
    if op == "Slice":
        return [cut[0] for cut in args.slices(facts, node)]
    if op in _ALONG_AN_AXIS:
        flattens = op in ("Softmax", "LogSoftmax", "Hardmax") and facts.opset < 13
        axis = args.axis_of(facts, node, 1 if flattens else _ALONG_AN_AXIS[op])
        return list(range(axis, rank)) if flattens or op.startswith(("Layer", "RMS")) else [axis]
    if op == "MatMul":
        return [rank - 1] if index == 0 or rank == 1 else [rank - 2]
    if op == "Gemm":
        return (
            []
            if index == 2
            else [int((index == 0) != bool(attribute(node, ("transA", "transB")[index], 0)))]
        )
    if op == "BatchNormalization" and index == 0 and not attribute(node, "training_mode"):
        return [1]
    if op == "Pad" and index == 0 and optional_input(node, 3) is None:
        pads = args.fixed_list(facts, node, "pads", 1) or []
        return [axis for axis in range(rank) if any(pads[axis::rank])]
    if op in _FOR_EACH_BATCH_ENTRY and index == 0:
        return [
            axis
            for axis in range(1, rank)
            if op != "Conv" or axis not in args.pointwise_axes(facts, node)
        ]
    raise Declined("it is not known to treat each step on its own")


def follow_time(
    facts: Facts, node: ir.Node, timed: dict[ir.Value, TimeAxis], steps: Expr
) -> list[TimeAxis]:
    """Return where time is in each output, given where it is in some inputs; or raise Declined."""
    if subgraphs(node):
        raise Declined("it reads the frames inside a graph of its own")
    op, merged = op_of(node), set()
    for index, value in enumerate(node.inputs):
        if value in timed:
            if timed[value].axis in _axes_mixed(facts, node, index):
                raise Declined("it mixes steps")
            merged.add(timed[value].merged_after)
    found = [time_axis_in(facts, value, steps) for value in node.outputs]
    shapes = [args.shape_of(facts, value) for value in node.outputs]
    after = merged.pop()
    if op in RESHAPES:
        own = timed[operand(node)]
        before = (
            product(args.shape_of(facts, operand(node))[: own.axis]) if after is None else after
        )
        if shapes[0][found[0]] != steps:
            if exact_quotient(before, product(shapes[0][: found[0]])) is None:
                raise Declined("it moves values between steps")
            return [TimeAxis(found[0], before)]
        if product(shapes[0][: found[0]]) != before:
            raise Declined("it moves values between steps")
        return [TimeAxis(found[0])]
    # Merged steps stay in their order if the axes up to theirs stay where they are.
    heads = {shape[: axis + 1] for shape, axis in zip(shapes, found, strict=True)} | {
        args.shape_of(facts, v)[: timed[v].axis + 1] for v in node.inputs if v in timed
    }
    if merged or (after is not None and (len(heads) > 1 or (op in MOVES and found[0]))):
        raise Declined("its steps are merged with another axis")
    if after is None and any(
        shape[axis] != steps for shape, axis in zip(shapes, found, strict=True)
    ):
        raise Declined("it changes the number of steps")
    return [TimeAxis(axis, after) for axis in found]
