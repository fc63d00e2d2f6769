"""Look for cliffs between the shapes of workloads.csv, under `enable`."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import runtimes
from report import Figures, Table, on_threads, section, summary
from settings import Settings
from shapes import GATES, Shape

HIDDEN = (1, 4, 17, 56, 134, 257, 520)
STEPS_AND_BATCH = ((1, 1), (1, 7), (1, 64), (4, 2), (25, 3), (10, 100), (300, 1))


def speedup(
    shape: Shape, feeds: runtimes.Feeds, threads: int, effort: float, **form: bool
) -> float:
    model, feeds = shape.model(**form), shape.feeds | feeds
    calls = runtimes.stock(model, feeds, threads), runtimes.enabled(model, feeds, threads)
    return runtimes.quick_speedup(*calls, threads, effort)


def grid(threads: int, settings: Settings) -> Table:
    title = f"The least speed-up of LSTM, GRU and RNN, with I = H, {on_threads(threads)}"
    table = Table(title, "H", *(f"T={steps} N={batch}" for steps, batch in STEPS_AND_BATCH))
    ratios = []
    for hidden in (size for size in HIDDEN if settings.wants(f"H={size}")):
        cells = []
        for steps, batch in STEPS_AND_BATCH:
            shapes = [Shape(op, steps, batch, hidden, hidden) for op in GATES]
            found = [speedup(shape, {}, threads, settings.effort) for shape in shapes]
            ratios += found
            cells.append(f"{min(found):.2f}")
        table.add(hidden, *cells)
    if ratios:
        table.note(f"All {len(ratios)}: {summary(ratios)}.")
    return table


def special_cases() -> Iterator[tuple[str, partial[float]]]:
    for steps, batch in ((1, 1), (3, 2), (100, 1), (20, 16)):
        for shape in (Shape("LSTM", steps, batch, 256, 256), Shape("GRU", steps, batch, 40, 40)):
            measure = partial(speedup, shape, shape.weights, constant_weights=False)
            yield f"{shape}, run-time weights", measure
    shape = Shape("LSTM", 100, 16, 128, 128, 2)
    lengths = {"lengths": np.array([100, *[10] * 15], np.int32)}
    yield f"{shape}, one long row", partial(speedup, shape, lengths, lengths=True)
    for shape in (
        Shape("LSTM", 200, 1, 1024, 64),
        Shape("GRU", 200, 2, 2048, 16),
        Shape("GRU", 200, 1, 2048, 16),
        Shape("LSTM", 300, 1, 1024, 4),
        Shape("LSTM", 20, 16, 1024, 20),
        Shape("LSTM", 200, 1, 8, 256),
    ):
        yield str(shape), partial(speedup, shape, {})


def run(settings: Settings) -> Figures:
    tables = [grid(threads, settings) for threads in settings.threads]
    others = Table("The speed-up in other cases", "case", *map(on_threads, settings.threads))
    for name, measure in special_cases():
        if settings.wants(name):
            others.add(name, *(f"{measure(n, settings.effort):.2f}" for n in settings.threads))
    return {"grid": section("grid", [*tables, others])}
