"""Time a model in stock ONNX Runtime and with the plugin."""

import argparse
from collections.abc import Callable, Mapping
from typing import Any

import onnx
import onnxruntime as ort

from ort_recurrent._core import cpu_target
from ort_recurrent.cli.comparison import largest_error
from ort_recurrent.cli.frames import run_frames
from ort_recurrent.cli.placement import placement_report, print_placement
from ort_recurrent.cli.profiles import profile, recurrent_share, shares
from ort_recurrent.cli.terminal import print_json, print_table, say, shapes_text, working
from ort_recurrent.cli.timing import time_in_turns
from ort_recurrent.cli.trial import run_original, stock_session
from ort_recurrent.graph.model_files import load_model
from ort_recurrent.runtime.session import InferenceSession, UnchangedSession
from ort_recurrent.runtime.stream import Stream
from ort_recurrent.runtime.stream_model import Arrays
from ort_recurrent.transforms.rewriter import Outcome, recurrent_node_names, run_passes

_MOST_ROWS = 8


def _options(threads: int) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    return options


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


def _measure(
    arguments: argparse.Namespace, model: onnx.ModelProto, outcome: Outcome
) -> dict[str, Any]:
    # Stock runs in this process only once it has survived these inputs in another.
    trial = run_original(arguments, outcome.model or model)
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

    stock_times = profile(
        lambda options: stock_session(arguments.model, model, options),
        _options(arguments.threads),
        feeds,
    )
    plugin_times = profile(
        lambda options: UnchangedSession(outcome.model or model, options),
        _options(arguments.threads),
        feeds,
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
        "recurrent_share": recurrent_share(stock_times, recurrent_node_names(model)),
        "plugin_shares": shares(plugin_times),
        **placement_report(outcome),
    }


def run(arguments: argparse.Namespace) -> None:
    with working("Timing"):
        model = load_model(arguments.model)
        outcome = run_passes(model, arguments.weights, arguments.keep_float)
        report = _measure(arguments, model, outcome)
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
    print_placement(outcome)
    say("")
    largest = report["plugin_shares"][:_MOST_ROWS]
    print_table(
        ["with ort-recurrent, the time goes to", "node", "share"],
        ([each["op"], each["node"] or "(all)", f"{each['share']:.0%}"] for each in largest),
    )
