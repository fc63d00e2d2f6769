"""The time and memory of a start, each in a fresh process that has imported NumPy and ORT."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx

from from_tests import LARGE_MODELS, measure_start
from report import Figures, Table, section
from settings import Settings


def mebibytes(size: int) -> str:
    return f"{size / 2**20:.1f}"


def models(settings: Settings, folder: Path) -> Iterator[tuple[str, Path]]:
    for case in settings.folders("models/*"):
        yield case.name, case / "model.onnx"
    for make in LARGE_MODELS:
        if settings.wants(name := make.__name__.replace("_", " ")):
            onnx.save(make(), folder / "model.onnx")
            yield name, folder / "model.onnx"


def run(settings: Settings) -> Figures:
    rounds, times, sizes, imports = max(1, round(3 * settings.effort)), [], [], []
    with tempfile.TemporaryDirectory() as folder:
        for name, path in models(settings, Path(folder)):
            cache = Path(folder, name)
            first = measure_start("patch", path, cache)
            pairs = [
                [
                    measure_start(way, path, cache, 10 if index == 0 else 1)
                    for way in ("stock", "patch")
                ]
                for index in range(rounds)
            ]
            theirs, ours = (min(each["time"] for each in side) for side in zip(*pairs, strict=True))
            times.append([name, *(f"{1000 * time:,.0f}" for time in (theirs, first["time"], ours))])
            held = [side[kind] for kind in ("one", "all") for side in pairs[0]]
            sizes.append([name, *map(mebibytes, (path.stat().st_size, first["peak"], *held))])
            imports += [patched["import"] for _, patched in pairs]

    columns = "model", "ORT", "first start", "second start"
    time_table = Table("Milliseconds to import us, `patch()` and create a session", *columns)
    for row in times:
        time_table.add(*row)
    time_table.note(
        f"`import ort_recurrent` takes {1000 * max(imports, default=0):.1f} ms at most."
    )
    columns = (
        "model",
        "file",
        "first start's peak",
        "one, ORT",
        "one, ours",
        "ten, ORT",
        "ten, ours",
    )
    title = "MiB: the process's peak, and the anonymous memory that sessions add on a second start"
    size_table = Table(title, *columns)
    for row in sizes:
        size_table.add(*row)
    return {"starting": section("starting", [time_table, size_table])}
