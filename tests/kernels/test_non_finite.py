"""An infinity or a NaN gives what it gives in stock ORT, so that a stream survives it as well."""

import numpy as np
import onnx
import pytest

import ort_recurrent
from graphs import Graph, check_rewrite, lstm_step, ops_in
from helpers import (
    CELLS,
    GATES,
    ROOT,
    assert_close,
    enabled,
    own_model,
    own_tensors,
    random_tensors,
    standard_model,
    stock,
)
from internals import as_one_program

SPOILERS = [np.nan, np.inf, -np.inf]
BOUNDED = ["Sigmoid", "Tanh", "HardSigmoid", "ScaledTanh"]
UNBOUNDED = ["Relu", "LeakyRelu", "ThresholdedRelu", "Elu", "Softplus", "Affine"]


def spoiled_case(op, hidden, optional, directions=1, steps=6, **attributes):
    """Each of three rows meets one kind of bad sample, and the last none."""
    tensors = random_tensors(
        np.random.default_rng(0), op, steps, 4, 5, hidden, directions, optional
    )
    tensors["X"][steps // 3, [0, 1, 2], 1] = SPOILERS
    model, feeds = standard_model(op, tensors, hidden_size=hidden, **attributes)
    model.graph.input[0].type.tensor_type.shape.dim.add().dim_value = steps
    for size in (4, 5):
        model.graph.input[0].type.tensor_type.shape.dim.add().dim_value = size
    return model, feeds


def check_both_ways(model, feeds):
    expected = stock(model).run(None, feeds)
    for ours in (model, ort_recurrent.rewrite(model)):
        assert_close(enabled(ours).run(None, feeds), expected, 1e-4)
    return expected


@pytest.mark.parametrize(("op", "attributes"), CELLS)
@pytest.mark.parametrize("hidden", [3, 40])
@pytest.mark.parametrize("steps", [1, 6])
@pytest.mark.parametrize("optional", [(), ("B",), ("B", "P", "initial_h", "initial_c")])
@pytest.mark.parametrize("clip", [{}, {"clip": 1.5}])
def test_a_bad_sample_in_a_standard_node(op, attributes, hidden, steps, optional, clip):
    y, *_ = check_both_ways(*spoiled_case(op, hidden, optional, steps=steps, **attributes, **clip))
    assert np.isfinite(y).all() == ("B" in optional and op != "RNN")


@pytest.mark.parametrize(("op", "attributes"), CELLS)
@pytest.mark.parametrize("state", ["initial_h", "initial_c"])
def test_a_nan_in_a_state(op, attributes, state):
    optional = "B", "initial_h", "initial_c"
    model, feeds = spoiled_case(op, 9, optional, 2, direction="bidirectional", **attributes)
    feeds.get(state, feeds["initial_h"])[:, 3, 0] = np.nan
    check_both_ways(model, feeds)


@pytest.mark.parametrize(("op", "attributes"), CELLS)
@pytest.mark.parametrize("optional", [(), ("B",)])
@pytest.mark.parametrize("name", BOUNDED + UNBOUNDED)
def test_a_nan_in_each_activation(op, attributes, optional, name):
    count = max(GATES[op] - 1, 1)
    names = [name] * count if name in BOUNDED else [*["Sigmoid", "Tanh"][: count - 1], name]
    parameters = {"activation_alpha": [0.5] * count, "activation_beta": [0.25] * count}
    # A clip keeps what follows from overflowing, which depends on the order of a sum.
    attributes = attributes | parameters | {"activations": names, "clip": 3.0}
    check_both_ways(*spoiled_case(op, 9, optional, **attributes))


def test_a_stream_recovers_from_one_nan():
    g = Graph()
    x = g.input("x", g.random(60, 1, 4), [None, 1, 4])
    model = g.model(
        g.LSTM(x, g.weights(1, 32, 4), g.weights(1, 32, 8), g.weights(1, 64), hidden_size=8)
    )
    (clean,) = stock(model).run(None, g.feeds)
    g.feeds["x"][2, 0, 1] = np.nan
    stream = ort_recurrent.Stream(enabled(ort_recurrent.make_streamable(model)))
    y = np.stack(
        [next(iter(stream.step({"x": frame[None]}).values()))[0] for frame in g.feeds["x"]]
    )
    assert_close([y], stock(model).run(None, g.feeds))
    assert_close([y[-1]], [clean[-1]], 1e-3)


@pytest.mark.parametrize("op", GATES)
def test_our_own_ops_keep_a_nan(op):
    tensors = random_tensors(np.random.default_rng(0), op, 3, 2, 5, 9)
    tensors["X"][1, 0, 0] = np.nan
    model, feeds = own_model(f"{op}Sequence", own_tensors(op, tensors, {}))
    y = enabled(model).run(None, feeds)[0]
    assert np.isnan(y).all(axis=(1, 3)).tolist() == [[False, True, True], [False] * 3]


def test_a_spelled_out_cell_keeps_a_nan():
    g = Graph()
    x, h, c = (g.input(name, g.random(2, 4)) for name in "xhc")
    g.feeds["x"][0, 0] = np.nan
    model = g.model(*lstm_step(g, x, h, c, 4, 4))
    assert "MatMul" not in check_rewrite(model, g.feeds)
    assert np.isnan(enabled(ort_recurrent.rewrite(model)).run(None, g.feeds)[0][0]).all()


@pytest.mark.parametrize(("version", "survives"), [("v1", False), ("v2", False), ("v3", True)])
def test_a_stored_model_treats_nan_as_its_release_did(version, survives):
    path = ROOT / "tests/stored" / version / "gru_cell.float32.onnx"
    assert "GRUCell" in ops_in(onnx.load(path))
    arrays = np.load(path.with_name("gru_cell.npz"))
    feeds = {k.removeprefix("input/"): arrays[k] for k in arrays if k.startswith("input/")}
    feeds["X"][0, 0, 0] = np.nan
    assert np.isfinite(enabled(path).run(None, feeds)[0]).all() == survives


def check_program(g, result, opset=20):
    model = g.model(result, opset=opset)
    ours, theirs = (
        each.run(None, g.feeds) for each in (enabled(as_one_program(model)), stock(model))
    )
    assert not np.isfinite(theirs[0]).all()
    # ORT's own transform of 400 points is wrong by more than 1e-3.
    assert_close(ours, theirs, 5e-3)


def spoiled_frames(g, size, parts):
    x = g.random(12, size, parts)
    for row, value in enumerate(SPOILERS * 3):
        x[row, g.rng.integers(size), g.rng.integers(parts)] = value
    x[6:9, 0, 0] = np.inf
    return g.input("x", x, list(x.shape))


@pytest.mark.parametrize("length", [2, 12, 16, 256, 400])
@pytest.mark.parametrize(
    ("parts", "attributes"),
    [(1, {}), (1, {"onesided": 1}), (2, {}), (1, {"inverse": 1}), (2, {"inverse": 1})],
)
def test_a_fourier_transform(length, parts, attributes):
    g = Graph()
    check_program(g, g.DFT(spoiled_frames(g, length, parts), **attributes))


@pytest.mark.parametrize("length", [12, 16, 256])
def test_a_real_signal_from_half_of_its_spectrum(length):
    g = Graph()
    check_program(g, g.DFT(spoiled_frames(g, length // 2 + 1, 2), inverse=1, onesided=1))


@pytest.mark.parametrize("length", [16, 256, 400])
def test_a_short_time_fourier_transform(length):
    g = Graph()
    window = np.hanning(length + 1)[:length].astype(np.float32)
    check_program(g, g.STFT(spoiled_frames(g, 3 * length, 1), length // 2, window))


@pytest.mark.parametrize(
    ("shape", "pool"),
    [
        ((1, 2, 9), lambda g, x: g.MaxPool(x, kernel_shape=[3], strides=[2], pads=[1, 1])),
        ((1, 2, 9), lambda g, x: g.MaxPool(x, kernel_shape=[2], dilations=[2])),
        ((1, 2, 9), lambda g, x: g.GlobalMaxPool(x)),
        ((1, 2, 9, 9), lambda g, x: g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])),
        ((1, 2, 9, 9), lambda g, x: g.MaxPool(x, kernel_shape=[3, 3], strides=[3, 3])),
    ],
)
def test_a_maximum_over_masked_positions_alone(shape, pool):
    g = Graph()
    x = np.full(shape, -np.inf, np.float32)
    x[0, 0] = np.inf
    check_program(g, pool(g, g.input("x", x, list(shape))))
