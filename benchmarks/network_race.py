"""Times one generated network against stock ORT, at fixed sizes and at a new size in every call."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

import numpy as np
import onnxruntime as ort

import runtimes
from networks.network import Network, Size, size_text
from ort_recurrent.base.interrupts import reraise_interrupt
from runtimes import Feeds, over_stock

TOLERANCE = 2e-3
# A speed-up below these is measured again, and the second figure counts.
LEAST_AT_A_FIXED_SIZE, LEAST_AT_NEW_SIZES = 0.95, 0.9
WARMING_CALLS = 3

Sessions = dict[str, ort.InferenceSession]
Times = dict[str, float]  # seconds, for "ORT" and for "ours"


@dataclass
class Result:
    """What was measured of one network. If ``fault`` says what went wrong, there are no times."""

    seed: int
    family: str
    description: str
    fixed: dict[str, Times] = field(default_factory=dict)  # of a call, by size
    new: Times = field(default_factory=dict)  # of all the calls at new sizes
    fault: str = ""

    @property
    def fixed_speedups(self) -> dict[str, float]:
        return {size: over_stock(times) for size, times in self.fixed.items()}

    @property
    def new_speedup(self) -> float:
        return over_stock(self.new)

    @property
    def margin(self) -> float:
        """The least of its speed-ups, each as a multiple of its bound."""
        least = min(self.fixed_speedups.values())
        return min(least / LEAST_AT_A_FIXED_SIZE, self.new_speedup / LEAST_AT_NEW_SIZES)


def open_sessions(network: Network, threads: int) -> Sessions:
    return {
        "ORT": runtimes.stock_session(network.model, threads),
        "ours": runtimes.our_session(network.model, threads),
    }


def check_outputs(ours: Sequence[np.ndarray], stock: Sequence[np.ndarray], size: Size) -> None:
    """Raise AssertionError unless each output is close to stock's, for its largest value."""
    for output, expected in zip(ours, stock, strict=True):
        # The probabilities of a wide Softmax are all below any absolute tolerance.
        largest = np.abs(expected).max()
        if not runtimes.agree([output / largest], [expected / largest], TOLERANCE):
            raise AssertionError(f"other answers at {size_text(size)}")


def _at_fixed_size(
    network: Network, sessions: Sessions, size: Size, threads: int, seconds: float, rounds: int
) -> Times:
    feeds = network.feeds(size)
    calls = {name: runtimes.calling(session, feeds) for name, session in sessions.items()}
    check_outputs(calls["ours"](), calls["ORT"](), size)
    return runtimes.medians(calls, threads, seconds, rounds)


def _run_once_each(
    session: ort.InferenceSession, warming: Feeds, inputs: Sequence[Feeds]
) -> tuple[float, list[list[np.ndarray]]]:
    """Return the seconds that the calls on ``inputs`` take in all, and their outputs."""
    run, seconds, outputs = runtimes.running(session), 0.0, []
    for _ in range(WARMING_CALLS):
        run(warming)
    for feeds in inputs:
        start = time.perf_counter()
        results = run(feeds)
        seconds += time.perf_counter() - start
        # Keeping ORT's own arrays would make its arena grow.
        outputs.append([each.copy() for each in results])
        del results
    return seconds, outputs


def _at_new_sizes(network: Network, unused: Sessions, threads: int) -> Times:
    warming = network.feeds(network.usual_size)
    inputs = [network.feeds(size) for size in network.new_sizes]
    times, outputs = {}, {}
    for name, session in unused.items():
        time.sleep(runtimes.pause_for(threads))
        times[name], outputs[name] = _run_once_each(session, warming, inputs)
    for compared in zip(outputs["ours"], outputs["ORT"], network.new_sizes, strict=True):
        check_outputs(*compared)
    return times


def _measure(network: Network, threads: int, effort: float) -> tuple[dict[str, Times], Times]:
    sessions = open_sessions(network, threads)
    new, fixed = _at_new_sizes(network, sessions, threads), {}
    # With one turn, a hiccup in stock's could hide a loss. On more threads each turn has a pause.
    first_rounds = 3 if threads == 1 else 2
    for size in network.fixed_sizes:
        times = _at_fixed_size(network, sessions, size, threads, 0.008 * effort, first_rounds)
        if over_stock(times) < LEAST_AT_A_FIXED_SIZE:
            fresh, rounds = open_sessions(network, threads), 3 if times["ours"] > 0.01 else 7
            times = _at_fixed_size(network, fresh, size, threads, 0.08 * effort, rounds)
        fixed[size_text(size)] = times
    if over_stock(new) < LEAST_AT_NEW_SIZES:
        again = [_at_new_sizes(network, open_sessions(network, threads), threads) for _ in range(3)]
        new = {name: median(times[name] for times in again) for name in new}
    return fixed, new


def race(network: Network, threads: int, effort: float = 1.0) -> Result:
    """Measure a network. A wrong answer or a failure is a result too."""
    result = Result(network.seed, network.family, network.description)
    try:
        result.fixed, result.new = _measure(network, threads, effort)
    except (AssertionError, *runtimes.ORT_ERRORS) as error:
        reraise_interrupt(error)
        result.fault = " ".join(str(error).split())
    return result
