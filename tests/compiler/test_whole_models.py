"""Models compiled from their inputs to their outputs, or as far as that pays."""

import json

import numpy as np
import onnx
import pytest

import ort_recurrent
from graphs import Graph, check_rewrite, gru_step, ops_in
from helpers import assert_close, enabled, stock
from ort_recurrent.base.state_metadata import read_pairs
from ort_recurrent.cli import main
from ort_recurrent.compiler import policy
from ort_recurrent.compiler.pipeline import compile_model

ONE_NODE = ["TensorIterator"]


def resized(g, **shapes):
    """Return the graph's feeds, with new ones of these shapes."""
    return g.feeds | {name: g.random(*shape) for name, shape in shapes.items()}


def pairs_of(model):
    metadata = {entry.key: entry.value for entry in ort_recurrent.rewrite(model).metadata_props}
    return {name: pair.output for name, pair in read_pairs(metadata).items()}


def reasons_of(model):
    return {each.op: each.reason for each in compile_model(model).left}


def branch(build):
    b = Graph(1)
    results = build(b)
    return b.body(*(results if isinstance(results, tuple) else [results]))


def gru(g, x, inputs, h="", lengths=""):
    """Return Y of shape [T, N, 8], and the final state."""
    weights = g.weights(1, 24, inputs), g.weights(1, 24, 8)
    y, h_next = g.GRU(x, *weights, "", lengths, h, hidden_size=8, outputs=2)
    return g.Squeeze(y, [1]), h_next


def detector(b, audio, h, stride):
    """A frame of any length, through convolutions and a cell."""
    padded = b.Unsqueeze(b.Pad(audio, [0, 0, 0, 4], mode="reflect"), [1])
    features = b.Relu(b.Conv(padded, b.weights(6, 1, 8), b.weights(6), strides=[stride]))
    h_next = gru_step(b, b.ReduceMean(features, axes=[2], keepdims=0), h, 6, 8)
    return b.Sigmoid(b.MatMul(h_next, b.weights(8, 1))), h_next


def frame_inputs(g):
    return g.input("audio", g.random(2, 32), [None, None]), g.input("h", g.random(2, 8))


def test_a_step_with_free_shapes_is_one_node():
    g = Graph()
    model = g.model(*detector(g, *frame_inputs(g), 4))
    assert check_rewrite(model, g.feeds, resized(g, audio=(5, 45), h=(5, 8))) == ONE_NODE
    assert pairs_of(model) == {"h": model.graph.output[1].name}


def by_rate(g, first=lambda b, y: y):
    audio, h = frame_inputs(g)
    rate = g.input("rate", np.array(16000))

    def fast(b):
        y, h_next = detector(b, audio, h, 4)
        return first(b, y), h_next

    slow = branch(lambda b: detector(b, audio, h, 2))
    return g.If(g.Equal(rate, 16000), then_branch=branch(fast), else_branch=slow, outputs=2)


def test_an_if_on_the_sample_rate_goes_into_the_program():
    g = Graph()
    model = g.model(*by_rate(g))
    other_rates = [g.feeds | {"rate": np.array(rate)} for rate in (8000, [16000], 0, 16000)]
    assert check_rewrite(model, g.feeds, *other_rates) == ONE_NODE
    assert pairs_of(model) == {"h": model.graph.output[1].name}
    with pytest.raises(Exception, match="TensorIterator"):
        enabled(ort_recurrent.rewrite(model)).run(None, g.feeds | {"rate": np.array([1, 2])})


def test_an_if_that_stays_has_programs_in_its_branches():
    g = Graph()
    model = g.model(*by_rate(g, lambda b, y: b.TopK(y, [1], outputs=2)[0]))
    ops = check_rewrite(model, g.feeds, g.feeds | {"rate": np.array(8000)})
    assert sorted(ops) == ["Equal", "If", "TensorIterator", "TensorIterator", "TopK"]


