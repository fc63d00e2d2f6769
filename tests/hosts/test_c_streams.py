"""Streams and pools of the C API do as Python's."""

import ctypes

import numpy as np
import pytest

import cache_models
import ort_recurrent
from c_streams import CPool, CStream, Runtime
from frame_models import ByHand, frame_at, frame_model, random_frames
from graphs import Graph
from helpers import assert_same, enabled
from native_hosts import ORT_LIBRARY
from ort_recurrent import Stream, make_streamable, over_streams, rewrite
from streamed_layers import Layers

pytestmark = pytest.mark.skipif(not ORT_LIBRARY, reason="needs ORT as a library")


@pytest.fixture
def session_of(tmp_path):
    runtime = Runtime(ctypes.CDLL(ORT_LIBRARY).OrtGetApiBase)

    def start(model, rewrite=False, threads=1):
        (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
        library = ort_recurrent.get_library_path(rewrite=rewrite)
        return runtime.session(tmp_path / "model.onnx", library, threads)

    return start


def frames_of(model, count, seed=0):
    frames = random_frames(model, count, seed)
    return [frame_at(frames, index) for index in range(count)]


@pytest.mark.parametrize("way", ["offline", "option", "stock"])
@pytest.mark.parametrize("stays_with_ort", [False, True])
def test_steps_equal_stocks_with_the_state_carried_by_hand(session_of, way, stays_with_ort):
    model = frame_model(1, stays_with_ort)
    by_hand = ByHand(model)
    pairs = {f"{name}_out": name for name in by_hand.state} if way == "stock" else None
    session = session_of(rewrite(model) if way == "offline" else model, rewrite=way == "option")
    stream, frames = CStream(session, pairs), frames_of(model, 8)
    for index, frame in enumerate(frames):
        if index == 4:
            assert stream.prepare(frame) == (way != "stock" and not stays_with_ort)
        frame["mode"] = np.array(7 + index // 6)  # a branch that was not prepared for
        assert_same(stream.step(frame), by_hand.step(frame), 2e-5)
    assert_same(stream.get_state(), by_hand.state, 2e-5)


@pytest.mark.parametrize("seed", range(6))
def test_random_calls_leave_the_state_of_pythons_stream(session_of, seed):
    model, rng = rewrite(frame_model(seed)), np.random.default_rng(seed)
    ours, theirs = CStream(session_of(model, threads=1 + seed % 2)), Stream(enabled(model))
    saved = {}
    for frame in frames_of(frame_model(seed), 40):
        assert_same(ours.step(frame), theirs.step(frame))
        action = rng.choice(["undo", "reset", "save", "restore", "prepare", "nothing"])
        if action in ("undo", "reset"):
            getattr(ours, action)(), getattr(theirs, action)()
        elif action == "save":
            saved = ours.get_state()
        elif action == "restore":
            ours.set_state(saved)
            theirs.state = saved
        elif action == "prepare":
            ours.prepare(frame)


def test_a_call_that_fails_leaves_the_state(session_of):
    model = frame_model(0)
    stream, (frame,) = CStream(session_of(rewrite(model))), frames_of(model, 1)
    assert stream.get_state() == {}
    stream.step(frame)
    state = stream.get_state()
    for says, call in {
        "'x' must have shape": lambda: stream.step(frame | {"x": frame["x"][0]}),
        "'x' must be float32, but is float64": lambda: stream.step(
            frame | {"x": np.float64(frame["x"])}
        ),
        "lacks input 'gain'": lambda: stream.step({"x": frame["x"]}),
        "has no input 'z'": lambda: stream.step(frame | {"z": 1}),
        "'cache0' is state": lambda: stream.step(frame | state),
        "'x' is not state": lambda: stream.set_state(frame),
        "'cache0' must have shape": lambda: stream.set_state({"cache0": frame["x"]}),
        "has no axis 3": lambda: stream.prepare(frame, [3, -1, -1]),
        "a list of 1 is null": lambda: stream._call("Step", None, ctypes.c_size_t(1), None, None),
        "no step to take back": stream.undo,
    }.items():
        with pytest.raises(ValueError, match=says):
            call()
        assert_same(stream.get_state(), state)


def test_a_direct_step_that_fails_names_the_node(session_of):
    g = Graph()
    h = g.input("h", g.random(1, 1, 8), [1, 1, 8])
    x = g.Gather(g.weights(4, 1, 8), g.input("token", [1], [1]))
    _, following = g.GRU(
        x,
        g.weights(1, 24, 8),
        g.weights(1, 24, 8),
        "",
        "",
        h,
        hidden_size=8,
        outputs=2,
        name="cell",
    )
    stream = CStream(
        session_of(rewrite(cache_models.named(g, {"y": g.Neg(following), "h_out": following})))
    )
    assert stream.prepare({"token": [1]})
    with pytest.raises(ValueError, match="TensorIterator node 'cell'"):
        stream.step({"token": [9]})
    assert stream.get_state() == {}


def test_a_model_that_records_no_state_needs_its_pairs(session_of):
    session = session_of(frame_model(0))
    with pytest.raises(ValueError, match="records no state"):
        CStream(session)
    with pytest.raises(ValueError, match="of another type"):
        CStream(session, {"loudest": "cache0"})


def test_the_size_of_a_growing_cache_is_not_guessed(session_of):
    model, feeds = cache_models.growing()
    session, frame = session_of(rewrite(model)), {"x": feeds.pop("x")}
    with pytest.raises(ValueError, match="needs an initial value"):
        CStream(session).step(frame)
    ours, theirs = CStream(session, initial=feeds), Stream(enabled(model), initial=feeds)
    assert not ours.prepare(frame)
    for _ in range(2):
        for _ in range(4):
            assert_same(ours.step(frame), theirs.step(frame), 2e-5)
        ours.reset(), theirs.reset()


def test_one_output_may_feed_two_inputs(session_of):
    g = Graph()
    x, a, b = (g.input(name, np.ones(2, "f"), [2]) for name in "xab")
    model = cache_models.named(g, {"y": g.Sub(a, b), "sum": g.Add(x, g.Add(a, b))})

    class Pairs(dict):
        def items(self):
            return [("sum", "a"), ("sum", "b")]

    stream = CStream(session_of(model), Pairs(any=1), initial={"a": np.full(2, 3, "f")})
    assert [stream.step({"x": g.feeds["x"]})["y"][0] for _ in range(2)] == [3, 0]
    assert_same(stream.get_state(), dict.fromkeys("ab", np.full(2, 9, "f")))


def test_blocks_of_any_length_that_fits_the_stride(session_of):
    g = Layers()
    model = make_streamable(g.model(g.conv(g.signal(24), 4, strides=[2])))
    ours, theirs = CStream(session_of(model)), Stream(enabled(model))
    ((name, signal),) = g.feeds.items()
    ours.prepare({name: signal[..., :12]}, [2])
    for block in np.split(signal, [2, 14, 18], axis=2):
        assert_same(ours.step({name: block}), theirs.step({name: block}))
    with pytest.raises(ValueError, match="stride of 2 frames"):
        ours.step({name: signal[..., :3]})


@pytest.mark.parametrize("is_together", [False, True])
def test_each_caller_of_a_pool_does_as_a_stream_of_its_own(session_of, is_together):
    model, rng = frame_model(2), np.random.default_rng(0)
    pool = CPool(
        session_of(over_streams(model, shared=["gain", "mode"]) if is_together else rewrite(model))
    )
    session = enabled(rewrite(model))
    streams = {caller: Stream(session) for caller in (0, 5, 2**63, 9)}
    for step in range(20):
        callers = [each for each in streams if rng.random() < 0.6] or [5]
        frames = random_frames(model, len(callers), step)
        outputs = pool.step(callers, frames)
        for row, caller in enumerate(callers):
            assert_same(
                {n: v[row] for n, v in outputs.items()}, streams[caller].step(frame_at(frames, row))
            )
        if step % 5 == 1:
            pool.remove(callers[0]), streams[callers[0]].reset()
        if step % 5 == 3:
            pool.set_state(9, pool.get_state(callers[0]))
            streams[9].state = streams[callers[0]].state

    state = pool.get_state(callers[0])
    for says, named in {
        "twice": [callers[0]] * 2,
        "there are 3 callers": [callers[0], 1, 2],
    }.items():
        with pytest.raises(ValueError, match=says):
            pool.step(named, random_frames(model, 2))
    assert_same(pool.get_state(callers[0]), state)
    assert pool.get_state(1) == {}
