"""Models that were published in int8 compile at any size, round as ORT does and sum exactly."""

import numpy as np
import onnxruntime as ort
import pytest

import ort_recurrent
from graphs import Graph, ops_in
from helpers import assert_close, assert_identical, enabled, options, rewritten
from internals import as_one_program
from node_cases import ORT_ERRORS
from ort_recurrent import Stream, StreamPool


def exact_stock(model):
    """Without this entry, ORT's sums may saturate on x86."""
    settings = options()
    settings.add_session_config_entry("session.x64quantprecision", "1")
    return ort.InferenceSession(model.SerializeToString(), settings)


def levels(g, dtype, *shape):
    return g.rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)


def dynamic_layer(g, x, inputs, outputs, dtype=np.int8, columns=()):
    quantized, scale, zero = g.DynamicQuantizeLinear(x, outputs=3)
    zeros = levels(g, dtype, *columns) if dtype == np.uint8 else np.zeros(columns, dtype)
    sums = g.MatMulInteger(quantized, levels(g, dtype, inputs, outputs), zero, np.asarray(zeros))
    scales = np.asarray(np.abs(g.random(*columns, scale=0.1)) / 127 / inputs**0.5, np.float32)
    return g.Add(g.Mul(g.Cast(sums, to=1), g.Mul(scale, scales)), g.weights(outputs))


def instructions_of(model):
    (node,) = (node for node in model.graph.node if node.op_type != "Identity")
    return [name.decode() for a in node.attribute if a.name == "instructions" for name in a.strings]


@pytest.mark.parametrize("per_column", [False, True])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (7, 19), (300, 33), (2600, 130)])
def test_a_layer_is_one_product_with_stocks_bits(inputs, outputs, dtype, per_column):
    g = Graph()
    x = g.input("x", g.random(2, 7, inputs))
    model = g.model(dynamic_layer(g, x, inputs, outputs, dtype, (outputs,) * per_column))
    compiled = as_one_program(model)
    assert instructions_of(compiled)[-1] == "QuantizedLinear"
    for values in (g.feeds["x"], g.feeds["x"][:1, :1], np.abs(g.feeds["x"]), 0 * g.feeds["x"]):
        feeds = {"x": values}
        assert_identical(enabled(compiled).run(None, feeds), exact_stock(model).run(None, feeds))


@pytest.mark.parametrize("x_type", [np.int8, np.uint8])
@pytest.mark.parametrize("w_type", [np.int8, np.uint8])
def test_sums_past_the_exact_floats_are_exact(x_type, w_type):
    g = Graph()
    x, weights = levels(g, x_type, 3, 3000), levels(g, w_type, 3000, 20)
    x[0], weights[:, 0] = np.iinfo(x_type).max, np.iinfo(w_type).min
    weights[:, 1] = (
        weights[:, 1] // 2 + np.iinfo(w_type).min // 2
    )  # the lowest, and not the highest
    zeros = np.array(np.iinfo(x_type).min + 2, x_type), levels(g, w_type, 20)
    zeros[1][0] = np.iinfo(w_type).max
    model = g.model(g.MatMulInteger(g.input("x", x), weights, *zeros))
    expected = (x.astype(int) - zeros[0]) @ (weights.astype(int) - zeros[1])
    assert np.abs(expected).max() > 2**27
    assert_identical(enabled(as_one_program(model)).run(None, g.feeds), [expected.astype("i")])


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((64, 48, 1), {}),
        ((40, 600, 5), {"pads": [4, 0], "strides": [2]}),
        ((32, 16, 3, 3), {"pads": [1, 1, 1, 1], "dilations": [1, 2]}),
        ((48, 1, 9), {"group": 48}),
    ],
)
def test_a_convolution_on_integers_is_exact(shape, attributes):
    g = Graph()
    size = (2, shape[1] * attributes.get("group", 1), *[11] * (len(shape) - 2))
    x = g.input("x", g.random(*size), [None, size[1], *[None] * (len(shape) - 2)])
    quantized, _, zero = g.DynamicQuantizeLinear(x, outputs=3)
    sums = g.ConvInteger(quantized, levels(g, np.uint8, *shape), zero, np.uint8(131), **attributes)
    model = g.model(sums)
    actual = enabled(as_one_program(model)).run(None, g.feeds)
    assert_identical(actual, exact_stock(model).run(None, g.feeds))