def test_an_if_on_the_data_stays():
    g = Graph()
    y, h_next = detector(g, *frame_inputs(g), 4)
    is_loud = g.Greater(g.ReduceMax("audio", keepdims=0), 5.0)
    ways = {"then_branch": branch(lambda b: b.Neg(y)), "else_branch": branch(lambda b: b.Abs(y))}
    model = g.model(g.If(is_loud, **ways), h_next)
    assert "If" in check_rewrite(model, g.feeds, g.feeds | {"audio": 99 * g.feeds["audio"]})
    assert "depends on the data" in reasons_of(model)["If"]


def test_ifs_on_sizes_and_ranks_go_into_the_program():
    g = Graph()
    x, state = g.input("x", g.random(2, 6, 1), [None, 6, None]), g.input("state", g.random(2, 8))
    squeezed = g.If(
        g.Equal(g.length(x, 2), 1),
        then_branch=branch(lambda b: b.Squeeze(x, [2])),
        else_branch=branch(lambda b: b.Identity(x)),
    )
    h = g.If(
        g.Equal(g.Size(g.Shape(state)), 2),
        then_branch=branch(lambda b: b.Unsqueeze(state, [0])),
        else_branch=branch(lambda b: b.Identity(state)),
    )
    y, h_next = gru(g, g.Unsqueeze(squeezed, [0]), 6, h)
    model = g.model(g.Relu(y), g.Squeeze(h_next, [0]))
    assert check_rewrite(model, g.feeds, resized(g, x=(3, 6, 1), state=(3, 8))) == ONE_NODE
    assert pairs_of(model) == {"state": model.graph.output[1].name}
    for session in (stock(model), enabled(ort_recurrent.rewrite(model))):
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            session.run(None, resized(g, x=(2, 6, 2)))


def test_a_cache_that_no_cell_reads_is_in_the_same_node():
    g = Graph()
    y, h_next = detector(g, *frame_inputs(g), 4)
    cache = g.Concat(g.input("cache", g.random(2, 3)), g.input("news", g.random(2, 1)), axis=1)
    model = g.model(y, h_next, g.Slice(cache, [1], [4], [1]))
    assert check_rewrite(model, g.feeds) == ONE_NODE


def test_a_node_that_stays_divides_the_step():
    g = Graph()
    y, h_next = detector(g, *frame_inputs(g), 4)
    best = g.TopK(h_next, [3], outputs=2)[0]
    model = g.model(g.Tanh(g.Add(g.Mul(best, y), 1.0)), h_next)
    assert check_rewrite(model, g.feeds) == ["TensorIterator", "TopK", "TensorIterator"]
    assert "outside the set of ops" in reasons_of(model)["TopK"]


def test_a_program_gives_only_the_sizes_of_what_ort_only_measures():
    g = Graph()
    audio, h = frame_inputs(g)
    wide = g.Relu(g.Concat(audio, audio, axis=1))
    y, h_next = detector(g, wide, h, 4)
    model = g.model(y, h_next, g.Shape(wide))
    assert check_rewrite(model, g.feeds, resized(g, audio=(2, 9))) == ["TypedTensorIterator"]


def recogniser(g, front, width, lengths=""):
    """``front`` gives [N, width, T]. A GRU and an output layer follow."""
    y, _ = gru(g, g.Transpose(front, perm=[2, 0, 1]), width, lengths=lengths)
    scores = g.Add(g.MatMul(g.Relu(y), g.weights(8, 5)), g.weights(5))
    return g.model(g.LogSoftmax(scores, axis=-1))


