"""What `Stream.step` costs beyond ORT's bare call of the same session, and what a reset costs."""

from functools import partial

import numpy as np
import onnxruntime as ort

import ort_recurrent
import runtimes
from frames import Clip, load_clip
from report import Figures, Table, micros, section
from settings import Settings
from shapes import Shape


def measure(session: ort.InferenceSession, clip: Clip, seconds: float) -> tuple[float, float]:
    """Return the seconds of the bare call and of the step."""
    feeds = {name: np.array(value) for name, value in (clip.frames[0] | clip.zero_state).items()}
    expected = session.run(None, feeds)
    results = [np.empty_like(array) for array in expected]
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    for name, array in zip(clip.outputs, results, strict=True):
        binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    bare = partial(session.run_with_iobinding, binding)
    step = partial(clip.stream(session).step, clip.frames[0])

    bare()
    if not runtimes.agree([*results, *clip.in_order(step())], [*expected, *expected], 1e-5):
        raise AssertionError("the bound call, the step and a plain run do not agree")
    times = runtimes.medians({"bare": bare, "step": step}, 1, seconds, rounds=25)
    return times["bare"], times["step"]


def measure_restarts(session: ort.InferenceSession, clip: Clip, seconds: float) -> list[float]:
    """Return the seconds of a call by hand, and what each way to start again adds to a step."""
    stream, frame = clip.stream(session), clip.frames[0]
    pool = ort_recurrent.StreamPool(session, clip.pairs, initial=clip.zero_state)
    callers = [pool.open()]
    row = {name: value[None] if value.ndim else value for name, value in frame.items()}

    def new_caller() -> None:
        pool.close(callers.pop())
        callers.append(pool.open())

    calls = {
        "by hand": clip.by_hand(runtimes.running(session)),
        "step": lambda: stream.step(frame),
        "reset": lambda: (stream.reset(), stream.step(frame)),
        "pool": lambda: pool.step(callers, row),
        "pool reset": lambda: (pool.reset(callers), pool.step(callers, row)),
        "new caller": lambda: (new_caller(), pool.step(callers, row)),
    }
    times = runtimes.medians(calls, 1, seconds, rounds=25)
    in_pool = [times[way] - times["pool"] for way in ("pool reset", "new caller")]
    return [times["by hand"], times["reset"] - times["step"], *in_pool]


def run(settings: Settings) -> Figures:
    table = Table(
        "Microseconds on one thread", "model", "bound call", "`Stream.step`", "difference"
    )

    restarts = Table(
        "Microseconds that starting again adds to the next step, beside a call by hand",
        *("model", "call by hand", "`Stream.reset`", "`StreamPool.reset`", "`close` and `open`"),
    )

    def add(name: object, session: ort.InferenceSession, clip: Clip) -> None:
        bare, step = measure(session, clip, 0.25 * settings.effort)
        table.add(name, *map(micros, (bare, step, step - bare)))
        restarts.add(name, *map(micros, measure_restarts(session, clip, 0.25 * settings.effort)))

    # So small that noise in its own time does not hide the difference.
    tiny = Shape("LSTM", 1, 1, 16, 16)
    state = {name: np.zeros_like(tiny.feeds[name]) for name in ("initial_h", "initial_c")}
    positions = {"initial_h": 1, "initial_c": 2}
    clip = Clip([{"X": tiny.feeds["X"]}], state, ["Y", "Y_h", "Y_c"], positions)
    add(tiny, runtimes.our_session(tiny.model(), 1), clip)
    for folder in settings.folders("models/*"):
        if (folder / "stream.npz").exists():
            model, feeds = runtimes.load_case(folder)
            session = runtimes.our_session(model, 1)
            add(folder.name, session, load_clip(folder, feeds, session))
    return {"step": section("step", [table, restarts])}
