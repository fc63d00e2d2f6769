"""make_streamable: chunks equal the whole, or the model is refused."""

import itertools

import numpy as np
import pytest
from onnxruntime.quantization import quantize_dynamic

import ort_recurrent
from graphs import Graph, check_rewrite, gru_step, ops_in
from helpers import assert_close, declare, enabled, load_arrays, needs_shared, shared_cases, stock
from ort_recurrent import Stream, make_streamable

# These look ahead, have no free time axis, or are single steps.
NOT_STREAMABLE = (
    *("bi", "backwards", "reverse", "revseq", "step", "dynamo_rnn"),
    *("dynamo_lstm", "early_exit", "packed", "quant_dynamic_lstm"),
)


def check_chunks(model, feeds, axis, tolerance=None, seed=0):
    theirs = stock(model)
    expected = dict(
        zip((o.name for o in theirs.get_outputs()), theirs.run(None, feeds), strict=True)
    )
    name = theirs.get_inputs()[0].name
    steps, stream = (
        feeds[name].shape[axis],
        Stream(ort_recurrent.InferenceSession(make_streamable(model))),
    )
    rng = np.random.default_rng(seed)
    for _ in range(2):
        cuts = sorted([0, 0, 1, 3, 3, *rng.integers(0, steps, 4), steps])
        results = []
        for start, end in itertools.pairwise(cuts):
            chunk = {name: feeds[name].take(range(start, end), axis)}
            chunk |= {k: np.clip(v - start, 0, end - start) for k, v in feeds.items() if "len" in k}
            results.append(stream.step(feeds | chunk))
        for output, whole in expected.items():
            if steps in whole.shape and results[-1][output].shape != whole.shape:
                joined = np.concatenate(
                    [result[output] for result in results], whole.shape.index(steps)
                )
                assert_close([joined], [whole], tolerance)
            else:
                assert_close([results[-1][output]], [whole], tolerance)
        stream.reset()


@needs_shared
@pytest.mark.parametrize("folder", shared_cases("exports"), ids=lambda folder: folder.name)
def test_exported_models(folder):
    model, feeds = folder / "model.onnx", load_arrays(folder / "inputs.npz")
    if (
        any(f"_{word}" in f"_{folder.name}" for word in NOT_STREAMABLE)
        and "unbind" not in folder.name
    ):
        with pytest.raises(ValueError, match="cannot be streamed"):
            make_streamable(model)
        return
    port = stock(model).get_inputs()[0]
    axis = int(np.argmax(feeds[port.name].shape[:2]))
    check_chunks(model, feeds, axis, 2e-3 if "fp16" in folder.name else None)


def gru(g, x, *extra, **attributes):
    return g.Squeeze(
        g.GRU(
            x,
            g.weights(1, 12, 4),
            g.weights(1, 12, 4),
            "",
            "",
            *extra,
            hidden_size=4,
            **attributes,
        ),
        [1],
    )


def learned_start(g, x):
    return gru(
        g, x, g.Expand(g.weights(1, 1, 4), g.Concat([1], g.Gather(g.Shape(x), [1]), [4], axis=0))
    )


def custom_cell(g, x):
    return g.scan(lambda b, h, x: [gru_step(b, x, h, 4, 4, resets_x=1)] * 2, [g.random(3, 4)], [x])[
        1
    ]


def flattened_dense(g, x):
    return g.Reshape(
        g.Gemm(g.Reshape(gru(g, x), [-1, 4]), g.weights(4, 4), g.weights(4)), g.Shape(x)
    )


def pointwise_convolution(g, x):
    return gru(
        g,
        g.Transpose(
            g.Conv(g.Transpose(gru(g, x), perm=[1, 2, 0]), g.weights(4, 4, 1)), perm=[2, 0, 1]
        ),
    )


def across_rows(g, x):
    return gru(
        g,
        g.Transpose(
            gru(g, g.Transpose(g.Softmax(x), perm=[1, 0, 2]), direction="reverse"), perm=[1, 0, 2]
        ),
    )


def repeated_vector(g, x):
    repeats = g.Concat(g.Gather(g.Shape(x), [0]), [1, 1], axis=0)
    return gru(g, g.Add(x, g.Tile(g.weights(1, 1, 4), repeats)))


def halves(g, x):
    y = g.Tile(gru(g, g.Add(x, g.Expand(g.weights(4), g.Shape(x)))), [1, 1, 2])
    return g.CumSum(g.Slice(y, [0], g.Div(g.Gather(g.Shape(y), [2]), 2), [2]), 2)


def normalised_flat(g, x):
    flat = g.LayerNormalization(g.Reshape(gru(g, x), [-1, 4]), g.weights(4))
    return g.Reshape(flat, g.Shape(x))


def sub_bands(g, x):
    bands = g.GRU(g.Reshape(x, [0, -1, 2]), g.weights(1, 12, 2), g.weights(1, 12, 4), hidden_size=4)
    return g.Squeeze(bands, [1])


