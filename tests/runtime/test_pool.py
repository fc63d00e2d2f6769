"""`StreamPool`, and `over_streams`."""

import copy
import logging
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import ort_recurrent
from frame_models import ByHand, frame_at, frame_model, random_frames
from graphs import ops_in
from helpers import ROOT, assert_same, enabled, options, rewritten, stock
from ort_recurrent import Stream, StreamPool


def row_of(outputs, row):
    return {name: value[row] for name, value in outputs.items()}


def play(session, model, seed, rounds, tolerance=0, alone=Stream):
    """Callers come, go and step at random. Each must get what it would get alone."""
    pool, streams, rng = StreamPool(session), {}, np.random.default_rng(seed)
    for turn in range(rounds):
        for _ in range(rng.integers(12)):
            streams[pool.open()] = alone(session)
        for caller in list(streams):
            chance = rng.random()
            if chance < 0.1:
                pool.close(caller)
                del streams[caller]
            elif chance < 0.15:
                pool.reset([caller])
                streams[caller] = alone(session)
        callers = rng.permutation(np.array(list(streams), int))[: rng.choice([0, 1, 2, 5, 17, 70])]
        frames = random_frames(model, len(callers), turn)
        if turn % 5 == 4:
            frames["mode"] = rng.choice([7, 3], len(callers))
        outputs = pool.step(callers, frames)
        assert outputs["y"].shape == frames["x"].shape
        for row, caller in enumerate(callers):
            assert_same(
                row_of(outputs, row), streams[caller].step(frame_at(frames, row)), tolerance
            )
            assert_same(pool.state(caller), streams[caller].state, tolerance)
    assert len(pool) == len(streams)


@pytest.mark.parametrize("seed", range(16))
def test_a_caller_gets_the_bits_that_it_would_alone(seed, caplog):
    model = frame_model(seed)
    with caplog.at_level(logging.INFO, "ort_recurrent"):
        play(ort_recurrent.InferenceSession(model, options(1 + seed % 3)), model, seed, 20)
    assert "one at a time" not in caplog.text


def test_callers_get_stocks_answers():
    model = frame_model(5)
    reference = stock(model)
    play(rewritten(model), model, 0, 12, 1e-4, lambda _: ByHand(model, reference))


def test_a_stock_session_is_right_and_says_why_it_is_slow(caplog):
    model = frame_model(1)
    with caplog.at_level(logging.INFO, "ort_recurrent"):
        play(stock(model), model, 0, 6)
    assert "the callers run one at a time" in caplog.text


@pytest.mark.parametrize("seed", range(6))
def test_a_node_that_stays_leaves_the_bits_and_the_shared_run(seed, caplog):
    model = frame_model(seed, stays_with_ort=True)
    with caplog.at_level(logging.INFO, "ort_recurrent"):
        play(rewritten(model), model, seed, 12)
    assert "one at a time" not in caplog.text


@pytest.fixture(params=[stock, rewritten])
def started(request):
    """A model, and a pool whose three callers have each had two frames."""
    model = frame_model(4)
    session = request.param(model)
    pool = StreamPool(session)
    callers = [pool.open() for _ in range(3)]
    for seed in range(2):
        pool.step(callers, random_frames(model, 3, seed))
    return model, session, pool, callers


def test_a_nan_stays_with_its_caller_and_goes_with_it(started):
    model, session, pool, callers = started
    twins = [pool.open(pool.state(caller)) for caller in callers]
    frames = random_frames(model, 3)
    clean = pool.step(twins, frames)["y"]
    spoilt = frames["x"].copy()
    spoilt[1] = np.nan
    y = pool.step(callers, frames | {"x": spoilt})["y"]
    assert np.isnan(y[1]).all()
    np.testing.assert_array_equal(y[::2], clean[::2])

    pool.close(callers[1])
    fresh = pool.open()
    assert fresh not in callers
    y = pool.step([callers[0], fresh, callers[2]], frames)["y"]
    np.testing.assert_array_equal(y[1], Stream(session).step(frame_at(frames, 1))["y"])


