"""Taking the padding and the cuts over time out of a node, whose chunks come ready for it."""

from typing import Any

import numpy as np
import onnx_ir as ir

from ort_recurrent.editing.editor import Editor, graph_of
from ort_recurrent.graph.geometry import INT32_MAX
from ort_recurrent.graph.nodes import Declined, op_of
from ort_recurrent.ops import arguments as args
from ort_recurrent.ops.axes import Kept, Window
from ort_recurrent.ops.convolutions import Sliding
from ort_recurrent.ops.slicing import Pad
from ort_recurrent.ops.table import record_of


def remove_time_padding(editor: Editor, node: ir.Node, frames: ir.Value, window: Window) -> None:
    """Change the node in place so that it reads ``frames`` through ``window``."""
    record = record_of(editor.facts, node)
    if isinstance(record, Sliding):
        _set_sweeps(record, window)
    elif isinstance(record, Pad):
        _set_borders(editor, record, window.axis)
    elif op_of(node) == "Slice":
        _set_cuts(editor, node, window)
    else:  # a Concat with constants
        node.resize_inputs(1)
        node.replace_input_with(0, frames)


def _set_attributes(node: ir.Node, **values: Any) -> None:
    for attribute in ir.convenience.convert_attributes(values):
        node.attributes[attribute.name] = attribute


def _set_list(editor: Editor, node: ir.Node, name: str, index: int, values: list[int]) -> None:
    """Set a list that was an attribute until some opset made it an input."""
    if len(node.inputs) == 1 and ("pads" in node.attributes or "starts" in node.attributes):
        _set_attributes(node, **{name: values})
        return
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, editor.constant(graph_of(node), np.array(values, np.int64)))


def _set_sweeps(record: Sliding, window: Window) -> None:
    node, has_auto_pad = record.node, record.attribute("auto_pad", "").startswith("SAME")
    befores, afters = [], []
    for axis, (use, sweep) in enumerate(
        zip(record.spatial_axes(), record.sweeps(), strict=True), 2
    ):
        found = window if axis == window.axis else use if isinstance(use, Window) else sweep
        if found is sweep and has_auto_pad and not isinstance(use, Kept):
            raise Declined("its padding along another axis depends on that axis's size")
        befores.append(found.before)
        afters.append(found.after)
    for name in ("auto_pad", "output_shape", "output_padding"):
        node.attributes.pop(name, None)
    _set_attributes(node, pads=befores + [max(after, 0) for after in afters])
    if min(afters) < 0:  # only in a transposed convolution
        _set_attributes(node, output_padding=[max(-after, 0) for after in afters])


def _set_borders(editor: Editor, record: Pad, time: int) -> None:
    rank = record.input_rank()
    pads = [0] * 2 * rank
    for axis, before, after in record.fixed_borders():
        if axis != time:
            pads[axis], pads[rank + axis] = before, after
    record.node.resize_inputs(min(len(record.node.inputs), 3))  # without `axes`
    _set_list(editor, record.node, "pads", 1, pads)


def _set_cuts(editor: Editor, node: ir.Node, window: Window) -> None:
    cuts = [(window.axis, 0, INT32_MAX, window.stride)]
    for axis, start, end, step in args.slices(editor.facts, node):
        if axis == window.axis:
            continue
        if not isinstance(start, int) or not isinstance(end, int):
            raise Declined("it also cuts another axis, by bounds that are not constant")
        cuts.append((axis, start, end, step))
    axes, starts, ends, steps = map(list, zip(*cuts, strict=True))
    _set_list(editor, node, "starts", 1, starts)
    _set_list(editor, node, "ends", 2, ends)
    _set_list(editor, node, "axes", 3, axes)
    if len(node.inputs) > 1:
        _set_list(editor, node, "steps", 4, steps)
