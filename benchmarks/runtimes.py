"""Stock ORT and ours as functions of no arguments, and races between such functions."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as ort_state

import ort_recurrent
from ort_recurrent.cli.measuring.timing import time_in_turns

Feeds = Mapping[str, np.ndarray]
Call = Callable[[], Sequence[Any]]
# Takes the inputs by name, and returns the outputs in order. The next run may overwrite them.
Runner = Callable[[Feeds], Sequence[np.ndarray]]

ORT_ERRORS = (
    ort_state.Fail,
    ort_state.InvalidArgument,
    ort_state.InvalidGraph,
    ort_state.NotImplemented,
    ort_state.RuntimeException,
)
# How long a thread pool is given to stop spinning before another runtime's turn.
PAUSE_SECONDS = 0.06

WEIGHT_TYPES = ("float32", "float16", "bfloat16", "int16", "int8")

ort.set_default_logger_severity(4)


def load_case(folder: Path) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    return onnx.load(folder / "model.onnx"), dict(np.load(folder / "inputs.npz"))


def options(threads: int) -> ort.SessionOptions:
    made = ort.SessionOptions()
    made.intra_op_num_threads = threads
    return made


def stock_session(model: onnx.ModelProto, threads: int) -> ort.InferenceSession:
    return ort.InferenceSession(model.SerializeToString(), options(threads))


def our_session(model: onnx.ModelProto, threads: int, weights: Any = None) -> ort.InferenceSession:
    data = model.SerializeToString()
    return ort_recurrent.InferenceSession(data, options(threads), weights=weights)


def running(session: ort.InferenceSession) -> Runner:
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: session.run(names, feeds)


def calling(session: ort.InferenceSession, feeds: Feeds) -> Call:
    names = [output.name for output in session.get_outputs()]
    return lambda: session.run(names, feeds)


def stock(model: onnx.ModelProto, feeds: Feeds, threads: int) -> Call:
    return calling(stock_session(model, threads), feeds)


def enabled(model: onnx.ModelProto, feeds: Feeds, threads: int) -> Call:
    settings = ort_recurrent.enable(options(threads))
    return calling(ort.InferenceSession(model.SerializeToString(), settings), feeds)


def rewritten(model: onnx.ModelProto, feeds: Feeds, threads: int, weights: Any = None) -> Call:
    return calling(our_session(model, threads, weights), feeds)


def intermediates(model: onnx.ModelProto, feeds: Feeds, names: Sequence[str]) -> Sequence[Any]:
    """Return what stock ORT computes for these values of the main graph."""
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    del exposed.graph.output[:]
    exposed.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    return stock(exposed, {value.name: feeds[value.name] for value in model.graph.input}, 1)()


def agree(outputs: Sequence[Any], reference: Sequence[Any], tolerance: float) -> bool:
    """The tolerance is absolute plus relative. An output that is None is not compared."""
    for output, expected in zip(outputs, reference, strict=True):
        if output is None:
            continue
        output, expected = np.asarray(output), np.asarray(expected)
        if output.shape != expected.shape:
            return False
        if not np.allclose(output, expected, tolerance, tolerance, equal_nan=True):
            return False
    return True


def pause_for(threads: int) -> float:
    """Return the seconds to wait before a runtime's turn."""
    return PAUSE_SECONDS if threads > 1 else 0


def medians(
    calls: Mapping[str, Callable[[], object]], threads: int, seconds: float, rounds: int = 5
) -> dict[str, float]:
    timings = time_in_turns(calls, seconds=seconds, rounds=rounds, pause=pause_for(threads))
    return {name: timing.median for name, timing in timings.items()}


def race(
    calls: Mapping[str, Call], threads: int, seconds: float, tolerance: float = 1e-4
) -> dict[str, float]:
    """Check that every call agrees with the first, then return the seconds that each takes."""
    check_agreement(calls, tolerance)
    return medians(calls, threads, seconds)


def check_agreement(calls: Mapping[str, Call], tolerance: float) -> None:
    first, *others = calls
    reference = calls[first]()
    for name in others:
        if not agree(calls[name](), reference, tolerance):
            raise AssertionError(f"{name} is more than {tolerance} away from {first}")


def over_stock(times: dict[str, float]) -> float:
    return times["ORT"] / times["ours"]


def over_fastest(times: dict[str, float]) -> float:
    return min(time for name, time in times.items() if name != "ours") / times["ours"]


def quick_speedup(
    theirs: Call, ours: Call, threads: int, effort: float, tolerance: float = 1e-4
) -> float:
    """For sweeps over many cases: one short turn each, and a closer look unless we clearly win."""
    calls = {"stock ORT": theirs, "ours": ours}
    check_agreement(calls, tolerance)
    times = medians(calls, threads, 0.01 * effort, rounds=1)
    if times["stock ORT"] < 1.05 * times["ours"]:
        is_long = times["ours"] > 0.02
        times = medians(calls, threads, 0.06 * effort, rounds=2 if is_long else 5)
    return times["stock ORT"] / times["ours"]
