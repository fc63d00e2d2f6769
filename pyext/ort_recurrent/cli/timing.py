"""Timing several ways to do one job, in turns, so that a machine's moods affect all alike."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Timing:
    """Seconds for one call."""

    median: float
    p99: float


def time_in_turns(
    contenders: Mapping[str, Callable[[], object]],
    *,
    seconds: float = 0.3,
    rounds: int = 9,
    pause: float = 0.0,
) -> dict[str, Timing]:
    """Give each contender about ``seconds`` in all, over ``rounds`` turns.

    The median is that of the turns' medians. Thread pools spin for a while after their work, so
    with more than one thread each turn should wait ``pause`` for the last one's to stop.
    """
    turns: dict[str, list[list[float]]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            if pause:
                time.sleep(pause)
            _time_calls(call, seconds / rounds / 4, 1)  # takes back the caches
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
