"""Time a model in stock ONNX Runtime and with the plugin."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import onnxruntime as ort

from ort_recurrent._core import cpu_target
from ort_recurrent.base.state_metadata import for_user
from ort_recurrent.cli.checking.frames import largest_error, run_frames, seeded
from ort_recurrent.cli.checking.trial import run_original, stock_session
from ort_recurrent.cli.measuring.plans import task_times, trace_plans
from ort_recurrent.cli.measuring.profiles import profile, recurrent_share, shares
from ort_recurrent.cli.measuring.timing import Timing, clip_call, pool_call, time_in_turns
from ort_recurrent.cli.placement import placement_report, print_placement
from ort_recurrent.cli.terminal import print_json, print_table, say, shapes_text, working
from ort_recurrent.compiler.editing.editor import Settings
from ort_recurrent.compiler.graph.model_files import load_model
from ort_recurrent.compiler.pipeline import Outcome, compile_model
from ort_recurrent.runtime.sessions.session import InferenceSession, UnchangedSession
from ort_recurrent.runtime.streams.model import Arrays
from ort_recurrent.runtime.streams.source import draws
from ort_recurrent.runtime.streams.stream import Stream

_MOST_ROWS = 8
_SECONDS_OF_TRACING = 0.2


def _options(threads: int) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    return options


def _by_hand(
    session: ort.InferenceSession, feeds: Arrays, pairs: Mapping[str, str]
) -> Callable[[], None]:
    feeds, names = dict(feeds), [output.name for output in session.get_outputs()]
    positions = [(name, names.index(output)) for name, output in pairs.items()]

    def step() -> None:
        results = session.run(names, feeds)
        for name, position in positions:
            feeds[name] = results[position]

    return step


def _figures(timing: Timing, frames: int, frame_ms: float | None) -> dict[str, float]:
    """Return what one frame costs, and how many live streams that would keep up with."""
    figures = {"median_us": timing.median * 1e6 / frames, "p99_us": timing.p99 * 1e6 / frames}
    if frame_ms is not None:
        figures["real_time_streams"] = int(frame_ms * 1e3 / figures["median_us"])
    return figures


def _print_times(arguments: argparse.Namespace, report: Mapping[str, Any]) -> None:
    titles = {
        "stock": "stock ONNX Runtime",
        "patch": "with patch",
        "plugin": "with Stream",
        "pool": f"StreamPool of {arguments.streams}",
        "clip": f"Stream.run of {arguments.frames}",
    }
    if not report["streaming"]:  # the two are then one call
        titles = {name: title for name, title in titles.items() if name != "patch"}
        titles["plugin"] = "with ort-recurrent"
    columns = ["per frame" if report["streaming"] else "per run", "median", "99th percentile"]
    if arguments.frame_ms is not None:
        columns.append("real-time streams" + (" for a core" if arguments.threads == 1 else ""))
    rows = []
    for name, title in titles.items():
        if name in report:
            median, p99, *streams = report[name].values()
            rows.append(
                [title, f"{median:,.1f} us", f"{p99:,.1f} us", *map("{:,}".format, streams)]
            )
    print_table(columns, rows)


def _print_tasks(tasks: Sequence[Mapping[str, Any]]) -> None:
    rows = []
    for task in tasks[:_MOST_ROWS]:
        time, share = f"{task['microseconds']:,.2f} us", f"{task['share']:.0%}"
        rows.append([f"{task['task']} {task['kind']}", ", ".join(task["nodes"][:3]), time, share])
    say("")
    print_table(["inside the programs, to task", "of nodes", "time", "share"], rows)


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

    def new_plugin() -> ort.InferenceSession:
        return InferenceSession(
            seeded(model),
            _options(arguments.threads),
            weights=arguments.weights,
            keep_float=arguments.keep_float,
        )

    plugin = new_plugin()
    difference = largest_error(run_frames(plugin, trial.frames, pairs), trial.outputs)

    stream = Stream(plugin, for_user(pairs), initial={name: feeds[name] for name in pairs})
    frame = {name: value for name, value in feeds.items() if name not in pairs}
    calls: dict[str, Callable[[], Any]] = {
        "stock": _by_hand(stock, feeds, pairs),
        "plugin": (lambda: stream.step(frame)) if pairs else _by_hand(plugin, feeds, {}),
    }
    if pairs:  # a program under the patch carries the state itself
        calls["patch"] = _by_hand(plugin, feeds, pairs)
    frame_counts = {"pool": arguments.streams, "clip": arguments.frames}
    for name, make_call in (("pool", pool_call), ("clip", clip_call)):
        if frame_counts[name]:
            session = new_plugin() if draws(plugin) else plugin  # to start from the first draw
            calls[name] = make_call(session, trial.frames, pairs, frame_counts[name])
            first = {output: rows[0] for output, rows in calls[name]().items()}
            expected = {output: trial.outputs[0][output] for output in first}
            difference = max(difference, largest_error(first, expected))
    times = time_in_turns(
        calls, seconds=arguments.seconds, pause=0 if arguments.threads == 1 else 0.06
    )
    times.setdefault("patch", times["plugin"])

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
    traced_calls = 2 + int(min(arguments.seconds, _SECONDS_OF_TRACING) / times["plugin"].median)
    plans = trace_plans(
        outcome.model or model, feeds, threads=arguments.threads, calls=traced_calls
    )
    return {
        "model": str(arguments.model),
        "inputs": trial.shapes,
        "threads": arguments.threads,
        "cpu_target": cpu_target(),
        "streaming": bool(pairs),
        "state": for_user(pairs),
        **{
            name: _figures(timing, frame_counts.get(name, 1), arguments.frame_ms)
            for name, timing in times.items()
        },
        "speedup": times["stock"].median / times["plugin"].median,
        "patch_speedup": times["stock"].median / times["patch"].median,
        "largest_difference": difference,
        "recurrent_share": recurrent_share(stock_times, outcome.recurrent_nodes),
        "plugin_shares": shares(plugin_times),
        "tasks": task_times(plans, outcome.origins),
        **placement_report(outcome),
    }


def run(arguments: argparse.Namespace) -> None:
    with working("Timing"):
        model = load_model(arguments.model)
        outcome = compile_model(model, Settings(arguments.weights, arguments.keep_float))
        report = _measure(arguments, model, outcome)
    if arguments.json:
        print_json(report)
        return
    say(
        f"{arguments.model.name}: {shapes_text(report['inputs'])}; "
        f"{report['threads'] or 'all'} thread(s), {report['cpu_target']}"
    )
    _print_times(arguments, report)
    speedup = f"{report['speedup']:.2f}x"
    if report["streaming"]:
        speedup += f" with Stream and {report['patch_speedup']:.2f}x with patch"
    say(f"speed-up {speedup}, largest difference {report['largest_difference']:.1e}")
    say(f"recurrent nodes and loops take about {report['recurrent_share']:.0%} of stock's time")
    print_placement(outcome)
    say("")
    largest = report["plugin_shares"][:_MOST_ROWS]
    print_table(
        ["with ort-recurrent, the time goes to", "node", "share"],
        ([each["op"], each["node"] or "(all)", f"{each['share']:.0%}"] for each in largest),
    )
    if report["tasks"]:
        _print_tasks(report["tasks"])
