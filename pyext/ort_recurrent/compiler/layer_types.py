"""List the layers of a rewritten model, and store each one's weights in a type of its own."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from ort_recurrent.base.precision import WeightType
from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.editing.normalize import normalize
from ort_recurrent.compiler.pipeline import Pass, run_in_order, serialized
from ort_recurrent.compiler.weights.shrink_weights import store_as, without_kept
from ort_recurrent.compiler.weights.weighted_layers import Layer, find_layers


@dataclass(frozen=True)
class LayerSummary:
    index: int  # among the model's layers, since names may repeat
    name: str
    op: str
    weight_count: int
    faster_types: tuple[WeightType, ...]  # that are worth a try
    reason: str | None  # why there are none


def _summary(index: int, layer: Layer, is_kept: bool) -> LayerSummary:
    types, reason = layer.faster_types(), None
    if is_kept:
        types, reason = (), "kept on request"
    elif layer.is_front_end:
        types, reason = (), "front end"
    elif not types:
        reason = "too small to gain"
    return LayerSummary(index, layer.name, layer.op, layer.weight_count, types, reason)


def summarize_layers(model: onnx.ModelProto, keep_float: Collection[str]) -> list[LayerSummary]:
    editor = Editor(normalize(model))
    editor.tidy()
    layers = find_layers(editor)
    free = set(without_kept(editor, layers, keep_float))
    return [_summary(index, layer, layer not in free) for index, layer in enumerate(layers)]


def _changed(
    model: onnx.ModelProto, change: Callable[[Editor, list[Layer]], None]
) -> onnx.ModelProto:
    editor = Editor(normalize(model))
    run_in_order(editor, [Pass(lambda editor: change(editor, find_layers(editor)))])
    return serialized(editor) or model


def with_types(model: onnx.ModelProto, types: Mapping[LayerSummary, WeightType]) -> onnx.ModelProto:
    """Store each layer in its type. Raises PrecisionError if a recurrent one does not fit."""

    def store(editor: Editor, layers: list[Layer]) -> None:
        store_as(editor, {layers[each.index]: weights for each, weights in types.items()})

    return _changed(model, store)


def with_wrong_weights(model: onnx.ModelProto, summary: LayerSummary) -> onnx.ModelProto:
    """Spoil one layer's weights, so that the outputs show whether the layer has run."""

    def spoil(editor: Editor, layers: list[Layer]) -> None:
        layer = layers[summary.index]
        layer.matrices = {name: -np.sign(np.nan_to_num(m)) for name, m in layer.matrices.items()}
        store_as(editor, {layer: "int16"})

    return _changed(model, spoil)
