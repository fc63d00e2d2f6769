"""Streams and pools change large caches where they lie, and nobody can tell but by the time."""

import copy
from functools import partial

import numpy as np
import pytest

import cache_models
import ort_recurrent
from cache_models import END, WIDTH, by_hand, named, start
from helpers import assert_close, assert_identical, options, stock
from node_cases import ORT_ERRORS
from ort_recurrent import Stream, StreamPool
from ort_recurrent.runtime.streams import caches

STEPS = 40


@pytest.fixture(autouse=True)
def _lend_small_caches(monkeypatch):
    monkeypatch.setattr(caches, "LEAST_LENT_BYTES", 1024)
    monkeypatch.setattr(caches, "LEAST_CACHE_BYTES", 256)


def with_cache(following, shape=(1, 30, WIDTH)):
    """``following(g, cache, x)`` gives what the step reads, and the next cache."""
    g, x = start()
    cache = g.input("cache", g.random(*shape), [shape[0], None, *shape[2:]])
    seen, kept = following(g, cache, x)
    y = g.Add(g.MatMul(x, g.weights(WIDTH, WIDTH)), g.ReduceMean(g.Tanh(seen), axes=[0, 1]))
    return named(g, {"y": y, "cache_out": kept}), g.feeds


def last(g, x, count):
    return g.Slice(x, [-count], [END], [1])


def joined_twice(g, cache, x):
    return g.Concat(cache, x, axis=1), g.Concat(last(g, cache, 27), x, axis=1)


def packed_layers(g, cache, x):
    layers = [
        g.Concat(g.Slice(cache, [i], [i + 1], [0]), g.Mul(x, i + 1.0), axis=1) for i in (0, 1)
    ]
    return g.Mul(*layers), g.Concat(*(last(g, each, 50) for each in layers), axis=0)


def halves(g, cache, x):
    parts = [
        g.Concat(*(g.Slice(each, [start], [start + 16], [2]) for each in (cache, x)), axis=1)
        for start in (0, 16)
    ]
    return g.Concat(*parts[::-1], axis=2), g.Concat(*parts, axis=2)


def keeps_less_than_it_sees(g, cache, x):
    joined = g.Concat(cache, x, axis=1)
    return joined, g.Slice(joined, [0], [-1], [1])


def swapped_layers(g, cache, x):
    layers = [g.Concat(g.Slice(cache, [i], [i + 1], [0]), x, axis=1) for i in (0, 1)]
    return layers[0], g.Concat(*layers[::-1], axis=0)


def joined_with_two_others(g, cache, x):
    return g.Concat(cache, x, axis=1), g.Concat(cache, g.Neg(x), axis=1)


def joined_before_its_end(g, cache, x):
    return cache, g.Concat(g.Slice(cache, [0], [-2], [1]), x, axis=1)


def newest_first(g, cache, x):
    return cache, g.Concat(x, cache, axis=1)


def decays(g, cache, x):
    return cache, g.Concat(g.Mul(cache, 0.9), x, axis=1)


def written(g, cache, x, reads_the_old=False, keeps_the_old=False):
    row = g.Mod(g.Cast(g.Mul(g.ReduceMax(x, keepdims=0), 100.0), to=7), 20)
    place = g.Reshape(g.Concat([0], g.Unsqueeze(row, [0]), axis=0), [1, 2])
    new = g.ScatterND(cache, place, g.ReduceMean(x, axes=[1], keepdims=0))
    return g.Sub(new, cache) if reads_the_old else new, cache if keeps_the_old else new


IN_PLACE = {
    "grows": cache_models.growing,
    "grows and then slides": partial(cache_models.growing, window=17),
    "is written at a position": cache_models.written_at_a_position,
    "is written where the data say": partial(with_cache, written),
    "is joined twice": partial(with_cache, joined_twice),
    "holds two layers": partial(with_cache, packed_layers, (2, 30, WIDTH)),
    "is joined in halves": partial(with_cache, halves),
    "keeps less than it sees": partial(with_cache, keeps_less_than_it_sees),
    "forgets a write": partial(with_cache, partial(written, keeps_the_old=True)),
}
COPIED = {
    "swaps its layers": partial(with_cache, swapped_layers, (2, 30, WIDTH)),
    "is joined with two others": partial(with_cache, joined_with_two_others),
    "is joined before its end": partial(with_cache, joined_before_its_end),
    "has the newest first": partial(with_cache, newest_first),
    "decays": partial(with_cache, decays),
    "is read as it was": partial(with_cache, partial(written, reads_the_old=True)),
}
MODELS = IN_PLACE | COPIED


