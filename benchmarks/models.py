"""Whole pretrained models, beside stock ORT, OpenVINO and MNN, and beside their floors."""

from pathlib import Path

import chart
import limit
import peers
import runtimes
from floor import floor_seconds
from frames import load_clip
from ort_recurrent.base.interrupts import reraise_interrupt
from report import Figures, Table, headline, micros, on_threads, processor, section, summary
from runtimes import Call, Runner, over_fastest, over_stock
from settings import Settings
from static_copy import static_copy

TOLERANCE = 2e-3
PEER_TOLERANCE = 1e-2  # rounding grows over many frames, and must not cost a peer its place
FRAMES_COMPARED = 100
CHART = "docs/models.svg"


class Contest:
    """One model on some threads. No runtime is timed until it has given stock ORT's answers."""

    def __init__(self, folder: Path, threads: int, settings: Settings) -> None:
        self.name, self.threads, self.settings = folder.name, threads, settings
        self.model, self.feeds = runtimes.load_case(folder)
        session = runtimes.stock_session(self.model, threads)
        self.clip = load_clip(folder, self.feeds, session)
        self.stock = self._call(runtimes.running(session))
        self.expected = [self.stock() for _ in range(FRAMES_COMPARED if self.clip else 1)]

    def static_model(self) -> Path:
        return static_copy(self.model, self.feeds, self.settings.cache)

    def times(self, peer_names: list[str]) -> dict[str, float]:
        """A peer that fails, or gives other answers, is left out."""
        calls = {"ORT": self.stock, "ours": self._ours()}
        for peer in peer_names:
            if call := self._best_setup(peer):
                calls[peer] = call
        return runtimes.medians(calls, self.threads, 0.25 * self.settings.effort)

    def _call(self, run: Runner) -> Call:
        feeds = self.feeds
        return self.clip.by_hand(run) if self.clip else lambda: run(feeds)

    def _is_right(self, call: Call, tolerance: float) -> bool:
        return all(runtimes.agree(call(), expected, tolerance) for expected in self.expected)

    def _ours(self) -> Call:
        session, clip = runtimes.our_session(self.model, self.threads), self.clip
        call = clip.streamed(session) if clip else self._call(runtimes.running(session))
        if not self._is_right((lambda: clip.in_order(call())) if clip else call, TOLERANCE):
            raise AssertionError(f"{self.name}: our answers are not stock ORT's")
        return call

    def _best_setup(self, peer: str) -> Call | None:
        calls = {}
        setups = peers.setups(peer, self.static_model(), self.feeds, self.threads)
        for index, set_up in enumerate(setups):
            try:
                with peers.silenced():
                    call = self._call(set_up())
                    if self._is_right(call, PEER_TOLERANCE):
                        calls[str(index)] = call
            except peers.REFUSALS as error:
                reraise_interrupt(error)
                continue
        if len(calls) < 2:
            return next(iter(calls.values()), None)
        times = runtimes.medians(calls, self.threads, 0.04 * self.settings.effort, rounds=1)
        return calls[min(times, key=times.get)]


def measure(
    threads: int, peer_names: list[str], settings: Settings
) -> tuple[Table, dict[str, dict[str, float]]]:
    machine = limit.measure_machine() if settings.peers and threads == 1 else None
    names = ["ORT", *peer_names, "ours"]
    columns = [*names, "floor"] if machine else names
    ratios = {"over stock": over_stock} | ({"over the fastest": over_fastest} if peer_names else {})
    table = Table(f"Microseconds {on_threads(threads)}", "model", "call", *columns, *ratios)
    results = {}
    for folder in settings.folders("models/*"):
        contest = Contest(folder, threads, settings)
        times = results[folder.name] = contest.times(peer_names)
        cells = [micros(times[name]) if name in times else "fails" for name in names]
        if machine:
            floor = floor_seconds(contest.static_model(), contest.feeds, machine)
            cells.append(micros(floor) if floor else "")
        cells += [f"{ratio(times):.2f}" for ratio in ratios.values()]
        table.add(folder.name, "frame" if contest.clip else "sequence", *cells)
    for label, ratio in ratios.items() if results else ():
        table.note(f"{label.capitalize()}: {summary([ratio(t) for t in results.values()])}.")
    if machine:
        table.note(f"The floor is from {machine}.")
    return table, results


def run(settings: Settings) -> Figures:
    if not settings.folders("models/*"):
        return {}
    peer_names = peers.installed(settings, "OpenVINO", "MNN")
    tables, results = {}, {}
    for threads in settings.threads:
        tables[threads], results[threads] = measure(threads, peer_names, settings)
    figures = {"models": section("models", tables.values(), peer_names)}
    if 1 in results:
        rows = results[1].values()
        figures["headline-models"] = headline([over_stock(times) for times in rows])
        if peer_names:
            figures["headline-peers"] = headline([over_fastest(times) for times in rows])
        if settings.pages:
            chart.draw(
                {f"Float32 on one thread of {processor()}": results[1]}, settings.pages / CHART
            )
            figures["chart"] = f"\n\n![Each runtime's speed on pretrained models]({CHART})\n\n"
    return figures
