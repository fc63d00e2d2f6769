"""The values of nodes' outputs: constants, and shape arithmetic carried out on symbols."""

import functools

import numpy as np
import onnx
import onnx_ir as ir

from ort_recurrent.base.interrupts import reraise_interrupt
from ort_recurrent.base.probe_options import probe_options, run_probe
from ort_recurrent.compiler.graph.fact import INTEGERS, Array, FactSource
from ort_recurrent.compiler.graph.nodes import Declined, describe, operands
from ort_recurrent.compiler.graph.symbols import AllPositive, Expr
from ort_recurrent.compiler.ops.moving import Move
from ort_recurrent.compiler.ops.record import Op
from ort_recurrent.compiler.ops.wrapping import is_worth_keeping

# A tiny hostile model could describe a huge constant.
_MAX_MADE_ELEMENTS = 1 << 24


def _run_in_ort(facts: FactSource, node: ir.Node, arrays: list[Array], index: int) -> Array:
    """Compute one output of a node in ORT, so that it has the bits that it would at run time."""
    feeds = {value.name or "": array for value, array in zip(operands(node), arrays, strict=True)}
    types = {name: onnx.helper.np_dtype_to_tensor_dtype(a.dtype) for name, a in feeds.items()}
    inputs = [onnx.helper.make_tensor_value_info(name, kind, None) for name, kind in types.items()]
    output = onnx.ValueInfoProto(name=node.outputs[index].name)
    graph = onnx.helper.make_graph([ir.serde.serialize_node(node)], "fold", inputs, [output])
    opsets = [onnx.helper.make_opsetid("", facts.opset)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = probe_options()
    data, feeds = model.SerializeToString(), {k: np.array(v, order="C") for k, v in feeds.items()}
    try:
        result: Array = run_probe(data, options, feeds)[0]
    except Exception as error:  # ORT's errors have no narrower base
        reraise_interrupt(error)
        raise Declined(f"ORT cannot compute {describe(node)}: {error}") from None
    return result


def _fold(op: Op, index: int) -> Array | None:
    fact = op.facts(op.node.outputs[index])
    data = op.data() if isinstance(op, Move) else op.inputs
    arrays = [array for value in data if (array := op.facts(value).constant) is not None]
    if len(arrays) < len(data) or fact.size is None or fact.dtype is None:
        return None
    if fact.size > max(_MAX_MADE_ELEMENTS, 4 * sum(array.size for array in arrays)):
        return None
    try:
        if isinstance(op, Move):
            return op.move(arrays, index)
        return _run_in_ort(op.facts, op.node, arrays, index)
    except Declined:
        return None  # the node will fail, or work, when the model runs


def _fits(elements: Array, dtype: ir.DataType) -> bool:
    """Return whether the type holds these Python integers, which unlike the model's do not wrap."""
    if dtype not in INTEGERS:
        return True
    limits = np.iinfo(dtype.numpy())
    return all(limits.min <= element <= limits.max for element in elements.flat)


def _without_hashes(elements: Array, dtype: ir.DataType | None) -> Array | None:
    """Return the elements, or None if one may wrap so often that its polynomial says nothing."""
    is_kept = all(is_worth_keeping(element, dtype) for element in elements.flat)
    numbers = np.array([each for each in elements.flat if isinstance(each, int)], object)
    return elements if is_kept and (dtype is None or _fits(numbers, dtype)) else None


def evaluate(op: Op) -> None:
    """Add what is known of their values to the facts of a standard node's outputs."""
    folds = op.folds and all(op.facts(value).load for value in op.inputs)
    for index, output in enumerate(op.node.outputs):
        fact = op.facts(output)
        if folds and fact.size is not None:
            fact.load = functools.partial(_fold, op, index)
        elements = op.elements(index) if fact.is_small else None
        if elements is None or any(element is None for element in elements.flat):
            fact.fill = op.fill()
        elif any(isinstance(element, Expr | AllPositive) for element in elements.flat):
            fact.symbolic = _without_hashes(elements, fact.dtype)
        elif fact.dtype is not None and _fits(elements, fact.dtype):
            fact.load = functools.partial(np.asarray, elements.astype(fact.dtype.numpy()))
