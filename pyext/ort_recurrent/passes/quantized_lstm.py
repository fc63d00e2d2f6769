"""Take over ORT's DynamicQuantizeLSTM, keeping its integer weights where they fit our form."""

import numpy as np
import onnx_ir as ir

from ort_recurrent.base.precision import shrink
from ort_recurrent.base.signatures import INPUTS, QUANTIZED_LSTM
from ort_recurrent.editing.editor import Editor
from ort_recurrent.graph.fact import Array
from ort_recurrent.graph.nodes import (
    Declined,
    all_nodes,
    attributes_of,
    label,
    op_of,
    optional_input,
)
from ort_recurrent.graph.recurrent_node import RecurrentNode
from ort_recurrent.passes.standard_nodes import replace_standard


def rewrite_quantized_lstms(editor: Editor) -> None:
    for node in all_nodes(editor.model.graph):
        if op_of(node) != QUANTIZED_LSTM:
            continue
        with editor.report.deciding(label(node), node.op_type) as decision:
            if editor.settings.weights != "int8":
                raise Declined(
                    "our int8 rounds differently, so it takes over only with weights='int8'"
                )
            named = zip(INPUTS["LSTM"], node.inputs, strict=False)
            standard = RecurrentNode(
                "LSTM", "", {k: v for k, v in named if v is not None}, attributes_of(node)
            )
            for name, index, scale_index in (("W", 1, 8), ("R", 2, 10)):
                standard.inputs[name], standard.inputs[f"{name}_scale"] = _matrix(
                    editor, node, index, scale_index
                )
            replace_standard(editor, node, standard, decision)


def _matrix(editor: Editor, node: ir.Node, index: int, scale_index: int) -> tuple[Array, Array]:
    """Return [D, 4H, inputs] levels and [D, 4H] scales, from ORT's transposed, offset ones."""
    stored, scales, zeros = (
        editor.facts.constant(optional_input(node, i))
        for i in (index, scale_index, scale_index + 1)
    )
    if stored is None or scales is None or zeros is None or stored.ndim != 3:
        raise Declined("its weights are not constant")
    levels = stored.transpose(0, 2, 1).astype(np.int32) - zeros.reshape(len(stored), -1, 1)
    scales = np.broadcast_to(scales.reshape(len(stored), -1), levels.shape[:2])
    if np.abs(levels).max(initial=0) <= 127:
        return levels.astype(np.int8), scales
    small, new_scales = shrink(levels * scales[..., None], "int8", label(node))
    assert new_scales is not None
    return small, new_scales