def latch(g, x):
    b = Graph()
    state = b.Or(b.parameter(bool), b.Greater(b.parameter(), 0.5))
    body = b.body(state, b.Cast(state, to=1))
    return g.Scan(np.zeros((3, 4), bool), x, body=body, num_scan_inputs=1, outputs=2)[1]


def attending(g, x, through):
    def step(b, h, entry):
        return [b.Add(through(b, entry), b.ReduceMean(b.Mul(x, h), axes=[0], keepdims=0))] * 2

    return g.scan(step, [g.random(3, 4)], [x], name="culprit")[1]


def build(body):
    g = Graph()
    return g.model(body(g, g.input("x", g.random(11, 3, 4), ["steps", "rows", 4]))), g.feeds


@pytest.mark.parametrize(
    "body",
    [
        *(gru, learned_start, custom_cell, flattened_dense, pointwise_convolution, across_rows),
        *(repeated_vector, halves, normalised_flat, sub_bands, latch),
    ],
)
def test_chunks_equal_the_whole(body):
    check_chunks(*build(body), axis=0)


@pytest.mark.parametrize(
    "layer",
    [
        lambda g, x: g.Atan(x),
        lambda g, x: g.Mod(x, 0.3, fmod=1),
        lambda g, x: g.Cast(g.Mod(g.Cast(g.Mul(x, 9.0), to=7), 3), to=1),
        lambda g, x: g.Einsum(x, g.weights(4, 4), equation="...i,ij->...j"),
    ],
)
def test_an_op_with_a_record_compiles_in_loops_and_steps_and_streams(layer):
    def in_a_loop(g, x):
        return g.scan(lambda b, h, x: [b.Tanh(layer(b, b.Add(h, x)))] * 2, [g.random(3, 4)], [x])[1]

    model, feeds = build(in_a_loop)
    assert [op.removeprefix("Typed") for op in check_rewrite(model, feeds)] == ["TensorIterator"]

    model, feeds = build(lambda g, x: g.Tanh(gru(g, layer(g, x))))
    assert ops_in(make_streamable(model)) == ["TensorIterator"]
    check_chunks(model, feeds, axis=0)


def test_rows_sorted_by_length_keep_their_own_state():
    g = Graph()
    x, lengths = g.input("x", g.random(11, 3, 4)), g.input("lengths", np.array([4, 11, 7]), [None])
    ordered, order = g.TopK(lengths, g.Shape(lengths), outputs=2)
    weights = g.weights(1, 12, 4), g.weights(1, 12, 4), "", g.Cast(ordered, to=6)
    y, h = g.GRU(g.Gather(x, order, axis=1), *weights, hidden_size=4, outputs=2)
    back = g.TopK(order, g.Shape(order), largest=0, outputs=2)[1]
    check_chunks(g.model(g.Gather(y, back, axis=2), g.Gather(h, back, axis=1)), g.feeds, axis=0)


def test_a_reset_row_starts_from_the_models_own_state():
    model, feeds = build(learned_start)
    stream = Stream(enabled(make_streamable(model)))
    (first,) = stream.step(feeds).values()
    stream.reset([2])
    (second,) = stream.step(feeds).values()
    np.testing.assert_array_equal(second[:, 2], first[:, 2])
    assert not np.allclose(second[:, :2], first[:, :2])


