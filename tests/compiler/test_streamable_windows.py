"""Convolutions and pools over time: the steps and then the flush, joined, equal the whole run."""

import json
import pickle
import re

import numpy as np
import onnx
import pytest

import ort_recurrent
from graphs import gru_step, ops_in
from helpers import SHARED, assert_close, enabled, load_arrays, needs_shared, stock
from node_cases import ORT_ERRORS
from ort_recurrent import Stream, StreamPool, make_streamable
from ort_recurrent.cli import main
from ort_recurrent.compiler.ops.table import RECORDS, Op
from streamed_layers import END, Layers, RandomLayers, check_streams, streamed, timing_of

RANDOM_STACKS = 60


@pytest.mark.parametrize("seed", range(RANDOM_STACKS))
def test_random_stacks(seed):
    g = RandomLayers(seed)
    layers = [g.conv(g.signal(frames=144, rows=2), 2, pads=g.pick([1, 0], [1, 0], [0, 1]))]
    for _ in range(g.number(1, 3)):
        layers.append(g.any_layer(layers[-1]))
    y, final = g.recurrent(layers[-1])
    extras = [[], [], [layers[1]], [final], [g.Gather(y, -1, axis=2)]]
    check_streams(g.model(y, *g.pick(*extras)), g.feeds, () if g.rounds_up else (1, 2, 3, 7), seed)


CAUSAL = {
    "pads": lambda g, x: g.conv(x, 3, pads=[4, 0], dilations=[2]),
    "Pad": lambda g, x: g.conv(g.pad(x, 2, 0), 3),
    "Pad with a value": lambda g, x: g.conv(g.pad(x, 2, 0, -1.5), 3),
    "Pad and then moves": lambda g, x: g.conv(
        g.Transpose(g.Pad(g.Transpose(x, perm=[0, 2, 1]), [0, 2, 0, 0, 0, 0]), perm=[0, 2, 1]), 3
    ),
    "Pad with the edge": lambda g, x: g.conv(g.Pad(x, [0, 0, 2, 0, 0, 0], mode="edge"), 3),
    "a Pad for each axis": lambda g, x: g.Conv(
        g.Pad(g.pad(x, 2, 0), [0, 1, 0, 0, 1, 0]), g.weights(4, 6, 3)
    ),
    "Concat": lambda g, x: g.conv(
        g.Concat(g.ConstantOfShape(g.Concat(g.Shape(x, end=2), [2], axis=0)), x, axis=2), 3
    ),
    "cut": lambda g, x: g.cut(g.Relu(g.conv(x, 3, pads=[2, 2])), 0, -2),
    "cut to a length": lambda g, x: g.Slice(g.conv(x, 3, pads=[2, 2]), [0], g.frames_in(x), [2]),
    "negative Pad": lambda g, x: g.pad(g.conv(x, 3, pads=[2, 2]), 0, -2),
    "shift": lambda g, x: g.Sub(x, g.pad(g.cut(x, 0, -1), 1, 0)),
    "stride": lambda g, x: g.conv(x, 5, pads=[2, 0], strides=[3]),
    "same, with a stride": lambda g, x: g.conv(x, 3, auto_pad="SAME_LOWER", strides=[2]),
    "transposed": lambda g, x: g.cut(g.up(x, 5, strides=[2]), 0, -3),
    "MaxPool": lambda g, x: g.MaxPool(x, kernel_shape=[3], pads=[2, 0]),
    "ceil_mode": lambda g, x: g.MaxPool(x, kernel_shape=[2], strides=[2], ceil_mode=1),
    "AveragePool": lambda g, x: g.AveragePool(x, kernel_shape=[3], pads=[2, 0]),
}


