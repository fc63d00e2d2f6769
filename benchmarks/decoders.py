"""The decoders and modern recurrences of tests/exports/ against stock ORT."""

import dataclasses
import os
from pathlib import Path

import ort_recurrent
import runtimes
from report import Figures, Table, micros, section, summary
from settings import CannotRun, Settings


def run(settings: Settings) -> Figures:
    if "FRESH_EXPORTS" not in os.environ:
        raise CannotRun("FRESH_EXPORTS must name the folder that tests/exports/ wrote to")
    exported = dataclasses.replace(settings, data=Path(os.environ["FRESH_EXPORTS"]))
    table = Table("Whole models, in µs on one thread", "model", "ORT", "ours", "speed-up", "stays")
    ratios = []
    for folder in exported.folders("decoders/*"):
        model, feeds = runtimes.load_case(folder)
        calls = {
            "ORT": runtimes.stock(model, feeds, 1),
            "ours": runtimes.rewritten(model, feeds, 1),
        }
        times = runtimes.race(calls, 1, 0.1 * settings.effort)
        ratios.append(runtimes.over_stock(times))
        stays = ", ".join(each.op for each in ort_recurrent.explain(model) if each.reason)
        table.add(folder.name, *map(micros, times.values()), f"{ratios[-1]:.2f}", stays)
    if not ratios:
        return {}
    table.note(f"Over stock: {summary(ratios)}.")
    return {"decoders": section("decoders", [table])}
