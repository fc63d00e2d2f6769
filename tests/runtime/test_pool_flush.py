"""The callers of a pool over a model with look-ahead start and end when they like."""

import numpy as np
import pytest

import causal_layers as causal
import ort_recurrent
from cache_models import named
from helpers import assert_close, options, stock
from ort_recurrent import StreamPool, make_streamable
from streamed_layers import Layers

LAYERS = {
    "a GRU": lambda g, x: g.gru(g.conv(x, 5, pads=[1, 3])),
    "a stride": lambda g, x: g.conv(g.conv(x, 4, strides=[2], pads=[1, 1]), 3, pads=[1, 1]),
    "attention": lambda g, x: causal.attention(g, x, behind=None, ahead=3),
    "a side input": lambda g, x: g.Mul(g.conv(x, 5, pads=[2, 2]), g.input("gain", g.random(1))),
}


def pool_over(layers):
    g = Layers()
    model = named(g, {"y": layers(g, g.signal())})
    streamable = make_streamable(model).SerializeToString()
    return StreamPool(ort_recurrent.InferenceSession(streamable, options())), stock(model), g.feeds


@pytest.mark.parametrize("name", LAYERS)
def test_each_caller_gets_its_whole_sequence(name):
    (pool, whole, feeds), rng = pool_over(LAYERS[name]), np.random.default_rng(0)
    callers = [pool.open() for _ in range(4)]
    given, got, finished = {c: [] for c in callers}, {c: [] for c in callers}, 0

    def sides(chosen):
        return {"gain": np.float32([[c + 1] for c in chosen])} if "gain" in feeds else {}

    for _ in range(150):
        chosen = [c for c in callers if rng.random() < 0.8]
        x = rng.normal(size=(len(chosen), 1, 4, rng.choice([0, 2, 2, 2, 2, 2, 4]))).astype("f")
        rows = pool.step(chosen, {"x": x} | sides(chosen))["y"]
        for caller, chunk, row in zip(chosen, x, rows, strict=True):
            given[caller].append(chunk), got[caller].append(row)
        ending = [c for c in chosen if rng.random() < 0.1 and any(x.size for x in given[c])]
        for caller, row in zip(ending, pool.flush(ending).get("y", []), strict=True):
            side = {name: value[0] for name, value in sides([caller]).items()}
            expected = whole.run(None, {"x": np.concatenate(given[caller], 2)} | side)
            assert_close([np.concatenate([*got[caller], row], 2)], expected)
            given[caller], got[caller], finished = [], [], finished + 1
    assert finished > 10


def test_a_caller_that_has_not_stepped_holds_nothing_back():
    pool, _, feeds = pool_over(LAYERS["a GRU"])
    busy, idle = pool.open(), pool.open()
    assert pool.flush([busy, idle]) == {}
    pool.step([busy], {"x": feeds["x"][None]})
    with pytest.raises(ValueError, match="named twice"):
        pool.flush([busy, busy])
    assert [row.shape for row in pool.flush([idle, busy])["y"]] == [(2, 4, 0), (2, 4, 3)]


def test_a_model_with_no_look_ahead_is_only_reset():
    pool, _, feeds = pool_over(Layers.gru)
    caller = pool.open()
    pool.step([caller], {"x": feeds["x"][None]})
    assert pool.flush([caller]) == {}
    assert not any(value.any() for value in pool.state(caller).values())