@pytest.mark.parametrize("spelling", CAUSAL)
def test_causal_layers_have_no_delay_and_stay_one_program(spelling):
    g = Layers()
    streamable = check_streams(g.model(g.gru(CAUSAL[spelling](g, g.signal()))), g.feeds, (1, 2))
    timing = timing_of(streamable)
    assert timing["flush"] is None
    assert [output["delay"] for output in timing["outputs"].values()] == [0]
    assert len(ops_in(streamable)) == 1

    stream = Stream(enabled(streamable))
    (first,) = stream.step(g.feeds).values()
    stream.reset([1])
    (second,) = stream.step(g.feeds).values()
    np.testing.assert_array_equal(second[1], first[1])
    assert not np.allclose(second[0], first[0])
    assert stream.flush() == {}
    np.testing.assert_array_equal(*stream.step(g.feeds).values(), first)


def image(g, x):
    """Time is the first of two axes that the kernel moves along."""
    planes = g.Unsqueeze(g.Transpose(x, perm=[0, 2, 1]), [1])
    y = g.Conv(planes, g.weights(3, 1, 3, 2), auto_pad="SAME_UPPER", strides=[1, 2])
    y = g.ConvTranspose(
        y, g.weights(3, 1, 3, 3), strides=[1, 2], pads=[1] * 4, output_padding=[0, 1]
    )
    return g.gru(g.Transpose(g.Squeeze(y, [1]), perm=[0, 2, 1]))


def masked_gru(g, x):
    def step(b, h, entry, is_kept):
        return [b.Where(b.Greater(is_kept, 0.0), gru_step(b, entry, h, 4, 4), h)] * 2

    steps = g.Transpose(g.conv(x, 3, pads=[1, 1]), perm=[2, 0, 1])
    flags = g.Slice(g.Transpose(x, perm=[2, 0, 1]), [0], [1], [2])
    return g.scan(step, [np.zeros((2, 4), np.float32)], [steps, flags])[1]


LATE = {
    "centred": (lambda g, x: g.conv(g.gru(x), 3, pads=[1, 1]), 1),
    "unpadded": (lambda g, x: g.gru(g.conv(x, 3)), 2),
    "same": (lambda g, x: g.lstm(g.conv(x, 4, auto_pad="SAME_UPPER")), 2),
    "no recurrence": (lambda g, x: g.Add(x, g.conv(x, 5, pads=[2, 2])), 2),
    "negative Pad": (lambda g, x: g.gru(g.conv(g.pad(x, -2, 2), 2, pads=[1, 0])), 2),
    "the last so many": (
        lambda g, x: g.gru(g.Slice(g.conv(x, 3, pads=[2, 2]), g.Neg(g.frames_in(x)), [END], [2])),
        2,
    ),
    "LpPool": (lambda g, x: g.gru(g.LpPool(x, kernel_shape=[3], pads=[1, 1])), 1),
    "a longer result": (lambda g, x: g.up(g.gru(x), 4, strides=[2]), 0),
    "image": (image, 2),
    "masked": (masked_gru, 1),
}


@pytest.mark.parametrize("name", LATE)
def test_look_ahead_makes_outputs_late(name):
    g, (body, delay) = Layers(), LATE[name]
    streamable = check_streams(g.model(body(g, g.signal())), g.feeds, (1, 2, 3))
    assert [output["delay"] for output in timing_of(streamable)["outputs"].values()] == [delay]


def test_windows_that_do_not_overlap_stream_without_state():
    g = Layers()
    model = g.model(g.conv(g.conv(g.signal(), 2, strides=[2]), 2, strides=[2]))
    session = ort_recurrent.InferenceSession(make_streamable(model))
    (whole,) = stock(model).run(None, g.feeds)
    chunks = np.stack(np.split(g.feeds["x"], 6, axis=2))
    stream, pool = Stream(session), StreamPool(session)
    callers = [pool.open() for _ in chunks]
    stepped = [stream.step({"x": chunk}).popitem()[1] for chunk in chunks]
    assert stream.state == {} and stream.flush() == {}
    clip = Stream(session).run({"x": chunks}).popitem()[1]
    pooled = [pool.step(callers, {"x": chunks}).popitem()[1] for _ in range(3)]
    for parts in (stepped, clip, *pooled):
        assert_close([np.concatenate(parts, axis=2)], [whole])


