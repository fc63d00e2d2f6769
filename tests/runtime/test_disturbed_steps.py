"""Steps that meet a signal handler, a finalizer, a fork or a session with a `run` of its own."""

import contextlib
import copy
import gc
import itertools
import os
import signal
import sys
import threading
import weakref

import numpy as np
import onnxruntime as ort
import pytest

import ort_recurrent
from frame_models import frame_at, frame_model, random_frames
from helpers import assert_same, rewritten, stock
from ort_recurrent import Stream, StreamPool
from ort_recurrent.runtime.locks import process_lock
from ort_recurrent.runtime.streams import repeated
from state_models import draw, parsed, sampler

MODEL = frame_model(2)
FRAMES = random_frames(MODEL, 3)
FRAME = frame_at(FRAMES, 0)


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def raising(error):
    def handler(number, frame):
        raise error

    return handler


class Meanwhile:
    """An input that calls a function in the middle of the step that reads it, once."""

    def __init__(self, array, function):
        self._array, self._pending = array, [function]

    def __array__(self, dtype=None, copy=None):
        while self._pending:
            self._pending.pop()()
        return self._array


def stream_calls(session):
    stream = Stream(session)
    return lambda frames=FRAME: stream.step(frames), lambda: stream.state


def clip_calls(session):
    stream = Stream(session)
    return lambda frames=FRAMES: stream.run(frames), lambda: stream.state


def pool_calls(session):
    pool = StreamPool(session)
    callers = [pool.open() for _ in range(3)]

    def state():
        return {f"{k}/{c}": v for c in callers for k, v in pool.state(c).items()}

    return lambda frames=FRAMES: pool.step(callers, frames), state


@pytest.mark.parametrize("open_session", [stock, rewritten])
@pytest.mark.parametrize("calls", [stream_calls, clip_calls, pool_calls])
def test_a_step_is_whole_or_not_at_all_wherever_a_signal_lands(calls, open_session):
    session = open_session(MODEL)
    (step, state), (steady_step, steady_state) = calls(session), calls(session)
    step(), steady_step()
    is_armed, interrupted = False, 0
    errors = itertools.cycle([TimeoutError, ValueError, KeyError, RuntimeError, InterruptedError])

    def handler(number, frame):
        nonlocal raised
        if is_armed:
            raised = next(errors)()
            raise raised

    with handling(signal.SIGALRM, handler):
        for delay in np.geomspace(1e-6, 2e-3, 400):
            raised = caught = None
            try:
                is_armed = True
                signal.setitimer(signal.ITIMER_REAL, delay)
                step()
                is_armed = False
            except Exception as error:
                is_armed, caught = False, error
            signal.setitimer(signal.ITIMER_REAL, 0)
            assert caught is raised
            interrupted += caught is not None
            if caught is None:
                steady_step()
            assert_same(state(), steady_state())
    assert interrupted


@pytest.mark.parametrize("error", [TimeoutError, ValueError, KeyError, TypeError])
@pytest.mark.parametrize("steps", [0, 4])
@pytest.mark.parametrize("calls", [stream_calls, clip_calls, pool_calls])
def test_a_handler_gets_through_the_reading_of_an_input(calls, steps, error):
    step, state = calls(rewritten(MODEL))
    for _ in range(steps):
        step()
    frames, before = FRAME if calls is stream_calls else FRAMES, state()
    x = Meanwhile(frames["x"], lambda: signal.raise_signal(signal.SIGUSR1))
    with handling(signal.SIGUSR1, raising(error("limit"))), pytest.raises(error, match="limit"):
        step(frames | {"x": x})
    assert_same(state(), before)


@pytest.mark.parametrize("calls", [clip_calls, pool_calls])
def test_a_handler_gets_through_the_making_of_the_second_session(calls, monkeypatch):
    step, _ = calls(rewritten(MODEL))
    monkeypatch.setattr(repeated, "derived_session", lambda *_: signal.raise_signal(signal.SIGUSR1))
    with handling(signal.SIGUSR1, raising(TimeoutError)), pytest.raises(TimeoutError):
        step()


