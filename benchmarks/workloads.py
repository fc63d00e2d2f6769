"""Time the shapes of workloads.csv under `enable`, against stock ORT or against every peer."""

import argparse
import sys
from pathlib import Path

import limit
import ort_recurrent
import runtimes
from ort_recurrent.timing import time_in_turns
from runtimes import micros, print_header, print_row, summary
from shapes import Shape, workloads

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import oracle


def error_ratio(shape: Shape, calls: dict[str, runtimes.Call]) -> float:
    """Return our largest error against float64, over stock ORT's."""
    exact = oracle.run(shape.op, shape.feeds | shape.weights, shape.attributes)
    ours, theirs = (
        max(abs(a - b).max() for a, b in zip(calls[name](), exact, strict=True))
        for name in ("ours", "ORT")
    )
    return float(ours / theirs)


def run(threads: int, arguments: argparse.Namespace) -> dict[Shape, dict[str, float]]:
    machine = limit.measure_machine() if arguments.limit and threads == 1 else None
    print(f"\n{threads} thread(s), {ort_recurrent.cpu_target()}, times in µs. {machine or ''}\n")
    peers = ["ORT", "OpenVINO", "PyTorch"] if arguments.peers else ["ORT"]
    extras = ["of the limit"] * bool(machine) + ["error / ORT's"] * arguments.accuracy
    print_header("shape", *peers, "ours", "speed-up", *extras)
    results, shares = {}, []
    for shape in (s for s in workloads() if arguments.only in str(s)):
        model = shape.model()
        calls = {"ORT": runtimes.stock(model, shape.feeds, threads)}
        if arguments.peers:
            calls["OpenVINO"] = runtimes.openvino(model, shape.feeds, threads)
            calls["PyTorch"] = runtimes.pytorch(shape, threads)
        calls["ours"] = runtimes.enabled(model, shape.feeds, threads)
        times = results[shape] = runtimes.race(calls, threads, arguments.seconds)
        cells = [f"{min(times[peer] for peer in peers) / times['ours']:.2f}"]
        if machine:
            call = time_in_turns({"": limit.empty_call(shape)}, seconds=0.05)[""].median
            shares.append((call + machine.seconds(shape)) / times["ours"])
            cells.append(f"{shares[-1]:.0%}")
        if arguments.accuracy:
            cells.append(f"{error_ratio(shape, calls):.2f}")
        print_row(shape, *map(micros, times.values()), *cells)
    print("\nOver stock ORT:", summary([t["ORT"] / t["ours"] for t in results.values()]))
    if arguments.peers:
        ratios = [min(t[peer] for peer in peers) / t["ours"] for t in results.values()]
        print("Over the fastest peer for each shape:", summary(ratios))
    if shares:
        print("Share of the limit:", summary(shares))
    return results


def draw(results: dict[int, dict[Shape, dict[str, float]]], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "font.size": 9}
    figure, panels = plt.subplots(
        1,
        len(results),
        figsize=(9, 6),
        sharey=True,
        sharex=True,
        squeeze=False,
        layout="constrained",
    )
    colours = {"ours": "#0b6bcb", "OpenVINO": "#e8a33d", "PyTorch": "#9aa0a6"}
    for panel, (threads, rows) in zip(panels[0], results.items(), strict=True):
        for place, (name, colour) in enumerate(colours.items()):
            ratios = [times["ORT"] / times[name] for times in rows.values() if name in times]
            positions = [row + (place - 1) * 0.27 for row in range(len(ratios))]
            label = "ort-recurrent" if name == "ours" else name
            panel.barh(positions, ratios, 0.27, color=colour, label=label)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_yticks(range(len(rows)), [str(shape) for shape in rows])
        panel.set(title=f"{threads} thread(s)", xlabel="speed relative to stock ONNX Runtime")
    panels[0, 0].invert_yaxis()
    panels[0, 0].legend(loc="lower right")
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--peers", action="store_true", help="run OpenVINO and PyTorch too")
    parser.add_argument("--limit", action="store_true", help="compare with the hardware's limit")
    parser.add_argument("--accuracy", action="store_true", help="compare errors with stock ORT's")
    parser.add_argument("--chart", type=Path, help="draw the results in this SVG file")
    parser.add_argument("--only", default="", help="run the shapes whose names hold this text")
    parser.add_argument("--seconds", type=float, default=0.4, help="for each runtime and shape")
    arguments = parser.parse_args()
    results = {threads: run(threads, arguments) for threads in arguments.threads}
    if arguments.chart:
        draw(results, arguments.chart)


if __name__ == "__main__":
    main()