@pytest.mark.parametrize("has_lengths", [False, True])
def test_the_layers_around_a_sequence_op_are_programs(has_lengths):
    g = Graph()
    x = g.input("x", g.random(2, 3, 40), [None, 3, None])
    lengths = g.input("lengths", np.array([9, 4], np.int32), [None]) if has_lengths else ""
    pooled = g.MaxPool(g.Conv(x, g.weights(6, 3, 5)), kernel_shape=[3], strides=[3])
    front = g.LeakyRelu(g.InstanceNormalization(pooled, g.weights(6), g.weights(6)))
    model = recogniser(g, front, 6, lengths)
    ops = check_rewrite(model, g.feeds, resized(g, x=(2, 3, 3001)))
    assert ops == ["TensorIterator", "GRUSequence", "TensorIterator"]


def reader_of_images(channels, width):
    g = Graph()
    x = g.input("x", g.random(1, channels, 4, 6), [1, channels, 4, width])
    image = g.Relu(g.Conv(x, g.random(channels, channels, 3, 3, scale=0.1), pads=[1] * 4))
    rows = g.Squeeze(g.MaxPool(image, kernel_shape=[4, 1]), [2])
    return g, recogniser(g, rows, channels)


@pytest.mark.parametrize(("channels", "width"), [(32, None), (32, 6), (16, None)])
def test_image_convolutions_compile(channels, width):
    g, model = reader_of_images(channels, width)
    assert {"Conv", "Relu", "MaxPool"}.isdisjoint(check_rewrite(model, g.feeds))


@pytest.mark.parametrize("stride", [16, 2])
def test_a_synthesis_filter_compiles(stride):
    g = Graph()
    y, _ = gru(g, g.input("x", g.random(5, 2, 4)), 4)
    frames = g.Tanh(g.Relu(g.Transpose(y, perm=[1, 2, 0])))
    model = g.model(g.ConvTranspose(frames, g.weights(8, 1, 32), strides=[stride]))
    assert "ConvTranspose" not in check_rewrite(model, g.feeds)


def test_quantized_layers_compile():
    g = Graph()
    y, _ = gru(g, g.input("x", g.random(5, 2, 4)), 4)
    levels, scale, zero = g.DynamicQuantizeLinear(y, outputs=3)
    sums = g.MatMulInteger(levels, g.rng.integers(-9, 9, (8, 6), np.int8), zero)
    scores = g.Add(g.Mul(g.Cast(sums, to=1), g.Mul(scale, 0.1)), g.weights(6))
    assert "MatMulInteger" not in check_rewrite(g.model(scores), g.feeds, tolerance=0.02)


@pytest.mark.parametrize("kind", ["fourier", "symmetric"])
@pytest.mark.parametrize("pools", [False, True])
def test_fewer_products_give_each_infinity_and_nan_where_stock_does(kind, pools):
    g = Graph()
    if kind == "fourier":
        angles = 2 * np.pi * np.outer(np.arange(129), np.arange(256)) / 256
        filters = np.concatenate([np.cos(angles), np.sin(angles)]).astype(np.float32)
    else:
        filters = g.random(64, 251)
        filters += np.array([[1], [-1]] * 32, np.float32) * filters[:, ::-1]
    y = g.Conv(g.input("x", g.random(1, 1, 3000), [1, 1, None]), filters[:, None], strides=[64])
    y = g.Mul(y, y)
    if pools:
        y = g.AveragePool(y, kernel_shape=[3], strides=[3])
    steps = g.input("steps", g.random(3, 1, 4))
    model = g.model(y, g.GRU(steps, g.weights(1, 12, 4), g.weights(1, 12, 4), hidden_size=4))
    g.feeds["x"][0, 0, [317, 900, 1500, 1510, 2200]] = np.inf, -np.inf, np.inf, -np.inf, np.nan
    rewritten = ort_recurrent.rewrite(model)
    instructions = [
        a.strings for n in rewritten.graph.node for a in n.attribute if a.name == "instructions"
    ]
    assert instructions
    assert not any(b"Conv" in names for names in instructions)
    ours, theirs = (each.run(None, g.feeds)[0] for each in (enabled(rewritten), stock(model)))
    assert 0 < np.isfinite(ours).sum() < ours.size
    assert_close([ours], [theirs], 1e-3)


