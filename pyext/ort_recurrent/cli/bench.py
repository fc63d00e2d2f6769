"""Time a model in stock ONNX Runtime and with the plugin."""

import argparse
import json
import tempfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import onnxruntime as ort

from ort_recurrent._core import cpu_target
from ort_recurrent.cli.comparison import largest_error
from ort_recurrent.cli.frames import run_frames
from ort_recurrent.cli.terminal import print_json, print_table, say, shapes_text, working
from ort_recurrent.cli.timing import time_in_turns
from ort_recurrent.cli.trial import run_original, stock_session
from ort_recurrent.graph.model_files import load_model
from ort_recurrent.runtime.session import InferenceSession
from ort_recurrent.runtime.stream import Stream
from ort_recurrent.runtime.stream_model import Arrays
from ort_recurrent.transforms.rewriter import recurrent_node_names, rewrite

_RECURRENT = ("LSTM", "GRU", "RNN", "DynamicQuantizeLSTM", "Loop", "Scan")
_PROFILED_RUNS = 4


def _options(threads: int) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    return options


def _recurrent_share(session: ort.InferenceSession, feeds: Arrays, cells: Collection[str]) -> float:
    """Return the share from ORT's profiler, which overstates the time of tiny nodes."""
    for _ in range(_PROFILED_RUNS):
        session.run(None, feeds)
    events = json.loads(Path(session.end_profiling()).read_bytes(), strict=False)
    warm = min(event["ts"] + event["dur"] for event in events if event["name"] == "model_run")
    nodes = [
        e
        for e in events
        if e["name"].endswith("_kernel_time") and e["ts"] >= warm and e["args"]["op_name"] != "If"
    ]
    recurrent = total = loop_end = 0
    for event in sorted(nodes, key=lambda event: (event["ts"], -event["dur"])):
        if event["ts"] < loop_end:
            continue  # counted with its loop
        op = event["args"]["op_name"]
        loop_end = event["ts"] + event["dur"] if op in ("Loop", "Scan") else 0
        total += event["dur"]
        recurrent += event["dur"] * (
            op in _RECURRENT or event["name"].removesuffix("_kernel_time") in cells
        )
    return recurrent / max(total, 1)


def _by_hand(
    session: ort.InferenceSession, feeds: Arrays, pairs: Mapping[str, str]
) -> Callable[[], None]:
    feeds, names = dict(feeds), [output.name for output in session.get_outputs()]
    positions = [(name, names.index(output)) for output, name in pairs.items()]

    def step() -> None:
        results = session.run(names, feeds)
        for name, position in positions:
            feeds[name] = results[position]

    return step


def _measure(arguments: argparse.Namespace) -> dict[str, Any]:
    model = load_model(arguments.model)
    # Stock runs in this process only once it has survived these inputs in another.
    trial = run_original(arguments, rewrite(model))
    if trial.stock_failure:
        raise ValueError(
            "the model runs only with the plugin, so there is nothing to compare it with. "
            f"In stock ONNX Runtime: {trial.stock_failure}"
        )
    feeds, pairs = trial.frames[0], trial.pairs
    if not all(value.size for value in feeds.values()):
        raise ValueError("an input is empty, which leaves nothing to time")
    stock = stock_session(arguments.model, model, _options(arguments.threads))
    plugin = InferenceSession(
        model,
        _options(arguments.threads),
        weights=arguments.weights,
        keep_float=arguments.keep_float,
    )
    difference = largest_error(run_frames(plugin, trial.frames, pairs), trial.outputs)

    stream = Stream(plugin, pairs, initial={name: feeds[name] for name in pairs.values()})
    frame = {name: value for name, value in feeds.items() if name not in pairs.values()}
    calls = {
        "stock": _by_hand(stock, feeds, pairs),
        "plugin": (lambda: stream.step(frame)) if pairs else _by_hand(plugin, feeds, {}),
    }
    times = time_in_turns(
        calls, seconds=arguments.seconds, pause=0 if arguments.threads == 1 else 0.06
    )

    with tempfile.TemporaryDirectory() as folder:
        options = _options(arguments.threads)
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        share = _recurrent_share(
            stock_session(arguments.model, model, options), feeds, recurrent_node_names(model)
        )
    return {
        "model": str(arguments.model),
        "inputs": trial.shapes,
        "threads": arguments.threads,
        "cpu_target": cpu_target(),
        "streaming": bool(pairs),
        "state": pairs,
        **{name: {"median_us": t.median * 1e6, "p99_us": t.p99 * 1e6} for name, t in times.items()},
        "speedup": times["stock"].median / times["plugin"].median,
        "largest_difference": difference,
        "recurrent_share": share,
    }


def run(arguments: argparse.Namespace) -> None:
    with working("Timing"):
        report = _measure(arguments)
    if arguments.json:
        print_json(report)
        return
    say(
        f"{arguments.model.name}: {shapes_text(report['inputs'])}; "
        f"{report['threads'] or 'all'} thread(s), {report['cpu_target']}"
    )
    names = {"stock": "stock ONNX Runtime", "plugin": "with ort-recurrent"}
    print_table(
        ["per frame" if report["streaming"] else "per run", "median", "99th percentile"],
        (
            [title, *(f"{value:,.1f} us" for value in report[name].values())]
            for name, title in names.items()
        ),
    )
    say(f"speed-up {report['speedup']:.2f}x, largest difference {report['largest_difference']:.1e}")
    say(f"recurrent nodes and loops take about {report['recurrent_share']:.0%} of stock's time")
