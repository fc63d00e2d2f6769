"""Callers stay in a pool's buffers between steps, and never see each other's state."""

import gc
import weakref

import numpy as np
import onnx
import pytest

import ort_recurrent
from helpers import assert_identical, serialized, stock
from ort_recurrent.runtime.streams.model import copies_of

MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
step (float[1, N] x, float[1, 4] a, float[1] n) => (float[1, 4] y, float[1, 4] s, float[1] m) {
    loud = ReduceMax <axes = [1]> (x)
    mixed = Add(a, loud)
    s = Tanh(mixed)
    one = Constant <value_float = 1.0> ()
    m = Add(n, one)
    late = Mul(a, m)
    y = Sub(s, late)
}
"""
STATE = {"s": "a", "m": "n"}
SESSIONS = [lambda model: ort_recurrent.InferenceSession(serialized(model)), stock]


@pytest.mark.parametrize("open_session", SESSIONS)
@pytest.mark.parametrize("seed", range(4))
def test_callers_come_and_go_in_any_order(open_session, seed):
    rng, session = np.random.default_rng(seed), open_session(onnx.parser.parse_model(MODEL))
    pool, streams, chosen, width = ort_recurrent.StreamPool(session, STATE), {}, [], 3
    for _ in range(400):
        event = rng.integers(12)
        if event == 0 or len(streams) < 6:
            streams[pool.open()] = ort_recurrent.Stream(session, STATE)
        elif event == 1:
            pool.close(caller := rng.choice(list(streams)))
            del streams[caller]
        elif event == 2:
            pool.reset(caller := rng.choice(list(streams)))
            streams[caller].reset()
        elif event == 3:
            chosen = chosen[:-1]
        elif event == 4 and seed % 2:
            width = rng.integers(1, 8)  # more forms than a pool keeps buffers for
        elif event < 8:
            chosen = list(rng.permutation(list(streams))[: rng.integers(1, 10)])
        if not (chosen := [int(caller) for caller in chosen if caller in streams]):
            continue
        x = rng.normal(size=(len(chosen), 1, width)).astype(np.float32)
        alone = [streams[c].step({"x": row})["y"] for c, row in zip(chosen, x, strict=True)]
        np.testing.assert_allclose(pool.step(chosen, {"x": x})["y"], alone, 1e-5, 1e-6)
    for caller, stream in streams.items():
        for name, value in stream.state.items():
            np.testing.assert_allclose(pool.state(caller)[name], value, 1e-5, 1e-6)


def test_an_idle_caller_does_not_keep_old_buffers_alive():
    pool = ort_recurrent.StreamPool(SESSIONS[0](onnx.parser.parse_model(MODEL)), STATE)
    idle, other = pool.open(), pool.open()
    for _ in range(3):
        pool.step([idle, other], {"x": np.ones((2, 1, 1), np.float32)})
    before, buffer = pool.state(idle), weakref.ref(pool._states[idle][0].base)
    for width in np.repeat(range(2, 9), 80):
        pool.step([other], {"x": np.ones((1, 1, width), np.float32)})
    gc.collect()
    assert buffer() is None
    assert_identical(list(pool.state(idle).values()), list(before.values()))


def test_a_step_in_the_middle_of_reading_a_state_leaves_that_whole(monkeypatch):
    pool = ort_recurrent.StreamPool(SESSIONS[0](onnx.parser.parse_model(MODEL)), STATE)
    reader, other, x = pool.open(), pool.open(), np.ones((1, 1, 1), np.float32)
    for caller, steps in (other, 9), (reader, 3):
        for _ in range(steps):
            pool.step([caller], {"x": x})

    def interrupted(arrays):  # as by a signal handler
        for _ in range(2):
            pool.step([other], {"x": x})
        return copies_of(arrays)

    monkeypatch.setattr("ort_recurrent.runtime.streams.pool.copies_of", interrupted)
    assert pool.state(reader)["n"] == 3