@pytest.fixture(scope="module")
def late():
    """A model with a stride of 2, a delay of 3 frames of its output, and a side input."""
    g = Layers()
    x = g.Add(g.signal(), g.input("speaker", g.random(2, 4, 1), ["rows", 4, 1]))
    model = g.model(g.gru(g.conv(g.conv(x, 2, strides=[2]), 7, pads=[3, 3])))
    return model, enabled(make_streamable(model)), g.feeds


def test_no_frame_comes_before_its_look_ahead(late):
    _, session, feeds = late
    stream = Stream(session)
    assert stream.flush() == {}
    results = [stream.step(feeds | {"x": x}) for x in np.split(feeds["x"], 12, axis=2)]
    counts = [result.popitem()[1].shape[2] for result in (*results, stream.flush())]
    assert counts == [0] * 3 + [1] * 9 + [3]


def test_flush_uses_the_side_inputs_of_the_last_step(late):
    model, session, feeds = late
    stream, speakers = Stream(session), np.random.default_rng(0).random((12, 2, 4, 1), np.float32)
    steps = zip(np.split(feeds["x"], 12, axis=2), speakers, strict=True)
    results = [stream.step({"x": x, "speaker": speaker}) for x, speaker in steps]
    pieces = [result.popitem()[1] for result in (*results, stream.flush())]
    x = feeds["x"] + np.concatenate(speakers.repeat(2, axis=0), axis=2)
    expected = stock(model).run(None, {"x": x, "speaker": 0 * speakers[0]})
    assert_close([np.concatenate(pieces, axis=2)], expected)


def test_a_chunk_must_be_whole_strides(late):
    _, session, feeds = late
    stream, odd = Stream(session), feeds | {"x": feeds["x"][:, :, :5]}
    stream.step(feeds)
    before = stream.state
    with pytest.raises(
        ValueError, match="multiple of the model's stride of 2 frames, but 'x' has 5"
    ):
        stream.step(odd)
    np.testing.assert_equal(stream.state, before)
    with pytest.raises(ORT_ERRORS):  # as in a host that has no Stream
        session.run(None, odd | before)


def test_rows_of_late_outputs_start_together(late):
    stream = Stream(late[1], batch_axis=0)
    stream.step(late[2])
    with pytest.raises(ValueError, match="all rows must start together"):
        stream.reset([0])


def test_a_restored_state_can_be_flushed(late):
    g = Layers()
    session = enabled(make_streamable(g.model(g.gru(g.conv(g.signal(), 5, pads=[2, 2])))))
    first, second = Stream(session), Stream(session)
    first.step(g.feeds)
    second.state = pickle.loads(pickle.dumps(first.state))
    held_back = first.flush()
    assert next(iter(held_back.values())).shape == (2, 4, 2)
    np.testing.assert_equal(second.flush(), held_back)

    first, second = Stream(late[1]), Stream(late[1])
    first.step(late[2])
    second.state = first.state
    with pytest.raises(ValueError, match="needs the input"):
        second.flush()


@pytest.mark.parametrize("damage", ["[]", "{}", {"stride": 0}, {"inputs": {"x": "2"}}])
def test_damaged_timing_is_an_error(late, damage):
    model = make_streamable(late[0])
    (entry,) = (e for e in model.metadata_props if e.key == "ort_recurrent.timing")
    entry.value = damage if isinstance(damage, str) else json.dumps(timing_of(model) | damage)
    with pytest.raises(ValueError, match="is damaged"):
        Stream(enabled(model))


def test_the_command_checks_late_outputs_and_shows_the_delay(tmp_path, capsys):
    g, path, out = Layers(), str(tmp_path / "model.onnx"), str(tmp_path / "out.onnx")
    onnx.save(
        g.model(*g.recurrent(g.conv(g.conv(g.signal(), 3, strides=[3]), 5, pads=[2, 2]))), path
    )
    assert main(["optimize", path, "-o", out, "--streamable"]) == 0
    capsys.readouterr()
    assert main(["inspect", out, "--json"]) == 0
    timing = json.loads(capsys.readouterr().out)["timing"]
    assert (timing["stride"], *timing["outputs"].values()) == (3, {"axis": 2, "delay": 2})
    assert main(["inspect", out]) == 0
    assert re.search(r"multiple of 3 frames.*delay.* 2\b.*flush", capsys.readouterr().out, re.S)


