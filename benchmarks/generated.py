"""Models with random weights, each with inputs to run it on."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from shapes import Shape

Case = tuple[onnx.ModelProto, dict[str, np.ndarray]]
Shapes = Mapping[str, Sequence[int | str]]


def node(op: str, inputs: str, outputs: str, **attributes: Any) -> onnx.NodeProto:
    """The names are separated by spaces."""
    return helper.make_node(op, inputs.split(), outputs.split(), **attributes)


def graph(
    nodes: list[onnx.NodeProto],
    inputs: Shapes,
    outputs: Sequence[str],
    constants: Mapping[str, np.ndarray] | None = None,
) -> onnx.GraphProto:
    return helper.make_graph(
        nodes,
        "generated",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, s) for name, s in inputs.items()],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in (constants or {}).items()],
    )


def model(*parts: Any) -> onnx.ModelProto:
    """Takes what `graph` takes."""
    return helper.make_model(
        graph(*parts), opset_imports=[helper.make_opsetid("", 17)], ir_version=8
    )


def normal(*shape: int, scale: float = 1.0) -> np.ndarray:
    return np.random.default_rng(shape).normal(0, scale, shape).astype(np.float32)


def scan(
    body: list[onnx.NodeProto],
    state: np.ndarray,
    sequences: Mapping[str, np.ndarray],
    constants: Mapping[str, np.ndarray] | None = None,
) -> Case:
    """The body makes `next` from `state` and a step of each sequence, and may also make `y`."""
    outputs = ["next", "y"] if any("y" in each.output for each in body) else ["next"]
    steps = {name: array.shape[1:] for name, array in sequences.items()}
    feeds = {"initial": state} | {f"all_{name}": array for name, array in sequences.items()}
    inputs = {"initial": state.shape} | {f"all_{name}": ["steps", *steps[name]] for name in steps}
    results = ["final", "all_y"][: len(outputs)]
    step = graph(body, {"state": state.shape} | steps, outputs)
    loop = helper.make_node("Scan", list(feeds), results, body=step, num_scan_inputs=len(steps))
    return model([loop], inputs, results, constants), feeds


def gated_delta(heads: int, width: int, steps: int = 24) -> Case:
    """Linear attention by the gated delta rule, whose state is a matrix for each head."""
    body = [
        node("Exp", "gate", "decay"),
        node("Mul", "state decay", "kept"),
        node("MatMul", "key kept", "recalled"),
        node("Sub", "value recalled", "error"),
        node("Mul", "error rate", "correction"),
        node("Transpose", "key", "key_column", perm=[0, 1, 3, 2]),
        node("MatMul", "key_column correction", "update"),
        node("Add", "kept update", "next"),
        node("MatMul", "query next", "y"),
    ]
    query, key, value = normal(3, steps, 1, heads, 1, width, scale=width**-0.5)
    gate, rate = np.abs(normal(2, steps, 1, heads, 1, 1, scale=0.3))
    sequences = {"query": query, "key": key, "value": value, "gate": -gate, "rate": rate}
    return scan(body, normal(1, heads, width, width, scale=0.1), sequences)


def gru_scan(width: int, steps: int = 50) -> Case:
    """A GRU spelled out in a Scan, as exporters write it."""
    body = [
        node("MatMul", "x input_weights", "from_x"),
        node("MatMul", "state state_weights", "from_state"),
        node("Split", "from_x", "x_update x_reset x_new", axis=1),
        node("Split", "from_state", "state_update state_reset state_new", axis=1),
        node("Add", "x_update state_update", "update_sum"),
        node("Sigmoid", "update_sum", "update"),
        node("Add", "x_reset state_reset", "reset_sum"),
        node("Sigmoid", "reset_sum", "reset"),
        node("Mul", "reset state_new", "recalled"),
        node("Add", "x_new recalled", "new_sum"),
        node("Tanh", "new_sum", "new"),
        node("Sub", "state new", "difference"),
        node("Mul", "update difference", "kept"),
        node("Add", "new kept", "next"),
        node("Identity", "next", "y"),
    ]
    first, second = normal(2, width, 3 * width, scale=width**-0.5)
    constants = {"input_weights": first, "state_weights": second}
    return scan(body, normal(1, width), {"x": normal(steps, 1, width)}, constants)


def grid_samples(steps: int, channels: int = 4, side: int = 8) -> Case:
    """A small picture that each step warps, and mixes with a new one."""
    body = [
        node("GridSample", "state grid", "warped", align_corners=1),
        node("Add", "warped x", "sum"),
        node("Tanh", "sum", "next"),
    ]
    sequences = {
        "grid": normal(steps, 1, side, side, 2, scale=0.5),
        "x": normal(steps, 1, channels, side, side),
    }
    return scan(body, normal(1, channels, side, side), sequences)


def _lstm(
    name: str, source: str, shape: Shape, constants: dict[str, np.ndarray]
) -> list[onnx.NodeProto]:
    """Return a layer from [steps, batch, inputs] to the same form, and add its constants."""
    constants |= {f"{name}_{key}": array for key, array in shape.weights.items()}
    constants["joined"] = np.array([0, 0, -1])
    return [
        node("LSTM", f"{source} {name}_W {name}_R {name}_B", f"{name}_Y", **shape.attributes),
        node("Transpose", f"{name}_Y", f"{name}_rows", perm=[0, 2, 1, 3]),
        node("Reshape", f"{name}_rows joined", name),
    ]


def crnn() -> Case:
    """Reads a line of text 32 pixels high: image convolutions, then two bidirectional LSTMs."""
    nodes, constants, source, channels = [], {}, "image", 1
    layers = [(32, [2, 2]), (64, [2, 2]), (128, [2, 1]), (128, [2, 1]), (256, [2, 1])]
    for i, (filters, pool) in enumerate(layers):
        constants[f"filters{i}"] = normal(filters, channels, 3, 3, scale=(9 * channels) ** -0.5)
        constants[f"bias{i}"] = normal(filters, scale=0.1)
        nodes += [
            node("Conv", f"{source} filters{i} bias{i}", f"conv{i}", pads=[1, 1, 1, 1]),
            node("Relu", f"conv{i}", f"relu{i}"),
            node("MaxPool", f"relu{i}", f"pool{i}", kernel_shape=pool, strides=pool),
        ]
        source, channels = f"pool{i}", filters
    constants |= {"height": np.array([2]), "classes": normal(256, 96, scale=0.06)}
    layer = Shape("LSTM", 32, 1, 256, 128, directions=2)
    nodes += [
        node("Squeeze", f"{source} height", "line"),
        node("Transpose", "line", "columns", perm=[2, 0, 1]),
        *_lstm("first", "columns", layer, constants),
        *_lstm("second", "first", layer, constants),
        node("MatMul", "second classes", "logits"),
        node("LogSoftmax", "logits", "scores"),
    ]
    made = model(nodes, {"image": ["batch", 1, 32, "width"]}, ["scores"], constants)
    return made, {"image": normal(1, 1, 32, 128)}


def word_model(words: int = 10_000, width: int = 200) -> Case:
    """Predicts the next word: an embedding, two LSTMs and a product as wide as the vocabulary."""
    constants = {
        "embedding": normal(words, width),
        "decoder": normal(width, words, scale=width**-0.5),
        "bias": normal(words, scale=0.1),
    }
    layer = Shape("LSTM", 35, 1, width, width)
    nodes = [
        node("Gather", "embedding words", "vectors"),
        *_lstm("first", "vectors", layer, constants),
        *_lstm("second", "first", layer, constants),
        node("MatMul", "second decoder", "products"),
        node("Add", "products bias", "logits"),
        node("LogSoftmax", "logits", "scores"),
    ]
    made = model(nodes, {"words": ["steps", "batch"]}, ["scores"], constants)
    made.graph.input[0].type.tensor_type.elem_type = TensorProto.INT64
    return made, {"words": np.random.default_rng(0).integers(words, size=(layer.steps, 1))}