def quantized_lstm(g, x, states, inputs, hidden, dtype=np.int8, per_column=False, **attributes):
    count = 2 if attributes.get("direction") == "bidirectional" else 1
    columns = (count, 4 * hidden) if per_column else (count,)
    zeros = np.full(columns, 0 if dtype == np.int8 else 120, dtype)
    scales = [np.abs(g.random(*columns)) / 127 / size**0.5 for size in (inputs, hidden)]
    matrices = [
        np.maximum(levels(g, dtype, count, n, 4 * hidden), np.iinfo(dtype).min + 1)
        for n in (inputs, hidden)
    ]
    given = (
        *matrices,
        g.weights(count, 8 * hidden),
        "",
        *states,
        "",
        scales[0],
        zeros,
        scales[1],
        zeros,
    )
    attributes |= {"hidden_size": hidden, "domain": "com.microsoft"}
    return g.DynamicQuantizeLSTM(x, *given, outputs=3, **attributes)


# A level that rounds the other way, after a gate that differs in its last bit, moves a sum so far.
ONE_LEVEL = 2e-3


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("dtype", "per_column"), [(np.int8, True), (np.uint8, False)])
@pytest.mark.parametrize("has_state", [False, True])
def test_a_quantized_lstm_rounds_as_stock_does(direction, dtype, per_column, has_state):
    g, count = Graph(), 1 + (direction == "bidirectional")
    x = g.input("x", g.random(1, 1, 24))
    states = [g.input(name, g.random(count, 1, 20)) if has_state else "" for name in "hc"]
    model = g.model(*quantized_lstm(g, x, states, 24, 20, dtype, per_column, direction=direction))
    assert ort_recurrent.explain(model)[-1].becomes == "TensorIterator"
    ours, theirs = rewritten(model), exact_stock(model)
    for steps, batch in [(1, 1), (1, 3), (5, 1), (9, 3), (2, 2), (0, 2)]:
        feeds = {name: g.random(count, batch, 20) for name in g.feeds}
        feeds["x"] = g.random(steps, batch, 24, scale=2)
        actual, expected = ours.run(None, feeds), theirs.run(None, feeds)
        written = 3 if steps else 2  # after no steps, ORT leaves Y_c as it found the memory
        assert_close(actual[:written], expected[:written], ONE_LEVEL)
        assert np.median(np.abs(actual[1] - expected[1])) < 1e-6


def test_a_quantized_lstm_refuses_the_state_of_another_batch():
    g = Graph()
    x, states = g.input("x", g.random(2, 3, 8)), [g.input(n, g.random(1, 1, 4)) for n in "hc"]
    model = g.model(*quantized_lstm(g, x, states, 8, 4))
    for session in (exact_stock(model), rewritten(model)):
        with pytest.raises(ORT_ERRORS):
            session.run(None, g.feeds)


def test_a_quantized_lstm_with_a_clip_stays():
    g = Graph()
    model = g.model(*quantized_lstm(g, g.input("x", g.random(2, 3, 8)), ["", ""], 8, 4, clip=0.1))
    assert "has the attribute 'clip'" in ort_recurrent.explain(model)[0].reason


def test_each_caller_of_a_pool_has_its_own_scale():
    g = Graph()
    x = dynamic_layer(g, g.input("x", g.random(1, 1, 700), [None, 1, 700]), 700, 512)
    states = [g.input(name, g.random(1, 1, 64), [1, 1, 64]) for name in "hc"]
    y, h, c = quantized_lstm(g, x, states, 512, 64)
    model = g.model(dynamic_layer(g, y, 64, 10), h, c)
    assert ops_in(ort_recurrent.rewrite(model)) == ["TensorIterator"]
    session = rewritten(model)
    pairs = dict(zip([output.name for output in model.graph.output[1:]], "hc", strict=True))
    pool, streams = StreamPool(session, pairs), [Stream(session, pairs) for _ in range(5)]
    callers, loudness = [pool.open() for _ in streams], np.logspace(-2, 2, 5, dtype="f")
    for _ in range(4):
        frames = g.random(5, 1, 1, 700) * loudness[:, None, None, None]
        (together,) = pool.step(callers, {"x": frames}).values()
        steps = [each.step({"x": x}) for each, x in zip(streams, frames, strict=True)]
        alone = [value for step in steps for value in step.values()]
        assert_identical(together, alone)
