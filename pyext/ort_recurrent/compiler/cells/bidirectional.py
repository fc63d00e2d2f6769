"""Merge a forward and a reverse sequence op that read the same input into one bidirectional op."""

import contextlib
import itertools
from collections import defaultdict
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.facts.queries import joined_on_features
from ort_recurrent.compiler.graph import layouts
from ort_recurrent.compiler.graph.nodes import Declined, ancestors, is_used
from ort_recurrent.compiler.graph.recurrent_node import RecurrentNode

_SHARED = ("X", "lengths", "mask")


def merge_directions(editor: Editor) -> None:
    groups: defaultdict[tuple[Any, ...], dict[str, list[ir.Node]]] = defaultdict(
        lambda: {"forward": [], "reverse": []}
    )
    for node in editor.made_recurrent_ops():
        recurrent = RecurrentNode.read(node)
        if recurrent.form == "Sequence" and recurrent.directions == 1:
            shared = [
                value and editor.facts.source(value) for value in map(recurrent.value, _SHARED)
            ]
            groups[node.graph, node.op_type, *shared][recurrent.direction].append(node)
    for group in groups.values():
        for forward, reverse in itertools.product(*group.values()):
            with contextlib.suppress(Declined):
                if forward in editor.made and reverse in editor.made:
                    _merge(editor, forward, reverse)


def _without_direction(layout: str) -> str:
    return layouts.layout_of([axis.replace("D", "") or "1" for axis in layouts.axes_of(layout)])


def _merged_inputs(editor: Editor, node: ir.Node, pair: list[RecurrentNode]) -> dict[str, Any]:
    facts, inputs = editor.facts, dict(pair[0].inputs)
    for name in inputs.keys() - set(_SHARED):
        shapes = {recurrent.shape(facts, name) for recurrent in pair}
        if len(shapes) > 1 or None in shapes:
            raise Declined("the directions differ in size")
        first, second = (recurrent.array(facts, name) for recurrent in pair)
        if name in ("H0", "C0"):
            parts = [editor.add(node, "Unsqueeze", each.inputs[name], axes=[0]) for each in pair]
            inputs[name] = editor.add(node, "Concat", *parts, axis=0)
        elif first is not None and second is not None and first.dtype == second.dtype:
            inputs[name] = np.concatenate([first, second])
        else:
            raise Declined("the weights are not constant")
    return inputs


def _settings(recurrent: RecurrentNode) -> dict[str, Any]:
    """Return the attributes that two directions must share, with default layouts spelled out."""
    settings = {name: value for name, value in recurrent.attributes.items() if name != "direction"}
    return settings | {f"{of}_layout": recurrent.layout(of) for of in ("y", "state", "final_state")}


def _merge(editor: Editor, forward: ir.Node, reverse: ir.Node) -> None:
    pair = [RecurrentNode.read(node) for node in (forward, reverse)]
    first, second = map(_settings, pair)
    if first != second or pair[0].inputs.keys() != pair[1].inputs.keys():
        raise Declined("the directions differ")
    states = [value for each in pair for name in ("H0", "C0") if (value := each.value(name))]
    if states and not ancestors(states).isdisjoint((forward, reverse)):
        raise Declined("one direction starts from the other's result")

    # With one direction's activations listed, both take them.
    attributes = first | {"direction": "bidirectional"}
    for of in ("y", "state", "final_state"):
        attributes[f"{of}_layout"] = "D" + _without_direction(first[f"{of}_layout"])
        layouts.check_length(attributes[f"{of}_layout"])
    joined = joined_on_features([forward.outputs[0], reverse.outputs[0]], first["y_layout"])
    if joined is not None:
        attributes["y_layout"] = _without_direction(first["y_layout"]).replace("H", "(DH)")
    inputs = _merged_inputs(editor, forward, pair)
    merged = RecurrentNode(pair[0].kind, "Sequence", inputs, attributes)
    outputs = editor.add_recurrent(forward, merged)
    for index, new in enumerate(outputs.values()):
        if index == 0 and joined is not None:
            editor.replace(joined, new)
            continue
        for direction, node in enumerate((forward, reverse)):
            if is_used(node.outputs[index]):
                own = editor.add(forward, "Gather", new, np.array(direction, np.int64))
                editor.replace(node.outputs[index], own)
    editor.succeed(outputs["Y"].producer(), forward, reverse)
