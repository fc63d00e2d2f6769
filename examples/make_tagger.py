"""Write tagger.onnx: a small tagger with random weights, a GRU and then an LSTM."""

from pathlib import Path

import numpy as np
import onnx

GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
tagger (float[steps, 1, 16] features) => (float[steps, 1, 8] scores)
<int64[1] direction = {1}>
{
    [encoder] states = GRU <hidden_size = 48, linear_before_reset = 1>
        (features, gru_w, gru_r, gru_b)
    encoded = Squeeze (states, direction)
    [decoder] decoded = LSTM <hidden_size = 32> (encoded, lstm_w, lstm_r, lstm_b)
    squeezed = Squeeze (decoded, direction)
    scores = MatMul (squeezed, readout)
}
"""
SHAPES = {
    "gru_w": (1, 144, 16),
    "gru_r": (1, 144, 48),
    "gru_b": (1, 288),
    "lstm_w": (1, 128, 48),
    "lstm_r": (1, 128, 32),
    "lstm_b": (1, 256),
    "readout": (32, 8),
}


def make_tagger() -> onnx.ModelProto:
    model, rng = onnx.parser.parse_model(GRAPH), np.random.default_rng(0)
    for name, shape in SHAPES.items():
        weights = rng.uniform(-0.2, 0.2, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


if __name__ == "__main__":
    onnx.save(make_tagger(), Path(__file__).with_name("tagger.onnx"))
