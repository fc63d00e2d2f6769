"""Streams and pools carry states that change their shape, and work out how those start."""

from functools import partial

import numpy as np
import onnx
import pytest

import cache_models
import ort_recurrent
from cache_models import by_hand
from graphs import Graph, ops_in
from helpers import assert_close, options, stock
from node_cases import ORT_ERRORS
from ort_recurrent import Stream, StreamPool

MODELS = {
    "grows": cache_models.growing,
    "grows, with the name of the input's time": partial(cache_models.growing, cache_name="T"),
    "grows and then slides": partial(cache_models.growing, window=7),
    "is as long as a chunk at most": partial(cache_models.growing, window=3),
    "has a forced size": cache_models.masked,
    "is written at a position": cache_models.written_at_a_position,
    "broadcasts": cache_models.broadcast_at_first,
}
each_model = pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)


@pytest.fixture(params=["stock", "ours"])
def open_session(request, tmp_path):
    def from_a_file(model):
        """Only the original graph shows the sizes that it forces."""
        onnx.save(model, tmp_path / "model.onnx")
        return ort_recurrent.InferenceSession(tmp_path / "model.onnx", options())

    return stock if request.param == "stock" else from_a_file


def frames_like(feeds, count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, *feeds["x"].shape)).astype("f")


def assert_state(actual, expected):
    assert_close([actual[name] for name in expected], list(expected.values()), 1e-4)


@each_model
def test_the_step_is_one_program(make):
    assert len(ops_in(ort_recurrent.rewrite(make()[0]))) == 1


@each_model
def test_a_stream_equals_calls_by_hand_and_starts_again(make, open_session):
    model, feeds = make()
    frames, stream = frames_like(feeds, 30), Stream(open_session(model))
    expected, state = by_hand(stock(model), feeds, frames)
    for _ in range(3):
        assert_close([stream.step({"x": x})["y"] for x in frames], expected, 1e-4)
        assert_state(stream.state, state)
        stream.reset()
    for half in (slice(0, 15), slice(15, 30)):
        assert_close(stream.run({"x": frames[half]})["y"], expected[half], 1e-4)
    assert_state(stream.state, state)


@pytest.mark.parametrize("window", [None, 7, 40])
def test_chunks_and_batches_of_any_size(window, open_session):
    model, feeds = cache_models.growing(window)
    stream, random = Stream(open_session(model)), np.random.default_rng(0)
    for batch in (1, 3):
        lengths = [1, 7, *random.integers(1, 6, 30), *[2] * 30]
        frames = [random.normal(size=(batch, n, cache_models.WIDTH)).astype("f") for n in lengths]
        first = {name: np.repeat(value, batch, 0) for name, value in feeds.items()}
        expected, _ = by_hand(stock(model), first, frames)
        assert_close([stream.step({"x": x})["y"] for x in frames], expected, 1e-4)
        stream.reset()


@each_model
def test_a_state_moves_between_streams_and_pools(make, open_session):
    model, feeds = make()
    session, frames = open_session(model), frames_like(feeds, 12)
    expected, _ = by_hand(stock(model), feeds, frames)
    first, second, pool = Stream(session), Stream(session), StreamPool(session)
    first.run({"x": frames[:8]})
    second.state = first.state
    callers = [pool.open(first.state), pool.open()]
    for index in range(4):
        assert_close([second.step({"x": frames[8 + index]})["y"]], [expected[8 + index]], 1e-4)
        together = pool.step(callers, {"x": frames[[8 + index, index]]})["y"]
        assert_close(together, [expected[8 + index], expected[index]], 1e-4)


@each_model
def test_the_callers_of_a_pool_start_when_they_like(make, open_session):
    model, feeds = make()
    clips, starts = [frames_like(feeds, 50, seed) for seed in range(3)], [0, 0, 4]
    expected = [by_hand(stock(model), feeds, clip)[0] for clip in clips]
    pool = StreamPool(open_session(model))
    callers = [pool.open() for _ in clips]
    for _ in range(2):
        for step in range(50):
            places = [(i, step - start) for i, start in enumerate(starts) if step >= start]
            frames = np.stack([clips[i][at] for i, at in places])
            actual = pool.step([callers[i] for i, _ in places], {"x": frames})["y"]
            assert_close(actual, [expected[i][at] for i, at in places], 1e-4)
        pool.reset(callers)


def test_a_write_past_the_end_fails_and_leaves_the_state(open_session):
    model, feeds = cache_models.written_at_a_position(length=9)
    stream, frames = Stream(open_session(model)), frames_like(feeds, 10)
    for x in frames[:9]:
        stream.step({"x": x})
    with pytest.raises(ORT_ERRORS):
        stream.step({"x": frames[9]})
    assert_state(stream.state, by_hand(stock(model), feeds, frames[:9])[1])


def test_some_rows_of_a_cache_that_has_grown_cannot_be_reset():
    model, feeds = cache_models.growing()
    stream = Stream(stock(model), batch_axis=0)
    stream.step({"x": feeds["x"]})
    with pytest.raises(ValueError, match="all rows must start together"):
        stream.reset([0])


def test_the_history_of_a_convolution_does_not_start_empty():
    g = Graph()
    x = g.input("x", g.random(2, 1, 8), ["N", 1, "T"])
    joined = g.Concat(g.input("past", np.zeros((2, 1, 2), "f"), ["N", 1, "P"]), x, axis=2)
    past_out = g.Slice(joined, [-2], [cache_models.END], [2])
    outputs = {"y": g.Conv(joined, g.weights(1, 1, 3)), "past_out": past_out}
    session, x = stock(cache_models.named(g, outputs)), g.feeds["x"]
    with pytest.raises(ValueError, match=r"the size of the state 'past'.* is not clear"):
        Stream(session).step({"x": x[:1]})
    # The batch happens to have the size that the model keeps.
    assert_close([Stream(session).step({"x": x})["y"]], session.run(["y"], g.feeds), 1e-6)


def test_a_state_that_was_broadcast_does_not_spread_to_a_larger_batch():
    model, feeds = cache_models.broadcast_at_first()
    stream = Stream(stock(model))
    stream.step({"x": feeds["x"]})
    with pytest.raises(ValueError, match="to change the batch"):
        stream.step({"x": np.repeat(feeds["x"], 5, 0)})


def test_a_restored_row_does_not_spread_to_a_larger_batch():
    g = Graph()
    x, h = (g.input(name, g.random(3, 4), ["N", 4]) for name in "xh")
    total = g.Add(x, h)
    stream = Stream(stock(cache_models.named(g, {"y": g.Neg(total), "h_out": total})))
    stream.state = {"h": np.ones((1, 4), "f")}
    with pytest.raises(ValueError, match="to change the batch"):
        stream.step({"x": g.feeds["x"]})

    stream.step({"x": g.feeds["x"][:1]})
    stream.state = {"h": np.ones((3, 4), "f")}
    stream.step({"x": g.feeds["x"]})
    stream.reset([0])
    assert stream.state["h"].any(axis=1).tolist() == [False, True, True]


def test_the_rows_of_a_restored_cache_cannot_start_again():
    model, feeds = cache_models.growing()
    first, second = Stream(stock(model)), Stream(stock(model))
    first.step({"x": feeds["x"]})
    second.state = first.state
    second.step({"x": feeds["x"]})
    with pytest.raises(ValueError, match="all rows must start together"):
        second.reset([0])