@pytest.mark.parametrize(
    "body",
    [
        lambda g, x: g.GRU(
            x,
            g.weights(1, 12, 4),
            g.weights(1, 12, 4),
            hidden_size=4,
            direction="reverse",
            name="culprit",
        ),
        lambda g, x: g.ReduceMean(gru(g, x), axes=[0], name="culprit"),
        lambda g, x: g.Softmax(gru(g, x), axis=0, name="culprit"),
        lambda g, x: g.Where(g.Greater(g.length(x), 3), gru(g, x), 0.0, name="culprit"),
        lambda g, x: g.Div(gru(g, x), g.ReduceSum(g.Expand(1.0, g.Shape(x)), [0]), name="culprit"),
        lambda g, x: g.Add(
            gru(g, x), g.Gather(g.weights(99, 4), g.Sub(g.length(x), 1)), name="culprit"
        ),
        lambda g, x: g.Reshape(
            g.Softmax(g.Reshape(g.Sigmoid(gru(g, x)), [2, -1], name="culprit"), axis=0), g.Shape(x)
        ),
        lambda g, x: g.GRU(
            x,
            g.weights(1, 12, 4),
            g.weights(1, 12, 4),
            "",
            np.full(3, 2, np.int32),
            hidden_size=4,
            name="culprit",
        ),
        lambda g, x: g.If(
            g.input("flag", True),
            then_branch=Graph().body(gru(g, x)),
            else_branch=Graph().body(x),
            name="culprit",
        ),
        lambda g, x: g.CumSum(gru(g, x), 0, reverse=1, name="culprit"),
        lambda g, x: g.Slice(gru(g, x), [1], [2**62], [0], name="culprit"),
        lambda g, x: g.Div(gru(g, x), g.Cast(g.length(x), to=1), name="culprit"),
        lambda g, x: g.Add(
            gru(g, x),
            g.Unsqueeze(g.Cast(g.Range(g.length(x), 0, -1), to=1), [1, 2]),
            name="culprit",
        ),
        lambda g, x: g.Add(x, g.Gather(gru(g, x), -1), name="culprit"),
        lambda g, x: g.Reshape(gru(g, x), g.Gather(g.Shape(x), [1, 0, 2]), name="culprit"),
        lambda g, x: gru(g, x, g.Gather(x, [0], name="culprit")),
        lambda g, x: attending(g, x, lambda b, entry: entry),
        lambda g, x: attending(g, x, lambda b, entry: b.Tan(entry)),  # the Scan stays
        lambda g, x: g.Expand(g.Gather(gru(g, x), [-1]), g.Shape(x), name="culprit"),
        lambda g, x: g.Add(g.Gather(gru(g, x), -1), g.ConstantOfShape(g.Shape(x)), name="culprit"),
        lambda g, x: g.Add(g.Unsqueeze(gru(g, x), [1]), g.ReduceSum(x, [1]), name="culprit"),
        lambda g, x: g.Tile(gru(g, x), [2, 1, 1], name="culprit"),
        lambda g, x: g.Mul(
            gru(g, x), g.Cast(g.Unsqueeze(g.Div(g.length(x), 2), [0]), to=1), name="culprit"
        ),
        lambda g, x: g.Mul(
            gru(g, x),
            g.ReduceSum(g.Expand(1.0, g.Sub(g.Gather(g.Shape(x), [0]), 1))),
            name="culprit",
        ),
        lambda g, x: g.Mul(
            gru(g, x),
            g.loop(lambda b, i, s: [b.Not(False), b.Tan(s)], g.length(x), [1.0], 0)[0],
            name="culprit",
        ),
    ],
)
def test_a_model_that_mixes_steps_is_refused(body):
    with pytest.raises(ValueError, match="node 'culprit'"):
        make_streamable(build(body)[0])


def test_orts_int8_lstm_streams_only_once_it_is_taken_over(tmp_path):
    model, feeds = build(
        lambda g, x: g.LSTM(x, g.weights(1, 16, 4), g.weights(1, 16, 4), hidden_size=4)
    )
    quantize_dynamic(model, path := tmp_path / "quantised.onnx")
    with pytest.raises(ValueError, match=r"DynamicQuantizeLSTM node .* weights='int8'"):
        make_streamable(path)
    stream = Stream(enabled(make_streamable(path, weights="int8")))
    chunks = [stream.step({"x": chunk}).popitem()[1] for chunk in np.split(feeds["x"], [1, 1, 6])]
    (whole,) = ort_recurrent.InferenceSession(path, weights="int8").run(None, feeds)
    np.testing.assert_array_equal(np.concatenate(chunks), whole)


@pytest.mark.parametrize("rows", ["rows", 3])
def test_sub_bands_are_not_taken_for_the_batch(rows):
    g = Graph()
    model = g.model(sub_bands(g, g.input("x", g.random(5, 3, 4), ["steps", rows, 4])))
    stream = Stream(enabled(make_streamable(model)))
    stream.step(g.feeds)
    with pytest.raises(ValueError, match="batch_axis="):
        stream.reset([0])


def gru_over(g, x, *optional):
    weights = g.weights(1, 12, 4), g.weights(1, 12, 4)
    return g.GRU(x, *weights, *optional, hidden_size=4)


def test_a_stale_shape_does_not_fix_the_batch():
    g = Graph()
    x = g.input("x", g.random(9, 3, 4))
    h = g.Expand(g.weights(1, 1, 4), g.Concat([1], g.Shape(x, start=1, end=2), [4], axis=0))
    model = g.model(gru_over(g, x, "", "", h))
    model.graph.value_info.append(declare(h, shape=[1, 2, 4]))
    check_chunks(model, g.feeds, 0)


@pytest.mark.parametrize(
    "read",
    [
        lambda g, y, steps: g.Gather(y, g.Sub(steps, 1), axis=3),
        lambda g, y, steps: g.Gather(y, g.Sub(steps, 1), axis=2),
        lambda g, y, steps: g.Slice(y, [0], g.Unsqueeze(steps, [0]), [3]),
        lambda g, y, steps: g.Slice(y, g.Unsqueeze(g.Sub(steps, 1), [0]), [9], [2]),
    ],
)
def test_the_length_as_an_index_of_another_axis_is_refused(read):
    g = Graph()
    x = g.input("x", g.random(3, 3, 4))
    with pytest.raises(ValueError, match="cannot be streamed"):
        make_streamable(g.model(read(g, gru_over(g, x), g.length(x))))
