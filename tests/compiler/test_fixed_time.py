"""A model that was exported for a fixed block streams as if its time were free."""

import numpy as np
import onnx
import pytest

import causal_layers as causal
from graphs import Graph
from helpers import SHARED, assert_close, enabled, needs_shared, stock
from ort_recurrent import Stream, make_streamable
from streamed_layers import Layers

BLOCK = 12


def through_rows(g, x, n):
    """A dense layer on every frame of every row, with the sizes spelled out."""
    rows = g.Reshape(g.Transpose(g.gru(x), perm=[2, 0, 1]), [2 * n, 4])
    return g.Transpose(g.Reshape(g.MatMul(rows, g.weights(4, 4)), [n, 2, 4]), perm=[1, 2, 0])


def rows_first(g, x, n):
    rows = g.Reshape(g.Transpose(x, perm=[0, 2, 1]), [-1, 4])
    return g.lstm(g.Transpose(g.Reshape(g.Tanh(rows), [-1, n, 4]), perm=[0, 2, 1]))


def chomped(g, x, n):
    return g.gru(g.Slice(g.conv(x, 3, pads=[2, 2]), [0], [n], [2]))


def strided(g, x, n):
    halved = g.Reshape(g.conv(x, 2, strides=[2]), [2, 2, 2, n // 2])
    return g.gru(g.Reshape(g.Expand(halved, [2, 2, 2, n // 2]), [2, 4, n // 2]))


def under_a_constant_mask(g, x, n):
    mask = np.where(causal.band(4, 0, n), 0, -np.inf).astype("f")
    return causal.attention(g, g.gru(x), lambda g, x, scores, *_: g.Add(scores, mask))


def with_a_scale_for_each_key(g, x, n):
    def mask(g, x, scores, *_):
        return g.Mul(causal.by_a_table(g, x, scores, None, 0), np.linspace(1, 2, n, dtype="f"))

    return causal.attention(g, g.gru(x), mask)


def unrolled(g, x, n):
    h, steps, w, r = np.zeros((2, 4), "f"), [], g.weights(4, 4), g.weights(4, 4)
    for step in range(n):
        h = g.Tanh(g.Add(g.MatMul(h, r), g.MatMul(g.Gather(x, step, axis=2), w)))
        steps.append(g.Unsqueeze(h, [2]))
    return g.Concat(*steps, axis=2)


LAYERS = {
    "an unrolled cell": unrolled,
    "an unrolled cell after a window": lambda g, x, n: unrolled(g, g.conv(x, 3), n - 2),
    "a GRU": lambda g, x, n: g.gru(x),
    "a cell of its own": lambda g, x, n: g.conv(g.custom_cell(x), 2, pads=[1, 0]),
    "through rows": through_rows,
    "rows first": rows_first,
    "chomped": chomped,
    "strided": strided,
    "under a constant mask": under_a_constant_mask,
}


def exported(layers, frames):
    """Return the model for this many frames, with declared shapes as an exporter gives them."""
    g = Layers()
    model = g.model(layers(g, g.input("x", np.zeros((2, 4, frames), "f"), [2, 4, frames]), frames))
    model.graph.output[0].name = model.graph.node[-1].output[0] = "y"
    return onnx.shape_inference.infer_shapes(model)


def in_chunks(streamable, x, cuts, axis, name="x"):
    stream = Stream(enabled(streamable))
    steps = [stream.step({name: chunk}) for chunk in np.split(x, cuts, axis)] + [stream.flush()]
    return np.concatenate([value for step in steps for value in step.values()], axis)


@pytest.mark.parametrize("time", [None, {"x": -1}])
@pytest.mark.parametrize("layers", LAYERS.values(), ids=LAYERS)
def test_it_equals_an_export_for_a_longer_block(layers, time):
    x = Graph().random(2, 4, 40)
    streamable = make_streamable(exported(layers, BLOCK), time=time)
    expected = stock(exported(layers, 40)).run(None, {"x": x})
    assert_close([in_chunks(streamable, x, [2, 2, 8, 34], 2)], expected)


@pytest.mark.parametrize("last", [BLOCK - 1, -1])
def test_the_last_step_of_a_block_is_the_last_so_far(last):
    model = exported(lambda g, x, n: g.Gather(g.gru(x), last, axis=2), BLOCK)
    x, stream = Graph().random(2, 4, BLOCK), Stream(enabled(make_streamable(model)))
    answers = [stream.step({"x": chunk})["y"] for chunk in np.split(x, [5], 2)]
    assert_close(answers[-1:], stock(model).run(None, {"x": x}))


def test_inputs_of_the_same_length_are_freed_together():
    g = Layers()
    x, gain = (
        g.input(name, g.random(2, n, BLOCK), [2, n, BLOCK]) for name, n in (("x", 4), ("g", 1))
    )
    model = g.model(g.gru(g.Mul(x, gain)))
    stream = Stream(enabled(make_streamable(model)))
    halves = [{k: v[..., at : at + 6] for k, v in g.feeds.items()} for at in (0, 6)]
    joined = np.concatenate([y for half in halves for y in stream.step(half).values()], 2)
    assert_close([joined], stock(model).run(None, g.feeds))


def sliding(g, x, n):
    return g.conv(g.MaxPool(g.conv(x, 3), kernel_shape=[2], strides=[2]), 5)


def test_a_sliding_window_gives_what_each_window_does():
    model, x = exported(sliding, BLOCK), Graph().random(2, 4, 30)
    with pytest.raises(ValueError, match=r"pass time=\{'x': 2\}$"):
        make_streamable(model)
    windows = [stock(model).run(None, {"x": x[..., at : at + BLOCK]})[0] for at in range(0, 20, 2)]
    streamed = in_chunks(make_streamable(model, time={"x": 2}), x, [4, 6, 20], 2)
    assert_close([streamed], [np.concatenate(windows, 2)])


@pytest.mark.parametrize(
    ("layers", "time", "message"),
    [
        (sliding, {"z": 0}, r"names 'z', but the model's inputs are \['x'\]"),
        (sliding, {"x": 3}, "declares 3 axes"),
        (sliding, {"x": 0}, "no recurrent node or window"),
        (sliding, {"x": 1}, "because of Conv"),
        (with_a_scale_for_each_key, None, "because of Mul.*for a fixed number of frames"),
        (lambda g, x, n: g.Add(g.gru(x), g.weights(n)), None, "Add.*fixed number of frames"),
        (lambda g, x, n: g.MatMul(g.gru(x), g.weights(n, 3)), None, "because of MatMul"),
        (lambda g, x, n: g.Gather(g.gru(x), 3, axis=2), None, "because of Gather"),
    ],
)
def test_a_refusal_says_why(layers, time, message):
    with pytest.raises(ValueError, match=message):
        make_streamable(exported(layers, BLOCK), time=time)


@needs_shared
def test_found_models():
    folder, rng = SHARED / "found/streaming", np.random.default_rng(0)
    model, x = onnx.load(folder / "lstm_fixed_block/model.onnx"), Graph().random(256, 1, 1)
    streamed = in_chunks(make_streamable(model), x, np.sort(rng.integers(0, 256, 9)), 0)
    assert_close([streamed], stock(model).run(None, {"x": x}))

    model, x = onnx.load(folder / "wake_word_window/model.onnx"), Graph().random(1, 160, 32, 1)
    windows = [stock(model).run(None, {"mel": x[:, at : at + 76]})[0] for at in range(0, 84, 8)]
    streamed = in_chunks(make_streamable(model, time={"mel": 1}), x, [8, 40, 96], 1, "mel")
    assert_close([streamed], [np.concatenate(windows, 1)])
