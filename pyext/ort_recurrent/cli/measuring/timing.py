"""Time several ways to do one job. They take turns, so that a busy machine slows all alike."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnxruntime as ort

from ort_recurrent.base.state_metadata import for_user
from ort_recurrent.runtime.streams.model import Arrays
from ort_recurrent.runtime.streams.pool import StreamPool
from ort_recurrent.runtime.streams.stream import Stream

Call = Callable[[], Arrays]


@dataclass(frozen=True)
class Timing:
    """The time that one call takes, in seconds."""

    median: float
    p99: float


def time_in_turns(
    contenders: Mapping[str, Callable[[], object]],
    *,
    seconds: float = 0.3,
    rounds: int = 9,
    pause: float = 0.0,
) -> dict[str, Timing]:
    """Time each contender for about ``seconds`` in all, over ``rounds`` turns.

    The median is that of the turns' medians. Thread pools spin for a while after their work, so
    with more than one thread each turn should wait ``pause`` for the last one's to stop.
    """
    turns: dict[str, list[list[float]]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            if pause:
                time.sleep(pause)
            _time_calls(call, seconds / rounds / 4, 1)  # warms the CPU's caches again
            turns[name].append(_time_calls(call, seconds / rounds, 2))
    return {
        name: Timing(
            float(np.median([np.median(turn) for turn in own])),
            float(np.percentile(np.concatenate(own), 99)),
        )
        for name, own in turns.items()
    }


def _time_calls(call: Callable[[], object], seconds: float, fewest: int) -> list[float]:
    clock = time.perf_counter
    marks = [clock()]
    while marks[-1] - marks[0] < seconds or len(marks) <= fewest:
        call()
        marks.append(clock())
    return list(np.diff(marks))


def _rows(frames: Sequence[Arrays], state: Arrays, count: int) -> Arrays:
    """Return the inputs that are not state, with a first axis of ``count`` of the frames."""
    chosen = list(itertools.islice(itertools.cycle(frames), count))
    names = [name for name in frames[0] if name not in state]
    return {name: np.stack([frame[name] for frame in chosen]) for name in names}


def pool_call(
    session: ort.InferenceSession, frames: Sequence[Arrays], pairs: Mapping[str, str], count: int
) -> Call:
    state = {name: frames[0][name] for name in pairs}
    pool = StreamPool(session, for_user(pairs), initial=state)
    callers, inputs = [pool.open() for _ in range(count)], _rows(frames, state, count)
    return lambda: pool.step(callers, inputs)


def clip_call(
    session: ort.InferenceSession, frames: Sequence[Arrays], pairs: Mapping[str, str], count: int
) -> Call:
    state = {name: frames[0][name] for name in pairs}
    stream, inputs = Stream(session, for_user(pairs), initial=state), _rows(frames, state, count)
    return lambda: stream.run(inputs)