def test_errors_name_their_cause_and_change_nothing(started):
    model, _, pool, (a, b, c) = started
    frames = random_frames(model, 2)
    pool.close(c)
    before = [pool.state(a), pool.state(b)]
    for callers, inputs, message in [
        ([a, c], frames, f"caller {c} is not open"),
        ([a, 99], frames, "caller 99 is not open"),
        ([a, "b"], frames, "caller b is not open"),
        ([b, b], frames, f"caller {b} is named twice"),
        ([a], frames, "'x' has shape .2,.* but there are 1 callers"),
        ([a, b], frames | {"x": frames["x"][..., :3]}, "x"),
        ([a, b], frames | {"x": frames["x"].ravel()}, "input 'x' has shape"),
        ([a, b], frames | {"x": frames["x"].astype(float)}, "'x' must be float32, but is float64"),
        ([a, b], {"x": frames["x"]}, "lacks input 'gain'"),
        ([a, b], frames | {"other": 1}, "'other'"),
    ]:
        with pytest.raises(Exception, match=message):
            pool.step(callers, inputs)
        for caller, state in zip((a, b), before, strict=True):
            assert_same(pool.state(caller), state)
    for call in (pool.close, pool.state, pool.reset, lambda caller: pool.reset([a, caller])):
        with pytest.raises(ValueError, match=f"caller {c} is not open"):
            call(c)
    assert_same(pool.state(a), before[0])
    with pytest.raises(ValueError, match="'cache0' must have shape"):
        pool.open({"cache0": np.zeros(3)})
    with pytest.raises(ValueError, match="has a state 'gain'"):
        pool.open({"gain": np.zeros(1)})


def test_a_state_moves_to_another_pool_or_a_stream(started):
    model, session, pool, callers = started
    state = pickle.loads(pickle.dumps(pool.state(callers[1])))
    other, stream = StreamPool(session), Stream(session)
    moved, fresh, stream.state = other.open(state), other.open(), state
    frames = random_frames(model, 2)
    outputs = other.step([moved, fresh], frames)
    assert_same(row_of(outputs, 0), row_of(pool.step(callers[1:], frames), 0))
    assert_same(row_of(outputs, 0), stream.step(frame_at(frames, 0)))
    assert_same(row_of(outputs, 1), Stream(session).step(frame_at(frames, 1)))
    # Neither the given arrays nor the returned ones are the pool's own.
    assert not np.array_equal(state["cache0"], other.state(moved)["cache0"])
    other.state(moved)["cache0"][...] = np.nan
    assert np.isfinite(other.state(moved)["cache0"]).all()
    for duplicate in (pickle.dumps, copy.copy):
        with pytest.raises(TypeError, match="state"):
            duplicate(pool)


def test_the_initial_state_and_chunks_of_several_frames():
    session = rewritten(ort_recurrent.make_streamable(ROOT / "examples/tagger.onnx"))
    chunks = np.random.default_rng(0).normal(size=(3, 4, 1, 16)).astype(np.float32)
    stream = Stream(session)
    stream.step({"features": chunks[0]})
    pool = StreamPool(session, initial=stream.state)
    callers = [pool.open(), pool.open()]
    for _ in range(3):
        scores = pool.step(callers, {"features": chunks[1:]})["scores"]
        np.testing.assert_array_equal(
            scores[1], copy.copy(stream).step({"features": chunks[2]})["scores"]
        )
        pool.reset(callers)


def test_threads_share_a_pool():
    model = frame_model(6)
    session = rewritten(model)
    pool = StreamPool(session)

    def call(seed):
        callers = [pool.open() for _ in range(1 + seed % 3)]
        frames = random_frames(model, len(callers), seed)
        outputs = [pool.step(callers, frames)["y"][0] for _ in range(30)]
        for caller in callers:
            pool.close(caller)
        stream = Stream(session)
        return np.array_equal(outputs, [stream.step(frame_at(frames, 0))["y"] for _ in range(30)])

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(call, range(16)))
    assert len(pool) == 0


@pytest.mark.parametrize("stays", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_over_streams(seed, stays):
    model = frame_model(seed, stays)
    repeated = ort_recurrent.over_streams(model)
    onnx.checker.check_model(repeated)
    assert ("Scan" in ops_in(repeated)) == stays
    session = enabled(repeated)
    for port in (*session.get_inputs(), *session.get_outputs()):
        assert port.shape[0] == "streams"

    stream, references = Stream(session), [ByHand(model) for _ in range(5)]
    for turn in range(4):
        frames = random_frames(model, 5, turn)
        frames |= {"gain": np.ones((5, 1), np.float32), "mode": np.array([7, 7, 1, 1, 7])}
        outputs = stream.step(frames)
        for row, reference in enumerate(references):
            assert_same(row_of(outputs, row), reference.step(frame_at(frames, row)), 1e-4)
        stream.reset([turn])
        references[turn] = ByHand(model)
