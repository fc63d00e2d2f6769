"""One small LSTM, which the tests of sessions and of the patch load."""

import numpy as np

import oracle
from graphs import Graph
from helpers import (
    random_tensors,
    standard_model,
)

TENSORS = random_tensors(np.random.default_rng(0), "LSTM", 3, 2, 4, 5)


MODEL, FEEDS = standard_model("LSTM", TENSORS, hidden_size=5)


def through_extensions():
    g = Graph()
    x, _ = g.NegPos(g.input("X", TENSORS["X"]), domain="ai.onnx.contrib", outputs=2)
    model = g.model(g.LSTM(x, *(TENSORS[name] for name in "WRB"), hidden_size=5))
    return model, oracle.run("LSTM", TENSORS | {"X": np.minimum(TENSORS["X"], 0)}, {})[:1]
