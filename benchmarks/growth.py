"""How a layer's time and scratch memory grow with the length and the batch, and with subnormals."""

import dataclasses

import runtimes
from from_tests import resident_bytes
from memory import held_bytes, in_new_process
from report import Figures, Table, section
from settings import Settings
from shapes import Shape

SHAPES = Shape("LSTM", 1000, 2, 64, 64), Shape("GRU", 100, 8, 256, 256, 2)


def scratch_bytes(shape: Shape) -> int:
    """Return how much a first call adds to the process, when its outputs are only the states."""
    model = shape.model()
    model.graph.node[0].output[0] = ""
    del model.graph.output[0]
    call = runtimes.enabled(model, shape.feeds, 1)
    before = held_bytes()
    call()
    return resident_bytes() - before


def run(settings: Settings) -> Figures:
    columns = "10 T: time", "10 N: time", "subnormal: time", "scratch KiB", "10 T: scratch KiB"
    table = Table("Times as multiples of the shape's own, on one thread", "shape", *columns)
    for shape in filter(settings.wants, SHAPES):
        longer = dataclasses.replace(shape, steps=10 * shape.steps)
        wider = dataclasses.replace(shape, batch=10 * shape.batch)
        subnormal = dataclasses.replace(shape)
        for array in subnormal.weights.values():
            array *= 1e-38
        cases = {"own": shape, "longer": longer, "wider": wider, "subnormal": subnormal}
        calls = {name: runtimes.enabled(c.model(), c.feeds, 1) for name, c in cases.items()}
        own, *others = runtimes.medians(calls, 1, 0.1 * settings.effort, rounds=3).values()
        scratch = [in_new_process(scratch_bytes, case) // 1024 for case in (shape, longer)]
        table.add(shape, *(f"{time / own:.2f}" for time in others), *scratch)
    return {"growth": section("growth", [table])}
