"""A small streaming model, and what the tests that compare our sessions with stock's share."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ort_recurrent

CPU = ["CPUExecutionProvider"]
FEEDS = {"frame": np.ones((1, 2, 32), np.float32), "h": np.zeros((1, 2, 32), np.float32)}


def gru_step(seed=0, has_free_gain=False):
    """Return a model whose outputs declare fewer sizes than ORT can infer."""
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        step (float[1, rows, 32] frame, float[1, rows, 32] h, float[1] gain)
            => (float[a, b, c] scores, float[?, ?, ?] h_out) <float[1] gain = {2}> {
            "", h_out = GRU <hidden_size = 32> (frame, weights, recurrence, "", "", h)
            scaled = Mul(h_out, gain)
            scores = Tanh(scaled)
        }""")
    if not has_free_gain:  # of which ORT warns
        del model.graph.input[2]
    rng = np.random.default_rng(seed)
    for name in ("weights", "recurrence"):
        values = rng.normal(0, 0.2, (1, 96, 32)).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def save(model, path, is_external=False):
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path, save_as_external_data=is_external, location="data")
    return str(path)


def patched(*arguments, weights=None, **named):
    with ort_recurrent.patch(weights=weights):
        return ort.InferenceSession(*arguments, **named)


both_ways = pytest.mark.parametrize(
    "open_ours", [patched, ort_recurrent.InferenceSession], ids=["patch", "class"]
)