def with_lengths(g, x):
    weights = g.weights(1, 12, 4), g.weights(1, 12, 4)
    lengths = g.input("lengths", np.array([3, 5], np.int32), ["rows"])
    steps = g.Transpose(g.conv(x, 3, pads=[1, 1]), perm=[2, 0, 1])
    return g.GRU(steps, *weights, "", lengths, hidden_size=4, name="culprit")


@pytest.mark.parametrize(
    "body",
    [
        lambda g, x: g.recurrent(g.conv(x, 3), direction="reverse", name="culprit")[0],
        lambda g, x: g.gru(g.conv(g.Pad(x, [0, 0, 2, 0, 0, 0], mode="reflect", name="culprit"), 3)),
        lambda g, x: g.gru(g.pad(x, 2, 0, g.input("fill", np.float32(1)), name="culprit")),
        lambda g, x: g.GlobalAveragePool(g.gru(g.conv(x, 3)), name="culprit"),
        lambda g, x: g.Add(g.gru(x), g.conv(x, 24), name="culprit"),
        lambda g, x: g.Reshape(g.conv(g.gru(x), 3), g.Shape(x), name="culprit"),
        lambda g, x: g.Reshape(g.gru(x), g.Shape(g.conv(x, 3)), name="culprit"),
        lambda g, x: g.Div(g.gru(x), g.Cast(g.frames_in(g.conv(x, 3)), to=1), name="culprit"),
        lambda g, x: g.Slice(g.gru(g.conv(x, 3)), [0], [5], [2], name="culprit"),
        lambda g, x: g.Concat(g.gru(x), g.conv(x, 3), axis=2, name="culprit"),
        lambda g, x: g.MaxPool(
            g.gru(x), kernel_shape=[3], strides=[2], ceil_mode=1, name="culprit"
        ),
        lambda g, x: g.conv(g.gru(x), 2, dilations=[1 << 40], name="culprit"),
        lambda g, x: g.conv(g.Pad(g.gru(x), [0, 0, 1, 0, 0, 1], mode="edge"), 3, name="culprit"),
        with_lengths,
    ],
)
def test_what_chunks_cannot_give_is_refused(body):
    g = Layers()
    with pytest.raises(ValueError, match="node 'culprit'"):
        make_streamable(g.model(body(g, g.signal())))


@pytest.mark.parametrize("op", ["GRU", "LSTM"])
@pytest.mark.parametrize("rows", ["rows", 2])
def test_one_fixed_step_goes_on_from_call_to_call(op, rows):
    def build(frames):
        g = Layers()
        x = g.input("x", g.random(2, 4, 9), [rows, 4, frames])
        return g.model(g.Tanh(g.recurrent(g.gru(x), op)[0])), g.feeds

    whole, feeds = build(9)
    streamable = make_streamable(build(1)[0])
    stream = Stream(enabled(streamable))
    steps = [stream.step({"x": x}).popitem()[1] for x in np.split(feeds["x"], 9, axis=2)]
    assert_close([np.concatenate(steps, axis=2)], stock(whole).run(None, feeds))
    assert len(ops_in(streamable)) == 1


@pytest.mark.parametrize("spelling", ["pads", "Pad", "MaxPool"])
def test_one_fixed_step_does_not_forget_a_window_over_time(spelling):
    g = Layers()
    y = g.gru(CAUSAL[spelling](g, g.input("x", g.random(2, 4, 1), [2, 4, 1])))
    with pytest.raises(ValueError, match="window on an axis of size one"):
        make_streamable(g.model(y))


