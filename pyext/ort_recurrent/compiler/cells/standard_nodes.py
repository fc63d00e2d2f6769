"""Turn each LSTM, GRU and RNN node into a sequence op, or a cell op if it has exactly one step.

Constant weights are put in FICO order, with the two biases merged. Run-time weights stay as they
are, and attributes describe them. A node that the kernel would refuse stays, and fails as before.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from ort_recurrent._core import check_attributes
from ort_recurrent.base.gates import convert_gates
from ort_recurrent.base.interrupts import reraise_interrupt
from ort_recurrent.base.precision import shrink
from ort_recurrent.base.signatures import GATE_COUNT, INPUTS, QUANTIZED_LSTM, STANDARD_ATTRIBUTES
from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.editing.report import Decision
from ort_recurrent.compiler.graph import layouts
from ort_recurrent.compiler.graph.fact import Array
from ort_recurrent.compiler.graph.nodes import (
    Declined,
    all_nodes,
    attributes_of,
    is_used,
    label,
    op_of,
    operands,
    optional_input,
)
from ort_recurrent.compiler.graph.recurrent_node import RecurrentNode
from ort_recurrent.compiler.graph.symbols import could_be_equal

_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def rewrite_standard_nodes(editor: Editor) -> None:
    for node in all_nodes(editor.model.graph):
        if op_of(node) in GATE_COUNT:
            with editor.report.deciding(label(node), node.op_type) as decision:
                standard = RecurrentNode.read(node)
                _check_types(editor, node, standard)
                _replace(editor, node, standard, decision)


def _check_types(editor: Editor, node: ir.Node, standard: RecurrentNode) -> None:
    """Decline a node that breaks ONNX's schema. Our ops accept more, but it must stay an error."""
    values = {name: standard.value(name) for name in standard.inputs}
    types = {name: editor.facts(value).dtype for name, value in values.items() if value is not None}
    has_too_many = len(operands(node)) > len(values)
    if has_too_many or not values.keys() >= {"X", "W", "R"}:
        raise Declined("it is not valid: it has the wrong number of inputs")
    if types.pop("lengths", None) not in (None, ir.DataType.INT32):
        raise Declined("it is not valid: sequence_lens must be int32")
    known = set(types.values()) - {None}
    if len(known) > 1 or not known <= set(_FLOATS):
        raise Declined("it is not valid: its inputs must all have one floating type")
    if editor.facts.opset < 7:
        raise Declined(f"opset {editor.facts.opset} is older than 7")


def _check_attributes_and_weights(editor: Editor, standard: RecurrentNode) -> None:
    for name in sorted(standard.attributes.keys() - STANDARD_ATTRIBUTES):
        raise Declined(f"it has the unknown attribute {name!r}")
    try:
        check_attributes(standard.kind, standard.attributes)
    except ValueError as error:
        reraise_interrupt(error)
        raise Declined(f"it is not valid: {error}") from None
    sizes = standard.sizes(editor.facts)
    d, h = sizes["D"], standard.attributes.get("hidden_size", sizes["H"])
    width = GATE_COUNT[standard.kind] * h
    expected = {"R": (d, width, h), "W": (d, width, None), "B": (d, 2 * width), "P": (d, 3 * h)}
    for name, wanted in expected.items():
        shape = standard.shape(editor.facts, name)
        if shape is not None and not could_be_equal(shape, wanted):
            raise Declined(f"it is not valid: {name} has the wrong shape, {list(shape)}")


def _attributes(standard: RecurrentNode) -> dict[str, Any]:
    attributes = {k: v for k, v in standard.attributes.items() if k != "layout"}
    attributes |= {f"{of}_layout": standard.layout(of) for of in ("x", "state", "y")}
    attributes["non_finite"] = "as_ort_with_bias" if "B" in standard.inputs else "as_ort"
    if standard.kind == "RNN":
        # ORT's RNN has oddities that our ops do not.
        if "activations" in attributes:
            attributes["activations"] = attributes["activations"][: standard.directions]
        if attributes.get("clip") == 0:
            raise Declined("a clip of 0 makes its state constant")
        if not attributes.get("clip", 1) > 0:
            del attributes["clip"]
    return attributes


def _merged_bias(bias: Array, linear_before_reset: bool) -> Array:
    # The sum of two 16-bit values need not be one.
    w, r = np.split(bias.astype(np.float64 if bias.dtype == np.float64 else np.float32), 2, axis=1)
    if not linear_before_reset:
        return np.asarray(w + r)
    n = w.shape[1] // 3 * 2  # where the candidate's biases start, which stay apart
    return np.concatenate([(w + r)[:, :n], w[:, n:], r[:, n:]], axis=1)


def _convert_weights(editor: Editor, recurrent: RecurrentNode) -> None:
    names = [k for k in ("W", "R", "B", "P", "W_scale", "R_scale") if k in recurrent.inputs]
    arrays: dict[str, Array | None] = {name: recurrent.array(editor.facts, name) for name in names}
    constants = {name: array for name, array in arrays.items() if array is not None}
    if "B" in constants:
        linear_before_reset = bool(recurrent.attributes.get("linear_before_reset"))
        constants["B"] = _merged_bias(constants["B"], linear_before_reset)
    elif "B" in arrays:
        recurrent.attributes["split_bias"] = 1
    if recurrent.kind == "LSTM" and len(constants) < len(arrays):
        recurrent.attributes["gate_order"] = "iofc"
    elif recurrent.kind == "LSTM":
        constants |= {k: convert_gates(v, "iofc", axis=1) for k, v in constants.items() if k != "P"}
    recurrent.inputs |= constants


