"""The single layers of workloads.csv under `enable`, beside the peers and the hardware's limit."""

from functools import partial

import chart
import limit
import peers
import runtimes
from from_tests import oracle
from report import Figures, Table, headline, micros, on_threads, section, summary
from settings import Settings
from shapes import Shape, workloads

CHART = "speed.svg"


def error_ratio(shape: Shape, calls: dict[str, runtimes.Call]) -> float:
    """Return our largest error against float64, over stock ORT's."""
    exact = oracle.run(shape.op, shape.feeds | shape.weights, shape.attributes)
    ours, theirs = (
        max(abs(a - b).max() for a, b in zip(calls[name](), exact, strict=True))
        for name in ("ours", "ORT")
    )
    return float(ours / theirs)


def contenders(shape: Shape, threads: int, peer_names: list[str]) -> dict[str, runtimes.Call]:
    model = shape.model()
    calls = {"ORT": runtimes.stock(model, shape.feeds, threads)}
    if "OpenVINO" in peer_names:
        calls["OpenVINO"] = partial(peers.openvino(model, shape.feeds, threads), shape.feeds)
    if "PyTorch" in peer_names:
        calls["PyTorch"] = peers.pytorch(shape, threads)
    return calls | {"ours": runtimes.enabled(model, shape.feeds, threads)}


def measure(
    shapes: list[Shape], threads: int, peer_names: list[str], settings: Settings
) -> tuple[Table, dict[str, dict[str, float]]]:
    machine = limit.measure_machine() if settings.peers and threads == 1 else None
    columns = ["ORT", *peer_names, "ours", "over the fastest"]
    if machine:
        columns += ["of the limit", "error / ORT's"]
    table = Table(f"Microseconds {on_threads(threads)}", "shape", *columns)
    results, shares = {}, []
    for shape in shapes:
        calls = contenders(shape, threads, peer_names)
        times = results[str(shape)] = runtimes.race(calls, threads, 0.15 * settings.effort)
        cells = [*map(micros, times.values()), f"{runtimes.over_fastest(times):.2f}"]
        if machine:
            empty = runtimes.medians({"call": limit.empty_call(shape)}, 1, 0.03)["call"]
            shares.append((empty + machine.seconds(shape)) / times["ours"])
            cells += [f"{shares[-1]:.0%}", f"{error_ratio(shape, calls):.2f}"]
        table.add(shape, *cells)
    table.note(f"Over stock: {summary([runtimes.over_stock(t) for t in results.values()])}.")
    if peer_names:
        ratios = [runtimes.over_fastest(times) for times in results.values()]
        table.note(f"Over the fastest: {summary(ratios)}.")
    if machine:
        table.note(f"Share of the limit: {summary(shares)}. The limit is from {machine}.")
    return table, results


def run(settings: Settings) -> Figures:
    shapes = [shape for shape in workloads() if settings.wants(shape)]
    if not shapes:
        return {}
    peer_names = peers.installed(settings, "OpenVINO", "PyTorch")
    parts, panels = [], {}
    for threads in settings.threads:
        table, results = measure(shapes, threads, peer_names, settings)
        parts.append(table)
        panels[on_threads(threads).capitalize()] = results
    if settings.pages:
        chart.draw(panels, settings.pages / "docs" / CHART)
        parts.append(f"![Each runtime's speed on single layers]({CHART})")
    ratios = [[runtimes.over_stock(times) for times in rows.values()] for rows in panels.values()]
    return {"layers": section("layers", parts, peer_names), "headline-layers": headline(*ratios)}