@pytest.mark.parametrize("open_session", [stock, rewritten])
@pytest.mark.parametrize("steps", [0, 3])
def test_a_pool_may_be_called_in_the_middle_of_its_own_step(steps, open_session):
    session = open_session(MODEL)
    pool, alone = StreamPool(session), Stream(session)
    closed, reset, kept, *others = (pool.open() for _ in range(6))
    for _ in range(steps):
        pool.step([closed, reset, kept], FRAMES)
        alone.step(frame_at(FRAMES, 2))
    inner = {}

    def finalizer():
        pool.close(closed)
        pool.reset(reset)
        pool.close(pool.open(pool.state(kept)))
        inner.update(pool.step(others, random_frames(MODEL, 3, seed=1)))
        with pytest.raises(RuntimeError, match=f"caller {kept} cannot step"):
            pool.step([kept], FRAME)

    outputs = pool.step([closed, reset, kept], FRAMES | {"x": Meanwhile(FRAMES["x"], finalizer)})
    np.testing.assert_array_equal(outputs["y"][2], alone.step(frame_at(FRAMES, 2))["y"])
    assert_same(pool.state(kept), alone.state)
    first = Stream(session).step(frame_at(random_frames(MODEL, 3, seed=1), 0))
    np.testing.assert_array_equal(inner["y"][0], first["y"])
    assert len(pool) == 5
    assert not any(value.any() for value in pool.state(reset).values())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_can_use_a_pool_that_a_thread_held_during_the_fork():
    pool = StreamPool(rewritten(MODEL))
    callers = [pool.open() for _ in range(3)]
    pool.step(callers, FRAMES)
    is_inside, may_go_on, results = threading.Event(), threading.Event(), {}
    x = Meanwhile(FRAMES["x"], lambda: (is_inside.set(), may_go_on.wait()))
    thread = threading.Thread(target=lambda: results.update(pool.step(callers, FRAMES | {"x": x})))
    thread.start()
    is_inside.wait()
    read, write = os.pipe()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os.write(write, pool.step(callers, FRAMES)["y"].tobytes())
        finally:
            os._exit(0)
    os.close(write)
    may_go_on.set()
    thread.join()
    with os.fdopen(read, "rb") as pipe:
        assert pipe.read() == results["y"].tobytes()
    os.waitpid(child, 0)


@pytest.mark.parametrize("base", [ort.InferenceSession, ort_recurrent.InferenceSession])
@pytest.mark.parametrize("rows", ["N", "M"], ids=["sized by name", "sized by trial"])
def test_a_subclass_sees_each_step_once(base, rows):
    class FromIntegers(base):
        count = 0

        def run(self, names, feeds, options=None):
            self.count += 1
            return super().run(names, feeds | {"x": np.float32(feeds["x"] / 8)}, options)

    model = sampler(rows, last="y = Neg(hn)")
    del model.graph.node[-2]  # the noise
    session, plain = FromIntegers(model.SerializeToString()), Stream(stock(model))
    stream, pool, x = Stream(session), StreamPool(session), draw(2, 4)
    caller = pool.open()
    expected = [plain.step({"x": x / 8})["y"] for _ in range(8)]
    stepped = [stream.step({"x": x.astype(np.float64)})["y"] for _ in range(5)]
    clip = stream.run({"x": np.stack([x] * 3)})["y"]
    np.testing.assert_allclose([*stepped, *clip], expected, atol=1e-5)
    pooled = [pool.step([caller], {"x": x[None]})["y"][0] for _ in range(4)]
    np.testing.assert_allclose(pooled, expected[:4], atol=1e-5)
    assert session.count == 12


def test_an_output_that_outgrows_its_buffer_logs_nothing(capfd):
    model = parsed("""g (float[3] x, float[3] h) => (int64[1, K] y, float[3] h_out) {
        y = NonZero(x)  h_out = Add(x, h) }""")
    stream = Stream(stock(model))
    for count in (2, 2, 2, 3, 3, 3, 1):
        assert stream.step({"x": np.float32(np.arange(3) < count)})["y"].shape == (1, count)
    assert capfd.readouterr().err == ""


def test_a_failed_step_does_not_reach_the_flush():
    model = parsed(
        """g (float[1, 1, T] x, float[1] gain) => (float[1, 1, T] y) {
            a = AveragePool <kernel_shape = [3], pads = [1, 1]> (x)  y = Mul(a, gain) }"""
    )
    stream = Stream(rewritten(ort_recurrent.make_streamable(model)))
    for gain in range(1, 7):
        stream.step({"x": draw(1, 1, 2), "gain": np.float32([gain])})
    expected = copy.copy(stream).flush()
    with pytest.raises(ValueError, match="'other'"):
        stream.step({"gain": np.float32([9]), "other": draw(1, 1, 2)})
    with pytest.raises(Exception, match="x"):
        stream.step({"gain": np.float32([9]), "x": draw(1, 2, 2)})
    assert_same(stream.flush(), expected)


def test_a_lock_whose_owner_is_collected_with_its_class_prints_no_error(monkeypatch):
    """That is what becomes of a global pool when Python exits."""
    gc.collect()
    errors = []
    monkeypatch.setattr(sys, "unraisablehook", errors.append)

    class Owner:
        def __init__(self):
            self.lock, self.cycle = process_lock(when_freed=self.forget), self

        def forget(self):
            pass

    gc.collect(0)  # so that the method is collected after the lock
    lock = weakref.ref(Owner().lock)
    del Owner
    gc.collect()
    assert lock() is None and not errors
