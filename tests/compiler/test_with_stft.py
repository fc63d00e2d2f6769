"""`with_stft` runs a per-frame model on spectra from samples to samples."""

import numpy as np
import onnx
import pytest

from cache_models import named
from causal_layers import by_comparisons
from graphs import Graph, gru_step, ops_in
from helpers import assert_close, enabled, rewritten, stock
from ort_recurrent import Stream, StreamPool, make_streamable, rewrite, with_stft

WINDOW = np.sqrt(np.hanning(33)[:-1])


def identity(bins, opset=17, shape=None):
    g = Graph()
    x = g.input("x", g.random(1, bins, 1, 2), shape or [1, bins, 1, 2])
    return named(g, {"y": x}, opset)


def denoiser():
    """It has a state, a side input and a further output."""
    g = Graph()
    x, h = g.input("x", g.random(1, 17, 2), ["N", 17, 2]), g.input("h", g.random(1, 8), ["N", 8])
    h_out = gru_step(g, g.Reshape(x, [-1, 34]), h, 34, 8)
    mask = g.Mul(g.Sigmoid(g.MatMul(h_out, g.weights(8, 17))), g.input("gain", np.ones(1, "f")))
    return named(g, {"y": g.Mul(x, g.Unsqueeze(mask, [2])), "mask": mask, "h_out": h_out})


def by_hand(model, samples, hop):
    session, h, size = stock(model), np.zeros((1, 8), "f"), len(WINDOW)
    heard = np.pad(samples, (size - hop, 0))
    made, masks = np.zeros(len(heard)), []
    for at in range(0, len(samples), hop):
        spectrum = np.fft.rfft(heard[at : at + size] * WINDOW)
        x = np.stack([spectrum.real, spectrum.imag], -1)[None].astype("f")
        y, mask, h = session.run(None, {"x": x, "h": h, "gain": np.full(1, 2, "f")})
        made[at : at + size] += np.fft.irfft(y[0, :, 0] + 1j * y[0, :, 1]) * WINDOW
        masks.append(mask)
    return made[: len(samples)].astype("f") * (2 * hop / size), np.stack(masks)