def test_a_model_with_no_recurrence_is_not_touched():
    g = Graph()
    x = g.Conv(g.input("x", g.random(2, 3, 9)), g.weights(4, 3, 3))
    model = g.model(g.Tanh(g.Add(g.Relu(x), 1.0)))
    assert ort_recurrent.rewrite(model) == model


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("hidden", [4, 20])
def test_a_sequence_op_in_a_program_may_give_its_features_before_its_steps(rows, hidden):
    g = Graph()
    x = g.input("x", g.random(9, rows, 3), [None, rows, 3])
    h = g.input("h", g.random(1, rows, hidden), [1, rows, hidden])
    weights = g.weights(1, 3 * hidden, 3), g.weights(1, 3 * hidden, hidden)
    y, last = g.GRU(x, *weights, "", "", h, hidden_size=hidden, outputs=2)
    channels_first = g.Transpose(g.Squeeze(y, [1]), perm=[1, 2, 0])
    model = g.model(g.Relu(g.Conv(channels_first, g.weights(5, hidden, 1))), last)
    rewritten = ort_recurrent.rewrite(model)
    assert ops_in(rewritten) == ["TensorIterator"]
    assert_close(enabled(rewritten).run(None, g.feeds), stock(model).run(None, g.feeds))


def test_smaller_weights_leave_small_layers_around_a_sequence_op_alone():
    g = Graph()
    model = recogniser(g, g.input("x", g.random(2, 6, 9), [None, 6, None]), 6)
    small = ort_recurrent.rewrite(model, weights="int8")
    types = {tensor.name: tensor.data_type for tensor in small.graph.initializer}
    with_int8 = [
        n.op_type for n in small.graph.node if onnx.TensorProto.INT8 in map(types.get, n.input)
    ]
    assert "TensorIterator" in ops_in(small)
    assert with_int8 == ["GRUSequence"]


def test_compiled_layers_cannot_be_streamed_afterwards():
    g = Graph()
    model = recogniser(g, g.input("x", g.random(2, 6, 9), [None, 6, None]), 6)
    assert ops_in(ort_recurrent.make_streamable(model)) == ONE_NODE
    with pytest.raises(ValueError, match="start from the original model"):
        ort_recurrent.make_streamable(ort_recurrent.rewrite(model))


# Each takes two values of shape [T, N, 8], and gives another.
RANDOM_LAYERS = [
    lambda g, a, b: g.Tanh(a),
    lambda g, a, b: g.Add(a, b),
    lambda g, a, b: g.Mul(a, g.Sigmoid(b)),
    lambda g, a, b: g.Tanh(g.MatMul(a, g.weights(8, 8))),
    lambda g, a, b: g.Reshape(g.Relu(g.Reshape(a, [-1, 8])), g.Shape(b)),
    lambda g, a, b: g.Add(a, g.ConstantOfShape(g.Shape(b))),
    lambda g, a, b: g.Div(a, g.Cast(g.length(b), to=1)),
    lambda g, a, b: g.Div(a, g.Cast(g.length(b, 2), to=1)),
    lambda g, a, b: g.Slice(g.Concat(a, b, axis=0), [0], g.Slice(g.Shape(b), [0], [1])),
    lambda g, a, b: g.Add(a, g.Sign(g.Cast(g.Size(g.NonZero(g.Exp(b))), to=1))),
    lambda g, a, b: g.TopK(a, [8], outputs=2)[0],
    lambda g, a, b: g.Trilu(a, g.Sub(g.length(b, 1), 2)),
    lambda g, a, b: gru(g, a, 8)[0],
]


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("seed", range(25))
def test_random_graphs_around_nodes_that_stay(seed, has_state):
    g = Graph(seed)
    values = [g.input("x", g.random(5, 2, 8))]
    for _ in range(24):
        layer = RANDOM_LAYERS[g.rng.integers(len(RANDOM_LAYERS))]
        values.append(layer(g, str(g.rng.choice(values[-4:])), str(g.rng.choice(values))))
    last = gru(g, values[-1], 8, g.input("h", g.random(1, 2, 8)) if has_state else "")
    model = g.model(*last, values[-2], values[12], g.Shape(values[6]))
    ops = check_rewrite(model, g.feeds, resized(g, x=(3, 2, 8)))
    # Nothing is computed both in a program and by ORT.
    compiled = sum(each.ops.get("Tanh", 0) for each in compile_model(model).compiled)
    assert compiled + ops.count("Tanh") <= ops_in(model).count("Tanh")