def open_case(name, threads=1):
    model, feeds = MODELS[name]()
    session = ort_recurrent.InferenceSession(model.SerializeToString(), options(threads))
    first = {name: value for name, value in feeds.items() if name != "x"}
    frames = np.random.default_rng(0).normal(size=(STEPS, *feeds["x"].shape)).astype("f")
    pairs = {f"{name}_out": name for name in first}
    return session, pairs, first, frames, *by_hand(stock(model), feeds, frames)


def is_lent(arrays):
    return any("ort_recurrent.room" in repr(array.base) for array in arrays)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", MODELS)
def test_a_stream_equals_calls_by_hand(name, threads):
    session, pairs, first, frames, expected, state = open_case(name, threads)
    stream = Stream(session, pairs, initial=first)
    for _ in range(2):
        assert_close([stream.step({"x": x})["y"] for x in frames], expected, 1e-4)
        assert_close([stream.state[name] for name in state], list(state.values()), 1e-4)
        assert all(value.flags.c_contiguous for value in stream.state.values())
        assert is_lent(stream._current().values()) == (name in IN_PLACE)
        stream.reset()


@pytest.mark.parametrize("name", MODELS)
def test_callers_that_start_at_other_times(name):
    session, pairs, first, frames, expected, _ = open_case(name)
    pool, starts = StreamPool(session, pairs, initial=first), (0, 3, 17)
    callers = [pool.open() for _ in starts]
    for now in range(STEPS):
        steps = [now - start for start in starts if start <= now]
        actual = pool.step(callers[: len(steps)], {"x": frames[steps]})["y"]
        assert_close(list(actual), [expected[step] for step in steps], 1e-4)
    assert is_lent(pool._states[callers[0]]) == (name in IN_PLACE)


@pytest.mark.parametrize("name", IN_PLACE)
def test_a_copy_and_a_saved_state_go_their_own_ways(name):
    session, pairs, first, frames, expected, _ = open_case(name)
    stream, restored = (Stream(session, pairs, initial=first) for _ in range(2))
    for x in frames[:20]:
        stream.step({"x": x})
    twin, saved = copy.copy(stream), stream.state
    for x in frames[:10]:
        stream.step({"x": -x})
    restored.state = saved
    for other in (twin, restored):
        assert_close([other.step({"x": x})["y"] for x in frames[20:]], expected[20:], 1e-4)


def failing_after_its_write():
    """Its last node fails for an x whose first value is large."""
    g, x = start()
    cache = g.input("cache", g.random(1, 30, WIDTH))
    new, _ = written(g, cache, x)
    mean = g.ReduceMean(new, axes=[0, 1], keepdims=0)
    index = g.Add(g.Abs(g.Gather(g.Reshape(x, [-1]), [0])), g.Mul(g.Gather(mean, [0]), 1e-3))
    return named(g, {"y": g.Gather(mean, g.Cast(index, to=7)), "cache_out": new}), g.feeds


def test_a_step_that_fails_takes_back_its_writes():
    model, feeds = failing_after_its_write()
    session = ort_recurrent.InferenceSession(model.SerializeToString(), options())
    pairs, first = {"cache_out": "cache"}, {"cache": feeds["cache"]}
    stream, pool = Stream(session, pairs, initial=first), StreamPool(session, pairs, initial=first)
    callers, good, bad = [pool.open(), pool.open()], feeds["x"], feeds["x"].copy()
    bad[0, 0, 0] = 1000
    for _ in range(6):
        stream.step({"x": good})
        pool.step(callers, {"x": np.stack([good, good])})
    assert is_lent(stream._current().values()) and is_lent(pool._states[callers[0]])

    def states():
        return [stream.state["cache"], *(pool.state(caller)["cache"] for caller in callers)]

    before = states()
    with pytest.raises(ORT_ERRORS):
        stream.step({"x": bad})
    with pytest.raises(ORT_ERRORS):
        pool.step(callers, {"x": np.stack([-good, bad])})
    assert_identical(states(), before)