def test_one_fixed_step_backwards_is_refused():
    g = Layers()
    y, _ = g.recurrent(g.input("x", g.random(2, 4, 1), [2, 4, 1]), direction="reverse")
    with pytest.raises(ValueError, match="runs backwards"):
        make_streamable(g.model(y))


@needs_shared
@pytest.mark.parametrize(
    ("name", "delay"),
    [
        ("models/dfn3-enc", 0),
        ("models/dfn3-df-dec", 0),
        ("open/streaming/causal_conv_gru", 0),
        ("open/streaming/strided_lookahead_gru", 7),
    ],
)
def test_exported_models(name, delay):
    model, feeds = SHARED / name / "model.onnx", load_arrays(SHARED / name / "inputs.npz")
    streamable = check_streams(model, feeds, (1, 4))
    assert {output["delay"] for output in timing_of(streamable)["outputs"].values()} == {delay}
    assert delay or len(ops_in(streamable)) == 1


@needs_shared
def test_an_exported_model_whose_windows_are_all_over_frequency():
    folder = SHARED / "models/dfn3-erb-dec"
    feeds, streamable = load_arrays(folder / "inputs.npz"), make_streamable(folder / "model.onnx")
    axes = dict.fromkeys(feeds, 2) | {"emb": 1}
    timing = {"inputs": axes, "outputs": {"m": {"axis": 2}}}
    cuts = [0, 0, 1, *np.sort(np.random.default_rng(0).integers(1, 60, 6)), 60]
    actual = streamed(Stream(enabled(streamable)), timing, feeds, cuts)
    assert_close([actual["m"]], stock(folder / "model.onnx").run(None, feeds))
    assert len(ops_in(streamable)) == 1


@needs_shared
def test_a_stateful_keras_layer():
    path = SHARED / "open/streaming/keras_stateful_one_step/model.onnx"
    x = np.random.default_rng(0).normal(size=(7, 1, 1, 16)).astype(np.float32)
    stream = Stream(ort_recurrent.InferenceSession(make_streamable(path)))
    # With its Reshapes left out, the same layers take a whole sequence.
    whole = onnx.load(path)
    for node in whole.graph.node:
        if node.op_type == "Reshape":
            node.op_type = "Identity"
            del node.input[1:]
    for port in (*whole.graph.input, *whole.graph.output):
        port.type.tensor_type.shape.dim[0].dim_param = "time"
    del whole.graph.value_info[:]
    (expected,) = stock(whole).run(None, {"x": x[:, 0]})
    assert_close([np.concatenate([stream.step({"x": frame})["y"] for frame in x])], [expected])


@pytest.mark.parametrize("layer", ["gru", "conv"])
@pytest.mark.parametrize(("length", "step"), [(6, 2), (6, 4), (6, 6), (6, 8)])
@pytest.mark.parametrize("has_window", [False, True])
def test_an_stft_streams(layer, length, step, has_window):
    g = Layers()
    audio = g.input("audio", g.random(2, 12 * step, 1, scale=1), ["rows", "time", 1])
    framing = [np.hanning(length).astype(np.float32)] if has_window else ["", length]
    spectrum = g.STFT(audio, step, *framing)
    power = g.ReduceSumSquare(spectrum, axes=[3], keepdims=0)
    y = g.Transpose(power, perm=[0, 2, 1])
    y = g.gru(y) if layer == "gru" else g.conv(y, 3, pads=[1, 1])
    streamable = check_streams(g.model(y), g.feeds, lengths=[5])
    assert timing_of(streamable)["stride"] == step


def test_a_window_whose_record_cannot_remove_its_padding_is_refused(monkeypatch):
    monkeypatch.setattr(RECORDS["Conv"], "remove_padding", Op.remove_padding)
    g = Layers()
    check_streams(g.model(g.conv(g.signal(), 3)), g.feeds)
    g = Layers()
    with pytest.raises(ValueError, match="its padding cannot be taken out"):
        make_streamable(g.model(g.conv(g.signal(), 3, pads=[2, 0])))