@pytest.mark.parametrize("open_session", [stock, rewritten])
@pytest.mark.parametrize(
    ("window", "hop", "opset"),
    [
        (WINDOW, 16, 17),
        (np.hanning(401)[:-1], 100, 11),
        (np.hamming(320), 130, 13),
        (np.hamming(31), 7, 9),
        (np.ones(64), 64, 21),
        (np.ones(2), 1, 17),
    ],
)
def test_an_identity_gives_its_input_late_by_the_window_less_a_hop(
    window, hop, opset, open_session
):
    model = with_stft(identity(len(window) // 2 + 1, opset), window=window, hop=hop)
    onnx.checker.check_model(model)
    stream, x = Stream(open_session(model)), Graph().random(12 * hop)
    chunks = np.split(x, hop * np.array([1, 1, 2, 3, 4, 9]))
    y = np.concatenate([stream.step({"samples": chunk})["samples_out"] for chunk in chunks])
    assert_close([y], [np.pad(x, (len(window) - hop, 0))[: len(x)]])


@pytest.mark.parametrize("open_session", [stock, rewritten])
@pytest.mark.parametrize("hop", [8, 16])
def test_it_equals_transforms_in_numpy(hop, open_session):
    model, x, gain = denoiser(), Graph().random(20 * hop), {"gain": np.full(1, 2, "f")}
    expected, masks = by_hand(model, x, hop)
    session = open_session(with_stft(model, window=WINDOW, hop=hop))
    stream = Stream(session)
    steps = [stream.step({"samples": chunk} | gain) for chunk in np.split(x, [hop, 5 * hop])]
    assert_close([np.concatenate([s[n] for s in steps]) for n in steps[0]], [expected, masks])

    clip = Stream(session).run({"samples": x.reshape(-1, hop)} | gain)["samples_out"]
    pool = StreamPool(session)
    pooled = pool.step([pool.open(), pool.open()], {"samples": np.stack([-x, x])} | gain)
    assert_close([clip.reshape(-1), pooled["samples_out"][1]], [expected] * 2)


def test_it_becomes_one_node_and_takes_whole_hops():
    model = rewrite(with_stft(denoiser(), window=WINDOW, hop=16))
    assert len(ops_in(model)) == 1
    with pytest.raises(ValueError, match="multiple of the model's stride of 16"):
        Stream(enabled(model)).step({"samples": np.zeros(20, "f"), "gain": np.ones(1, "f")})


def test_it_wraps_a_model_that_was_made_streamable():
    g = Graph()
    x = g.input("x", g.random(1, 17, 5, 2), [1, 17, "T", 2])
    taps = np.eye(17, dtype="f")[..., None, None] * np.float32([[1], [0]])
    delay = make_streamable(named(g, {"y": g.Conv(x, taps, pads=[1, 0, 0, 0])}))
    stream, samples = Stream(rewritten(with_stft(delay, window=WINDOW, hop=16))), g.random(160)
    assert_close([*stream.step({"samples": samples}).values()], [np.pad(samples, (32, 0))[:160]])


def attending(g, x):
    scores = g.MatMul(g.Mul(x, 0.3), g.Transpose(x, perm=[0, 1, 3, 2]))
    return g.MatMul(g.Softmax(by_comparisons(g, x, scores, None, 0), axis=-1), g.Neg(x))


def test_the_cache_of_an_attention_grows_with_every_hop():
    g = Graph()
    model = named(g, {"y": attending(g, g.input("x", g.random(1, 17, 5, 2), [1, 17, "T", 2]))})
    samples, made = g.random(160), np.zeros(176, "f")
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(samples, (16, 0)), 32)[::16]
    x = np.fft.rfft(frames * WINDOW).T[None, ..., None].astype(np.complex64).view("f")
    (y,) = stock(model).run(None, {"x": x})
    for index, frame in enumerate(np.fft.irfft(y.view(np.complex64)[0, ..., 0].T)):
        made[16 * index : 16 * index + 32] += frame * WINDOW
    stream = Stream(rewritten(with_stft(make_streamable(model), window=WINDOW, hop=16)))
    steps = [
        stream.step({"samples": chunk})["samples_out"] for chunk in np.split(samples, [16, 64])
    ]
    assert_close([np.concatenate(steps)], [made[:160]])


def test_the_model_may_use_the_names_of_the_new_ports_inside():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
    g (float[17, 2] x) => (float[17, 2] y) { samples = Neg(x) samples_out = Neg(samples)
                                             y = Add(samples_out, x) }""")
    model, x = with_stft(model, window=WINDOW, hop=16), Graph().random(64)
    onnx.checker.check_model(model)
    assert_close([Stream(stock(model)).step({"samples": x})["samples_out"][16:]], [2 * x[:-16]])


def whole_sequence():
    g = Graph()
    x = g.Reshape(g.input("x", g.random(5, 17, 2), ["T", 17, 2]), [0, 1, 34])
    y = g.RNN(x, g.weights(1, 34, 34), g.weights(1, 34, 34), hidden_size=34)
    return named(g, {"y": g.Reshape(y, [0, 17, 2])})


def two_spectra():
    g = Graph()
    x, far = (g.input(name, g.random(17, 2), [17, 2]) for name in ("near", "far"))
    return named(g, {"y": g.Sub(x, far), "echo": g.Add(x, far)})


def test_the_spectra_can_be_named():
    model = with_stft(two_spectra(), window=WINDOW, hop=16, input="near", output="y")
    assert [value.name for value in model.graph.input[:2]] == ["samples", "far"]
    assert [value.name for value in model.graph.output[:2]] == ["samples_out", "echo"]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (identity(17), {"hop": 0}, "hop must be"),
        (identity(17), {"hop": 33}, "hop must be"),
        (identity(17), {"hop": 32}, "every window is about 0"),
        (identity(17), {"window": np.ones((2, 16))}, "window must be"),
        (identity(17), {"window": "hann"}, "window must be"),
        (identity(17), {"window": np.hanning}, "window must be"),
        (identity(17), {"window": WINDOW + 1j}, "window must be"),
        (whole_sequence(), {}, "RNN.* make_streamable first"),
        (identity(16), {}, "no input is one float32 frame of 17 bins"),
        (identity(17), {"output": "z"}, "no output named 'z'"),
        (two_spectra(), {}, "pass input="),
    ],
)
def test_a_refusal_says_why(model, options, message):
    with pytest.raises(ValueError, match=message):
        with_stft(model, **{"window": WINDOW, "hop": 16} | options)
