"""Giving both sides of a comparison the same random draws."""

import copy

import onnx

from ort_recurrent.base.draws import is_drawing
from ort_recurrent.graph.model_files import nodes_in


def _unseeded(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    drawing = (node for node in nodes_in(model) if is_drawing(node.op_type, node.input))
    return [node for node in drawing if all(each.name != "seed" for each in node.attribute)]


def seeded(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy with a seed on each node that draws, or the model itself if none lacks one.

    All get the same, since a rewrite may rename and reorder them. A new session then starts its
    draws from the beginning.
    """
    if not _unseeded(model):
        return model
    model = copy.deepcopy(model)
    for node in _unseeded(model):
        seed = 1 if node.op_type == "Dropout" else 1.0
        node.attribute.append(onnx.helper.make_attribute("seed", seed))
    return model
