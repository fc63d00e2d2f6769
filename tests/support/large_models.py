"""Models with hundreds of megabytes of weights."""

import numpy as np
from onnx import helper

from helpers import declare, make_model


def _weights(*shape, seed):
    return np.random.default_rng(seed).random(shape, np.float32) / shape[-1]


def one_large_lstm(width=3072):
    weights = {name: _weights(1, 4 * width, width, seed=ord(name)) for name in "WR"}
    node = helper.make_node("LSTM", ["x", "W", "R"], ["y"], hidden_size=width)
    return make_model([node], [declare("x", shape=["T", 1, width])], [declare("y")], weights)


def stacked_lstms(width=1024, layers=4):
    """Each matrix takes a little more than eight huge pages, once it is padded."""
    weights, nodes = {"directions": np.array([1])}, []
    for i in range(layers):
        for name in "WR":
            weights[f"{name}{i}"] = _weights(1, 4 * width, width, seed=[ord(name), i])
        nodes += [
            helper.make_node("LSTM", [f"x{i}", f"W{i}", f"R{i}"], [f"y{i}"], hidden_size=width),
            helper.make_node("Squeeze", [f"y{i}", "directions"], [f"x{i + 1}"]),
        ]
    x = declare("x0", shape=["T", 1, width])
    return make_model(nodes, [x], [declare(f"x{layers}")], weights)


def large_cell_with_state(width=2900):
    """One frame a call, so that the layer around the cell is compiled with it."""
    weights = {name: _weights(1, 3 * width, width, seed=ord(name)) for name in "WR"}
    weights["dense"] = _weights(width, 3 * width, seed=0)
    nodes = [
        helper.make_node("GRU", ["x", "W", "R", "", "", "h"], ["", "next_h"], hidden_size=width),
        helper.make_node("MatMul", ["next_h", "dense"], ["y"]),
    ]
    x, h, next_h = (declare(name, shape=[1, 1, width]) for name in ("x", "h", "next_h"))
    return make_model(nodes, [x, h], [declare("y"), next_h], weights)


def large_table_and_small_gru(rows=290_000, width=256):
    weights = {name: _weights(1, 3 * width, width, seed=ord(name)) for name in "WR"}
    weights["table"] = _weights(rows, width, seed=0)
    nodes = [
        helper.make_node("Gather", ["table", "tokens"], ["x"]),
        helper.make_node("GRU", ["x", "W", "R"], ["y"], hidden_size=width),
    ]
    return make_model(nodes, [declare("tokens", np.int64, ["T", 1])], [declare("y")], weights)


def large_without_recurrence(width=2048, layers=18):
    weights = {f"w{i}": _weights(width, width, seed=i) for i in range(layers)}
    nodes = [helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"x{i + 1}"]) for i in range(layers)]
    return make_model(nodes, [declare("x0", shape=[1, width])], [declare(f"x{layers}")], weights)


LARGE_MODELS = [
    one_large_lstm,
    large_cell_with_state,
    large_table_and_small_gru,
    large_without_recurrence,
]
