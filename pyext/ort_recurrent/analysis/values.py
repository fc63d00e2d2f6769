"""The values of nodes' outputs: constants, and shape arithmetic carried out on symbols."""

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from ort_recurrent.analysis import arguments as args
from ort_recurrent.analysis.fact import INTEGERS, Array, object_array, stored_fact
from ort_recurrent.analysis.shapes import BROADCASTING, COMPARISONS, REDUCTIONS, RESHAPES, UNARY
from ort_recurrent.base.probe_options import probe_options
from ort_recurrent.graph.nodes import Declined, attribute, describe, operand, operands
from ort_recurrent.graph.symbols import AllPositive, Expr, exact_quotient, is_size

if TYPE_CHECKING:
    from ort_recurrent.analysis.facts import Facts

# Each output element is one of the first input's; for Concat, of any input's.
MOVES = {*RESHAPES, "Concat", "Expand", "Gather", "Identity", "Slice", "Split", "Transpose"}
_FOLDED = {
    *(*MOVES, *UNARY, *BROADCASTING, *REDUCTIONS, "ConstantOfShape", "DequantizeLinear", "Gemm"),
    *("MatMul", "Pad", "QuantizeLinear", "Range", "ScatterND", "Softmax", "Tile", "Einsum", "Mod"),
}
# A tiny hostile model could describe a huge constant.
_MAX_MADE_ELEMENTS = 1 << 24


def move(facts: "Facts", node: ir.Node, arrays: list[Array], index: int = 0) -> Array:
    """Carry out one of MOVES, for the output ``index``, on arrays of any type."""
    x, op, fact = arrays[0], node.op_type, facts(node.outputs[index])
    shape: Any = fact.shape
    if fact.size is None:
        raise Declined(f"the sizes of {describe(node)} are not fixed")
    if op == "Concat":
        pieces, axis = [a for a in arrays if a.size] or arrays[:1], args.axis_of(facts, node)
        if len({(a.shape[:axis], a.shape[axis + 1 :], a.dtype) for a in pieces}) > 1:
            raise Declined(f"{describe(node)} is not valid")
        x = np.concatenate(pieces, axis)
    elif op == "Expand":
        return np.broadcast_to(x, shape)
    elif op == "Transpose":
        return x.transpose(args.permutation(facts, node))
    elif op == "Gather":
        indices, axis = facts(operand(node, 1)).constant, args.axis_of(facts, node)
        if indices is None or indices.dtype.kind != "i":
            raise Declined(f"{describe(node)} has indices that are not constant")
        if np.any(indices < -x.shape[axis]) or np.any(indices >= x.shape[axis]):
            raise Declined(f"{describe(node)} has an index out of range")
        return np.asarray(x.take(indices, axis), x.dtype)
    elif op == "Split":
        axis, ranges = args.split_ranges(facts, node)
        return x.take(np.array(ranges[index], np.intp), axis)
    elif op == "Slice":
        for axis, start, end, step in args.slices(facts, node):
            if not isinstance(start, int) or not isinstance(end, int):
                raise Declined(f"{describe(node)} has bounds that are not constant")
            x = x.take(np.array(args.slice_range(x.shape[axis], start, end, step), np.intp), axis)
    if x.size != fact.size:
        raise Declined(f"{describe(node)} is not valid")
    return x.reshape(shape)


def _run_in_ort(facts: "Facts", node: ir.Node, arrays: list[Array], index: int) -> Array:
    """The runtime that would have computed the value is the best judge of it."""
    feeds = {value.name or "": array for value, array in zip(operands(node), arrays, strict=True)}
    inputs = [
        onnx.helper.make_tensor_value_info(
            name, onnx.helper.np_dtype_to_tensor_dtype(a.dtype), None
        )
        for name, a in feeds.items()
    ]
    output = onnx.ValueInfoProto(name=node.outputs[index].name)
    graph = onnx.helper.make_graph([ir.serde.serialize_node(node)], "fold", inputs, [output])
    opsets = [onnx.helper.make_opsetid("", facts.opset)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = probe_options()
    data, feeds = model.SerializeToString(), {k: np.array(v, order="C") for k, v in feeds.items()}
    try:
        session = ort.InferenceSession(data, options, ["CPUExecutionProvider"])
        result: Array = session.run(None, feeds)[0]
    except Exception as error:  # ORT's errors have no narrower base
        raise Declined(f"ORT cannot compute {describe(node)}: {error}") from None
    return result


def _fold(facts: "Facts", node: ir.Node, index: int) -> Array | None:
    fact = facts(node.outputs[index])
    try:
        if node.op_type in MOVES:
            data = operands(node) if node.op_type == "Concat" else [operand(node)]
        else:
            data = operands(node)
        arrays = [array for value in data if (array := facts(value).constant) is not None]
        if len(arrays) < len(data) or fact.size is None or fact.dtype is None:
            return None
        if fact.size > max(_MAX_MADE_ELEMENTS, 4 * sum(array.size for array in arrays)):
            return None
        if node.op_type in MOVES:
            return move(facts, node, arrays, index)
        return _run_in_ort(facts, node, arrays, index)
    except Declined:
        return None  # the node will fail, or work, when the model runs


def _compare(op: str, a: Any, b: Any) -> Any:
    if isinstance(a, AllPositive) or isinstance(b, AllPositive):
        return None
    if op == "Equal":
        if isinstance(a - b, int):
            return a == b
        return (
            False if (is_size(a) and is_size(-b - 1)) or (is_size(b) and is_size(-a - 1)) else None
        )
    margin = (b - a if op.startswith("Less") else a - b) + op.endswith("OrEqual")
    return margin > 0 if isinstance(margin, int) else AllPositive(frozenset({margin}))


def _both(a: Any, b: Any) -> Any:
    if isinstance(a, AllPositive) and isinstance(b, AllPositive):
        return AllPositive(a.values | b.values)
    return (
        (b if a else False) if isinstance(a, bool) else _both(b, a) if isinstance(b, bool) else None
    )


def _divide(a: Any, b: Any) -> Any:
    if b == 0:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    return exact_quotient(a, b)


def _negate(a: Any) -> Any:
    if isinstance(a, bool):
        return not a
    if not isinstance(a, AllPositive) or len(a.values) != 1:
        return None
    (margin,) = a.values
    return AllPositive(frozenset({1 - margin}))


_ON_ELEMENTS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Div": _divide,
    "And": _both,
    "Not": _negate,
    "Where": lambda choice, a, b: (a if choice else b) if isinstance(choice, bool) else None,
    **{op: functools.partial(_compare, op) for op in COMPARISONS},
}


