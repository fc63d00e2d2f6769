"""Stream, and the compiled step."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest
from onnx import helper

import oracle
import ort_recurrent
from graphs import Graph, check_rewrite, gru_step, lstm_step
from helpers import (
    SHARED,
    assert_close,
    assert_identical,
    declare,
    enabled,
    load_arrays,
    make_model,
    needs_shared,
    random_tensors,
    rewritten,
    standard_model,
    stock,
)
from ort_recurrent import Stream
from session_models import patched
from state_models import draw, parsed, recorded

STATES = {
    "silero-vad-sequence": {"hn": "h", "cn": "c"},
    "silero-vad-6.3": {"stateN": "state"},
    "dtln-1": {"tf_op_layer_stack_2": "input_3"},
    "dtln-2": {"tf_op_layer_stack_5": "input_5"},
    "plc-nsnet2": {"hn1": "h01", "hn2": "h02"},
    "gtcrn": {
        "conv_cache_out": "conv_cache",
        "tra_cache_out": "tra_cache",
        "inter_cache_out": "inter_cache",
    },
}


def layer(op="LSTM", rows="rows"):
    """Return a model with its state exposed, its X, and the Y of the whole of that."""
    tensors = random_tensors(
        np.random.default_rng(0), op, 12, 3, 4, 5, 1, ["B", "initial_h", "initial_c"]
    )
    model, feeds = standard_model(op, tensors, hidden_size=5)
    for port in model.graph.input:
        shape = ["steps", rows, 4] if port.name == "X" else [1, rows, 5]
        port.CopyFrom(declare(port.name, shape=shape))
    return model, feeds["X"], oracle.run(op, {name: tensors[name] for name in "XWRB"}, {})[0]


def counter(inputs, outputs, shape=(2,)):
    """Return a model whose k-th output is its k-th input plus x."""
    nodes = [helper.make_node("Add", [a, "x"], [b]) for a, b in zip(inputs, outputs, strict=True)]
    nodes.append(helper.make_node("ReduceSum", [inputs[0]], ["total"], keepdims=0))
    ports = [declare("x", shape=[]), *(declare(name, shape=shape) for name in inputs)]
    return stock(make_model(nodes, ports, [*map(declare, outputs[::-1]), declare("total")]))


ONE = {"x": np.array(1, np.float32)}


@needs_shared
@pytest.mark.parametrize("open_session", [stock, rewritten])
@pytest.mark.parametrize("name", STATES)
def test_a_clip_equals_state_carried_by_hand(name, open_session):
    folder = SHARED / "models" / name
    feeds, theirs = load_arrays(folder / "inputs.npz"), stock(folder / "model.onnx")
    clip = (
        load_arrays(folder / "stream.npz")
        if (folder / "stream.npz").exists()
        else {"input": [feeds["input"]] * 3}
    )
    state = {k: np.zeros_like(feeds[k]) for k in STATES[name].values()}
    fixed = {k: v for k, v in feeds.items() if k not in state}
    # It divides by a magnitude that comes near zero, which magnifies any rounding.
    tolerance = 1e-3 if name == "plc-nsnet2" else 5e-5
    stream = Stream(open_session(folder / "model.onnx"))
    for values in zip(*clip.values(), strict=True):
        frame = fixed | {k: np.asarray(v) for k, v in zip(clip, values, strict=True)}
        expected = dict(
            zip(
                (o.name for o in theirs.get_outputs()), theirs.run(None, frame | state), strict=True
            )
        )
        state = {k: expected.pop(output) for output, k in STATES[name].items()}
        actual = stream.step(frame)
        assert actual.keys() == expected.keys()
        assert_close(list(actual.values()), list(expected.values()), tolerance)


@pytest.mark.parametrize("open_session", [stock, enabled, rewritten])
@pytest.mark.parametrize(("op", "rows"), [("LSTM", "rows"), ("GRU", None)])
def test_chunks_of_any_length(open_session, op, rows):
    model, x, y = layer(op, rows)
    state = (
        {"Y_h": "initial_h", "Y_c": "initial_c"}
        if op == "LSTM" and open_session is not rewritten
        else None
    )
    stream = Stream(open_session(model), state)
    pieces = [
        stream.step({"X": chunk})["Y"] for chunk in np.split(x, [0, 1, 2, 3, 4, 4, 7, 8, 9, 10])
    ]
    assert_close([np.concatenate(pieces)], [y])


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        (["h0", "c0"], ["hn", "cn"]),
        (["a_in", "b_in"], ["a_out", "b_out"]),
        (["h01", "h02"], ["hn1", "hn2"]),
        (["past.0", "past.1"], ["present.0", "present.1"]),
        (["h", "c"], ["newH", "newC"]),
    ],
)
def test_pairs_by_name(inputs, outputs):
    stream = Stream(counter(inputs, outputs), initial={inputs[1]: [10, 20]})
    assert [stream.step(ONE) for _ in range(4)][-1] == {"total": 6}
    assert {k: v.tolist() for k, v in stream.state.items()} == {
        inputs[0]: [4, 4],
        inputs[1]: [14, 24],
    }


def test_it_never_guesses():
    session = counter(["a", "b"], ["p", "q"])
    with pytest.raises(ValueError, match=r"'b'.*\['q'\].*state="):
        Stream(session).step(ONE)
    with pytest.raises(ValueError, match="lacks input 'b'"):
        Stream(session, {"p": "a"}).step(ONE)
    with pytest.raises(ValueError, match="model's outputs are"):
        Stream(session, {"a": "p"})
    stream = Stream(session, {"p": "a", "q": "b"})
    stream.step(ONE)
    with pytest.raises(ValueError, match="batch_axis="):
        stream.reset([0])
    with pytest.raises(ValueError, match="initial="):
        Stream(counter(["a"], ["p"], ["width"])).step(ONE)


def test_resetting_rows_leaves_the_others_bit_for_bit():
    model, x, y = layer()
    session = rewritten(model)
    steady, disturbed = Stream(session), Stream(session)
    for t in range(12):
        if t == 6:
            disturbed.reset([1])
        frame = x[t : t + 1].copy()
        frame[:, 1] = x[t % 6, 1]
        a, b = (stream.step({"X": frame})["Y"] for stream in (steady, disturbed))
        assert_identical([a[:, :, ::2]], [b[:, :, ::2]])
        assert_close([b[0, :, 1]], [y[t % 6, :, 1]])
    disturbed.reset()
    assert_close([disturbed.step({"X": x[:, :2]})["Y"]], [y[:, :, :2]])


def test_state_is_saved_restored_and_survives_a_failed_step():
    model, x, y = layer()
    stream = Stream(session := rewritten(model))
    kept = [stream.step({"X": x[t : t + 1]})["Y"] for t in range(5)]
    saved = stream.state
    for bad in (
        {"X": x[:1, :2]},
        {"X": x[:1, :, :3]},
        {"X": x[:1].astype(np.float64)},
        {"Z": x[:1]},
        {},
    ):
        with pytest.raises(Exception):  # noqa: B017
            stream.step(bad)
    with pytest.raises(IndexError):
        stream.reset([3])
    assert_identical(stream.state.values(), saved.values())
    for each in (stream, stream, Stream(session)):
        each.state = saved
        assert_close([each.step({"X": x[5:]})["Y"]], [y[5:]])
    assert_close([np.concatenate(kept)], [y[:5]])


def test_many_streams_on_many_threads():
    model, x, y = layer()
    session = rewritten(model)

    def play(row):
        stream = Stream(session)
        return np.concatenate(
            [stream.step({"X": x[t : t + 1, row : row + 1]})["Y"] for t in range(12)]
        )

    with ThreadPoolExecutor(8) as pool:
        for index, result in enumerate(pool.map(play, [0, 1, 2] * 20)):
            assert_close([result[:, :, 0]], [y[:, :, index % 3]])


def test_the_nodes_around_a_cell_become_one_program():
    g = Graph()
    x, state = (
        g.input("x", g.random(2, 3, 9), [2, 3, 9]),
        g.input("state", g.random(2, 2, 6), [2, 2, 6]),
    )
    x = g.Conv(x, g.weights(4, 3, 3), name="real")
    x = g.BatchNormalization(
        g.Pad(x, [0, 0, 1, 0, 0, 2], 0.5), *(g.name_of(np.abs(g.random(4)) + 1) for _ in range(4))
    )
    x = g.ReduceMean(
        g.ConvTranspose(g.Conv(x, g.weights(5, 4, 1), g.weights(5)), g.weights(5, 4, 1)),
        axes=[2],
        keepdims=0,
    )
    h, c = lstm_step(g, x, g.Gather(state, 0), g.Gather(state, 1), 4, 6)
    state = g.ScatterND(
        g.ScatterND(state, [[0]], g.Unsqueeze(h, [0])), [[[1, 0], [1, 1]]], g.Unsqueeze(c, [0])
    )
    model = g.model(g.Sigmoid(g.MatMul(h, g.weights(6, 3))), state)
    assert check_rewrite(model, g.feeds) == ["TensorIterator"]
    assert len(Stream(rewritten(model)).step({"x": g.feeds["x"]})) == 1


@pytest.mark.parametrize("mixes_in_old", [True, False])
def test_a_state_that_is_adjusted_after_its_cell_is_recorded_only_by_its_name(mixes_in_old):
    g = Graph()
    x, h = g.input("x", g.random(1, 3), [1, 3]), g.input("h_in", g.random(1, 4), [1, 4])
    y = gru_step(g, x, h, 3, 4)
    model = g.model(y, g.Mean(y, h) if mixes_in_old else g.Softsign(y))
    if not mixes_in_old:
        model.graph.node[-1].output[0] = model.graph.output[1].name = "h_out"
    assert recorded(ort_recurrent.rewrite(model)) == ({} if mixes_in_old else {"h_in": "h_out"})


@pytest.mark.parametrize("open_session", [stock, rewritten])
def test_no_frames_keep_the_state_whichever_input_comes_first(open_session):
    g = Graph()
    lengths = g.input("lengths", np.array([3, 3], np.int32), ["rows"])
    x = g.input("x", g.random(3, 2, 4), ["steps", "rows", 4])
    h = g.input("h", g.random(1, 2, 5), [1, "rows", 5])
    weights = g.weights(1, 15, 4), g.weights(1, 15, 5)
    stream = Stream(
        open_session(g.model(*g.GRU(x, *weights, "", lengths, h, hidden_size=5, outputs=2)))
    )
    stream.step({name: g.feeds[name] for name in ("lengths", "x")})
    before = stream.state
    stream.step({"lengths": np.zeros(2, np.int32), "x": g.feeds["x"][:0]})
    assert_identical(stream.state.values(), before.values())


def test_no_frames_for_a_model_whose_frames_have_one_size():
    g = Graph()
    x, h = g.input("x", g.random(3), ["samples"]), g.input("h", g.random(1, 4), [1, 4])
    state = gru_step(g, g.Reshape(x, [1, 3]), h, 3, 4)
    stream = Stream(rewritten(g.model(g.ReduceSum(state), state)))
    for size, outputs in ((0, 0), (3, 1), (0, 0), (3, 1)):
        assert len(stream.step({"x": g.feeds["x"][:size]})) == outputs


def test_a_restored_state_brings_its_own_batch():
    model, x, y = layer()
    wide, narrow = Stream(session := rewritten(model)), Stream(session)
    wide.step({"X": ort.OrtValue.ortvalue_from_numpy(x[:5])})
    for t in range(4):
        narrow.step({"X": x[t : t + 1, :2]})
    narrow.state = wide.state
    assert_close([narrow.step({"X": x[5:]})["Y"]], [y[5:]])


def test_an_output_that_is_an_input():
    model = parsed("g (float[2] x, float[2] h) => (float[2] y, float[2] x) { y = Add(x, h) }")
    stream, frame, sums = Stream(stock(model), {"x": "h"}), np.zeros(2, np.float32), []
    for _ in range(6):
        frame += 1  # callers reuse their buffers
        sums.append(stream.step({"x": frame})["y"][0])
    assert sums == [1, 3, 5, 7, 9, 11]


@pytest.mark.parametrize("rows", [None, [0, 1], [True, True]])
def test_reset_returns_to_the_initial_state(rows):
    model = parsed("""g (float[T,N,4] x, float[1,N,4] h0) => (float[T,1,N,4] y) {
        y = GRU<hidden_size=4>(x, W, R, , , h0) }""")
    x, h0 = draw(6, 2, 4), draw(1, 2, 4)
    stream = Stream(rewritten(ort_recurrent.make_streamable(model)), initial={"h0": h0})
    for _ in range(2):
        pieces = [stream.step({"x": frame})["y"] for frame in np.split(x, 6)]
        assert_close([np.concatenate(pieces)], stock(model).run(None, {"x": x, "h0": h0}))
        stream.reset(rows)


@pytest.mark.parametrize("open_session", [stock, rewritten])
def test_a_doubtful_pair_is_not_guessed(open_session):
    model = parsed("""g (float[1,1,4] x, float[1,1,4] hidden) => (float[1,1,4] y, float[1,1,4] z) {
        Y, y = GRU<hidden_size=4>(x, W, R, , , hidden)
        z = Neg(y) }""")
    with pytest.raises(ValueError, match="state="):
        Stream(open_session(model)).step({"x": draw(1, 1, 4)})


@pytest.mark.parametrize("open_session", [stock, rewritten])
@pytest.mark.parametrize("forgotten", ["x", "gain"])
def test_a_forgotten_input_is_not_state(open_session, forgotten):
    model = parsed("""g (float[1,1,4] x, float[1,1,4] gain, float[1,1,4] h)
        => (float[1,1,4] y, float[1,1,4] hn) {
        Y, hn = GRU<hidden_size=4>(x, W, R, , , h)
        y = Mul(hn, gain) }""")
    frame = {name: draw(1, 1, 4) for name in ("x", "gain") if name != forgotten}
    with pytest.raises(ValueError, match=f"lacks input '{forgotten}'"):
        Stream(open_session(model)).step(frame)


@pytest.mark.parametrize("open_session", [stock, rewritten])
@pytest.mark.parametrize(
    "inputs", ["float[T,1,4] x, float[K,4] hints", "float[K,4] hints, float[T,1,4] x"]
)
def test_an_empty_side_input_does_not_stop_the_state(open_session, inputs):
    text = """g (INPUTS, float[1,1,4] h) => (float[T,1,1,4] y, float[1,1,4] hn) {
        total = ReduceSum(hints, first)
        both = Add(x, total)
        y, hn = GRU<hidden_size=4>(both, W, R, , , h) }"""
    model = parsed(text.replace("INPUTS", inputs), first=[0])
    stream, h = Stream(open_session(model)), np.zeros((1, 1, 4), np.float32)
    for x in draw(4, 1, 1, 4):
        frame = {"x": x, "hints": draw(0, 4)}
        y, h = stock(model).run(None, frame | {"h": h})
        assert_close([stream.step(frame)["y"]], [y])
        assert stream.step({"x": x[:0], "hints": draw(2, 4)})["y"].shape == (0, 1, 1, 4)


def test_a_stream_with_no_state_must_be_asked_for():
    model = parsed("g (float[1,1,4] x) => (float[1,1,1,4] y) { y = GRU<hidden_size=4>(x, W, R) }")
    session, frame = rewritten(model), {"x": draw(1, 1, 4)}
    with pytest.raises(ValueError, match="make_streamable"):
        Stream(session).step(frame)
    stream = Stream(session, {})
    for _ in range(3):
        assert_identical(stream.step(frame).values(), session.run(None, frame))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
@pytest.mark.parametrize("steps", [0, 1, 4])
def test_a_copy_has_its_own_state(duplicate, steps):
    model, x, y = layer()
    stream = Stream(rewritten(model))
    for t in range(steps):
        stream.step({"X": x[t : t + 1]})
    for each in (duplicate(stream), stream):
        for t in range(steps, steps + 3):
            assert_close([each.step({"X": x[t : t + 1]})["Y"]], [y[t : t + 1]])


@pytest.mark.parametrize("has_window", [False, True])
@pytest.mark.parametrize("shape", [(4, 0, 3), (4, 2, 0)])
def test_an_empty_axis_that_is_not_time_is_no_lack_of_frames(shape, has_window):
    front = "Conv <pads = [1, 0]> (row, taps)" if has_window else "Identity(row)"
    model = parsed(
        f"""g (float[T, N, K] x) => (float[T, 1, 1, 4] y, float[T, N, L] padded) {{
            padded = Pad(x, pads)
            sums = ReduceSum(x, others)
            row = Transpose <perm = [1, 2, 0]> (sums)
            smooth = {front}
            column = Transpose <perm = [2, 0, 1]> (smooth)
            frames = Add(column, offsets)
            y = GRU <hidden_size = 4> (frames, W, R) }}""",
        pads=[0, 0, 1, 0, 0, 0],
        others=[1, 2],
        offsets=draw(4),
        **({"taps": draw(1, 1, 2)} if has_window else {}),
    )
    x, stream = draw(*shape), Stream(rewritten(ort_recurrent.make_streamable(model)))
    pieces = [stream.step({"x": chunk}) for chunk in np.split(x, [0, 1, 1, 2, 3])]
    joined = [np.concatenate([piece[name] for piece in pieces]) for name in ("y", "padded")]
    assert_close(joined, stock(model).run(None, {"x": x}))


GRU_AND_ENDING = """g (float[T, 1, 4] x, float[1, 1, 4] h)
    => (float[T, 1, 1, 4] y, float[1, 1, 4] hn, float[1, 1, 4] ending) {
    y, hn = GRU <hidden_size = 4> (x, W, R, , , h)
    ending = Neg(hn) }"""


@pytest.mark.parametrize("open_ours", [patched, ort_recurrent.InferenceSession])
def test_no_frames_give_the_outputs_that_our_kernels_can_compute(open_ours):
    stream = Stream(open_ours(parsed(GRU_AND_ENDING).SerializeToString()))
    assert list(stream.step({"x": draw(0, 1, 4)})) == ["y", "ending"]


def test_no_frames_for_a_stock_session_with_the_options_of_ours():
    """They say that our ops are registered, and lack them. ORT's own GRU would abort."""
    model = parsed(GRU_AND_ENDING).SerializeToString()
    options = ort_recurrent.InferenceSession(model).get_session_options()
    stream = Stream(ort.InferenceSession(model, options))
    assert list(stream.step({"x": draw(0, 1, 4)})) == ["y"]


def test_a_trial_goes_through_a_wrapper_on_the_instance():
    session = stock(
        parsed("g (float[N] x, float[M] h) => (float[N] y, float[M] hn) { y=Neg(h) hn=Add(x, h) }")
    )
    run = session.run
    session.run = lambda names, feeds, *more: run(names, feeds | {"x": np.float32(feeds["x"])})
    assert Stream(session).step({"x": np.ones(2)})["y"].shape == (2,)