def _as_cell(editor: Editor, recurrent: RecurrentNode) -> RecurrentNode | None:
    weights = recurrent.inputs.keys() - {"X", "H0", "C0"}
    if recurrent.sizes(editor.facts)["T"] != 1 or recurrent.directions != 1:
        return None
    if editor.settings.for_streaming:
        return None  # streaming works on the axis of time, even if it has one step
    if not all(isinstance(recurrent.inputs[name], np.ndarray) for name in weights):
        return None
    unwanted = "direction", "y_layout"
    attributes = {k: v for k, v in recurrent.attributes.items() if k not in unwanted}
    attributes["x_layout"] = recurrent.layout("x").replace("T", "1")
    inputs = {k: v[0] if isinstance(v, np.ndarray) else v for k, v in recurrent.inputs.items()}
    return RecurrentNode(recurrent.kind, "Cell", inputs, attributes)


def _replace(editor: Editor, node: ir.Node, standard: RecurrentNode, decision: Decision) -> None:
    """Put one of our ops in the place of ``node``, which computes what ``standard`` does."""
    _check_attributes_and_weights(editor, standard)
    decision.sizes = standard.summary(editor.facts)
    if len(node.outputs) > len(standard.output_names):
        raise Declined("it is not valid: it has too many outputs")
    attributes = _attributes(standard)
    recurrent = RecurrentNode(standard.kind, "Sequence", dict(standard.inputs), attributes)
    _convert_weights(editor, recurrent)
    drop_needless_inputs(editor, recurrent)
    outputs = editor.add_recurrent(node, _as_cell(editor, recurrent) or recurrent)
    new = outputs["Ho"].producer()
    old = dict(zip(standard.output_names, node.outputs, strict=False))
    for name in reversed(old):
        if not is_used(old[name]):
            continue
        if name not in outputs:
            time = recurrent.layout("y").index("T")
            outputs[name] = editor.add(node, "Unsqueeze", outputs["Ho"], axes=[time])
        editor.replace(old[name], outputs[name])
    editor.succeed(new, node, decision=decision)


def rewrite_quantized_lstms(editor: Editor) -> None:
    """Make ORT's DynamicQuantizeLSTM one of our ops, with its own weights where they fit our form.

    Our int8 rounds differently, so it must be asked for. Otherwise the node goes into a program.
    """
    if editor.settings.weights != "int8":
        return
    for node in all_nodes(editor.model.graph):
        if op_of(node) != QUANTIZED_LSTM:
            continue
        with editor.report.deciding(label(node), node.op_type) as decision:
            named = zip(INPUTS["LSTM"], node.inputs, strict=False)
            inputs = {name: value for name, value in named if value is not None}
            standard = RecurrentNode("LSTM", "", dict(inputs), attributes_of(node))
            for name, index, scale_index in (("W", 1, 8), ("R", 2, 10)):
                integers, scales = _quantized_matrix(editor, node, index, scale_index)
                standard.inputs |= {name: integers, f"{name}_scale": scales}
            _replace(editor, node, standard, decision)


def _quantized_matrix(editor: Editor, node: ir.Node, index: int, scale: int) -> tuple[Array, Array]:
    """Convert ORT's transposed, offset weights to [D, 4H, inputs] int8 and [D, 4H] scales."""
    stored, scales, zeros = (
        editor.facts.constant(optional_input(node, i)) for i in (index, scale, scale + 1)
    )
    if stored is None or scales is None or zeros is None or stored.ndim != 3:
        raise Declined("its weights are not constant")
    integers = stored.transpose(0, 2, 1).astype(np.int32) - zeros.reshape(len(stored), -1, 1)
    scales = np.broadcast_to(scales.reshape(len(stored), -1), integers.shape[:2])
    if np.abs(integers).max(initial=0) <= 127:
        return integers.astype(np.int8), scales
    small, new_scales = shrink(integers * scales[..., None], "int8", label(node))
    assert new_scales is not None
    return small, new_scales


def drop_needless_inputs(editor: Editor, recurrent: RecurrentNode) -> None:
    """Leave out zero states and full lengths, where their shapes are proved right."""
    facts = editor.facts
    if (lengths := recurrent.value("lengths")) is not None:
        sizes = recurrent.sizes(facts)
        if facts(lengths).shape == (sizes["N"],) and facts(lengths).uniform == sizes["T"]:
            del recurrent.inputs["lengths"]
    for name in ("H0", "C0"):
        state = recurrent.value(name)
        if state is None or facts(state).uniform != 0:
            continue
        others = {key: value for key, value in recurrent.inputs.items() if key != name}
        without = RecurrentNode(recurrent.kind, recurrent.form, others, recurrent.attributes)
        implied = layouts.shape_for(recurrent.layout("state"), without.output_sizes(facts, name))
        if facts(state).shape == implied:
            del recurrent.inputs[name]
