"""`Stream.undo` takes back the last step, whichever way that ran."""

import copy

import numpy as np
import pytest

import cache_models
import ort_recurrent
from helpers import assert_close, assert_identical, options, stock
from node_cases import ORT_ERRORS
from ort_recurrent import Stream, make_streamable
from ort_recurrent.runtime.streams import caches
from streamed_layers import Layers


def streamable(layers):
    g = Layers()
    return make_streamable(g.model(layers(g, g.signal(2)))), g.feeds


MODELS = {
    "a GRU": lambda: streamable(Layers.gru),
    "a look-ahead": lambda: streamable(lambda g, x: g.gru(g.conv(x, 3, pads=[1, 1]))),
    "a cache that grows": cache_models.growing,
    "a cache that slides": lambda: cache_models.growing(window=17),
    "a buffer": lambda: cache_models.written_at_a_position(length=400),
}


def session_of(model):
    return ort_recurrent.InferenceSession(model.SerializeToString(), options())


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", MODELS)
def test_a_stream_goes_on_as_if_the_step_had_not_been(name, seed, monkeypatch):
    monkeypatch.setattr(caches, "LEAST_LENT_BYTES", 1024)
    monkeypatch.setattr(caches, "LEAST_CACHE_BYTES", 256)
    (model, feeds), rng = MODELS[name](), np.random.default_rng(seed)
    session = session_of(model)
    stream, twin = Stream(session), Stream(session)
    has_any_length, is_late = name != "a buffer", name == "a look-ahead"

    def frames(*count):
        shape = list(feeds["x"].shape)
        if has_any_length and rng.random() < 0.15 * seed:
            shape[1 if "cache" in name else 2] = rng.integers(1, 4)
        return {"x": rng.normal(size=(*count, *shape)).astype("f")}

    for _ in range(80):
        choice = rng.random()
        if choice < 0.5:
            before = stream.state
            if choice < 0.4 or is_late:
                stream.step(frames())
            else:
                stream.run(frames(rng.integers(0, 4)))
            stream.undo()
            assert_identical(list(stream.state.values()), list(before.values()))
        elif choice < 0.55:
            assert_close(list(stream.flush().values()), list(twin.flush().values()))
        else:
            given = frames()
            assert_close(list(stream.step(given).values()), list(twin.step(given).values()))


@pytest.mark.parametrize("steps", [1, 2, 6])
@pytest.mark.parametrize("between", ["undo", "reset", "rows", "state", "flush", "failure", "copy"])
def test_only_the_last_step_can_be_taken_back(between, steps):
    model, feeds = MODELS["a GRU"]()
    stream = Stream(session_of(model))
    for _ in range(steps):
        stream.step(feeds)
    if between == "failure":
        with pytest.raises((ValueError, *ORT_ERRORS)):
            stream.step({"x": feeds["x"][:, :3]})
    elif between == "state":
        stream.state = stream.state
    elif between == "rows":
        stream.reset([0])
    elif between == "copy":
        stream = copy.copy(stream)
    else:
        getattr(stream, between)()
    with pytest.raises(ValueError, match="no step to take back"):
        stream.undo()


def test_a_first_step_that_was_taken_back_has_not_fixed_the_batch():
    model, feeds = cache_models.growing()
    stream = Stream(stock(model))
    stream.step({"x": feeds["x"]})
    stream.undo()
    assert len(stream.step({"x": np.repeat(feeds["x"], 3, 0)})["y"]) == 3