def _as_exact(element: Any) -> Any:
    """Loops compare their counters as floats, which is exact for the integers that they reach."""
    if isinstance(element, float):
        return int(element) if element.is_integer() and abs(element) <= 2**24 else None
    return element if isinstance(element, int | Expr | AllPositive) else None


def _elements(facts: "Facts", node: ir.Node, index: int) -> Array | None:
    op, dtype = node.op_type, facts(node.outputs[index]).dtype
    if op == "Shape":
        shape = args.shape_of(facts, operand(node))
        return object_array(shape[attribute(node, "start") : attribute(node, "end")])
    if op == "SequenceLength":
        whole, axis, _ = args.unbound_tensor(facts, operand(node))
        return object_array(args.shape_of(facts, whole)[axis])
    data = [operand(node)] if op in MOVES - {"Concat"} else operands(node)
    is_exact = dtype in (*INTEGERS, ir.DataType.BOOL)
    if not is_exact and all(facts(value).symbolic is None for value in data):
        return None
    arrays = [array for value in data if (array := facts(value).elements) is not None]
    if len(arrays) < len(data):
        return None
    if op in MOVES:
        return move(facts, node, arrays, index)
    arrays = [object_array(np.frompyfunc(_as_exact, 1, 1)(array)) for array in arrays]
    if any(element is None for array in arrays for element in array.flat):
        return None
    are_numbers = all(isinstance(e, int | Expr) for array in arrays for e in array.flat)
    if not are_numbers and op not in ("And", "Cast", "Not", "Where"):
        return None
    if op == "Cast":
        to_bool, from_bool = (t == ir.DataType.BOOL for t in (dtype, facts(data[0]).dtype))
        kept = dtype in (*INTEGERS, ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.BOOL)
        may_have_rounded = (
            is_exact
            and facts(data[0]).dtype == ir.DataType.FLOAT
            and facts(data[0]).symbolic is not None
        )
        return arrays[0] if kept and not may_have_rounded and to_bool == from_bool else None
    if op == "ReduceProd" and is_exact and arrays[0].ndim == 1 and args.reduced_axes(facts, node):
        return object_array(np.prod(arrays[0]), (1,) * attribute(node, "keepdims", 1))
    if op in _ON_ELEMENTS and is_exact:
        return object_array(np.frompyfunc(_ON_ELEMENTS[op], len(arrays), 1)(*arrays))
    return None


def _fill(facts: "Facts", node: ir.Node) -> Any:
    op = node.op_type
    if op == "ConstantOfShape":
        value = attribute(node, "value")
        if value is None:
            return 0.0
        array = stored_fact(value).constant
        return array.item() if array is not None and array.size == 1 else None
    if op not in MOVES and op not in ("Cast", "Tile"):
        return None
    sources = [facts(value) for value in (operands(node) if op == "Concat" else [operand(node)])]
    fills = {fact.uniform if fact.is_small else fact.fill for fact in sources}
    fill = fills.pop() if len(fills) == 1 else None
    exact_cast = fill in (0, 1) or (is_size(fill) and facts(node.outputs[0]).dtype in INTEGERS)
    return fill if op != "Cast" or exact_cast else None


def _fits(elements: Array, dtype: ir.DataType) -> bool:
    """Python's integers do not wrap round as the model's do."""
    if dtype not in INTEGERS:
        return True
    limits = np.iinfo(dtype.numpy())
    return all(limits.min <= element <= limits.max for element in elements.flat)


def evaluate(facts: "Facts", node: ir.Node) -> None:
    """Add what is known of their values to the facts of a standard node's outputs."""
    folds = node.op_type in _FOLDED and all(facts(value).load for value in operands(node))
    for index, output in enumerate(node.outputs):
        fact = facts(output)
        if folds and fact.size is not None:
            fact.load = functools.partial(_fold, facts, node, index)
        elements = _elements(facts, node, index) if fact.is_small else None
        if elements is None or any(element is None for element in elements.flat):
            fact.fill = _fill(facts, node)
        elif any(isinstance(element, Expr | AllPositive) for element in elements.flat):
            fact.symbolic = elements
        elif fact.dtype is not None and _fits(elements, fact.dtype):
            fact.load = functools.partial(np.asarray, elements.astype(fact.dtype.numpy()))
