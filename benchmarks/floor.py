"""The least time for a whole model: its useful products at the peak, or a read of its weights.

A product is useful unless its weight is zero or it meets padding. Activations and the call are left
out, and so is any cleverer algorithm, such as an FFT.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import generated
import runtimes
from limit import Machine
from shapes import GATES

PRODUCTS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"}
RECURRENT = set(GATES)


def floor_seconds(static_model: Path, feeds: runtimes.Feeds, machine: Machine) -> float | None:
    """Return None if some of the work is hidden in a loop."""
    model = onnx.load(static_model)
    if any(node.op_type in ("Loop", "Scan") for node in model.graph.node):
        return None
    products, weights = count_work(model, feeds)
    return max(2 * products / machine.flops, machine.read_seconds(4 * weights))


def count_work(model: onnx.ModelProto, feeds: runtimes.Feeds) -> tuple[int, int]:
    """Return the number of useful products, and of weights that are not zero."""
    nodes = [node for node in model.graph.node if node.op_type in PRODUCTS | RECURRENT]
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    operands = {name for node in nodes for name in _factors(node)}
    masks = {name: constants[name] != 0 for name in operands if name in constants}
    weights = sum(int(mask.sum()) for mask in masks.values())
    computed = sorted(operands - masks.keys())
    for name, array in zip(computed, runtimes.intermediates(model, feeds, computed), strict=True):
        masks[name] = np.ones(array.shape, bool)
    products = sum(_products(node, [masks[name] for name in _factors(node)]) for node in nodes)
    return products, weights


def _factors(node: onnx.NodeProto) -> list[str]:
    return node.input[: 3 if node.op_type in RECURRENT else 2]


def _products(node: onnx.NodeProto, masks: list[np.ndarray]) -> int:
    if node.op_type in RECURRENT:
        x, w, r = masks
        return x.shape[0] * x.shape[1] * int(w.sum() + r.sum())
    # Given ones for its useful operands, the node counts its own products, whatever its strides.
    feeds = {f"mask_{index}": mask.astype(np.float32) for index, mask in enumerate(masks)}
    counter = helper.make_node(node.op_type, list(feeds), ["counts"])
    counter.attribute.extend(each for each in node.attribute if each.name != "alpha")
    shapes = {name: mask.shape for name, mask in feeds.items()}
    (counts,) = runtimes.stock(generated.model([counter], shapes, ["counts"]), feeds, 1)()
    return int(counts.sum(dtype=np.float64))