def conv_lstm(b, x, h, c):
    gates = b.Conv(b.Concat(x, h, axis=1), b.weights(16, 7, 3, 3), b.weights(16), pads=[1] * 4)
    i, f, n, o = b.Split(gates, axis=1, outputs=4)
    c_next = b.Add(b.Mul(b.Sigmoid(f), c), b.Mul(b.Sigmoid(i), b.Tanh(n)))
    return [b.Mul(b.Sigmoid(o), b.Tanh(c_next)), c_next]


def conv_gru(b, x, h, c):
    gates = b.Conv(b.Concat(x, h, axis=1), b.weights(8, 7, 3, 3), pads=[1] * 4)
    z, r = b.Split(b.Sigmoid(gates), axis=1, outputs=2)
    n = b.Tanh(b.Conv(b.Concat(x, b.Mul(r, h), axis=1), b.weights(4, 7, 3, 3), pads=[1] * 4))
    return [b.Add(n, b.Mul(z, b.Sub(h, n))), b.Identity(c)]


@pytest.mark.parametrize("form", ["Scan", "Loop"])
@pytest.mark.parametrize("cell", [conv_lstm, conv_gru])
def test_a_convolutional_cell_in_a_loop_is_compiled(cell, form):
    g = Graph()
    x = g.input("x", g.random(4, 2, 3, 5, 6), [None, None, 3, None, None])
    states = [g.input(name, g.random(2, 4, 5, 6), [None, 4, None, None]) for name in "hc"]

    def step(b, frame, h, c):
        new = cell(b, frame, h, c)
        return [*new, new[0]]

    if form == "Scan":
        results = g.scan(lambda b, h, c, frame: step(b, frame, h, c), states, [x])
    else:
        results = g.loop(lambda b, i, *s: [True, *step(b, b.Gather(x, i), *s)], g.length(x), states)
    larger = resized(g, x=(7, 1, 3, 9, 19), h=(1, 4, 9, 19), c=(1, 4, 9, 19))
    assert check_rewrite(g.model(results[0], results[2]), g.feeds, larger) == ONE_NODE


def test_the_command_says_what_was_compiled_and_what_was_left(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(policy, "WEIGHT_BUDGET", 1 << 14)  # too little for the Conv
    g, model = reader_of_images(32, None)
    onnx.save(model, path := tmp_path / "model.onnx")
    np.savez(inputs := tmp_path / "inputs.npz", **g.feeds)

    def output_of(*arguments):
        assert main([str(argument) for argument in arguments]) == 0
        return capsys.readouterr().out

    text = output_of("inspect", path, "--program")
    for expected in ("1 LogSoftmax", "for each byte", "= Linear(", "output 0:"):
        assert expected in text
    report = json.loads(output_of("inspect", path, "--program", "--json"))
    assert [each["node"] for each in report["programs"]] == [e["node"] for e in report["compiled"]]
    assert "Conv" in {each["op"] for each in report["left_to_ort"]}

    bench = ["bench", path, "--inputs", inputs, "--seconds", 0]
    shares = json.loads(output_of(*bench, "--json"))["plugin_shares"]
    assert {"GRUSequence", "TensorIterator", "Conv"} <= {each["op"] for each in shares}
    assert sum(each["share"] for each in shares) == pytest.approx(1)
    assert "the time goes to" in output_of(*bench)
