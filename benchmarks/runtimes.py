"""Each runtime as a function of no arguments that runs a model and returns its outputs."""

from collections.abc import Callable, Mapping, Sequence
from statistics import geometric_mean
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

import ort_recurrent
from ort_recurrent.timing import time_in_turns
from shapes import Shape

Feeds = Mapping[str, np.ndarray]
Call = Callable[[], Sequence[Any]]

ort.set_default_logger_severity(3)


def options(threads: int) -> ort.SessionOptions:
    made = ort.SessionOptions()
    made.intra_op_num_threads = threads
    return made


def calling(session: ort.InferenceSession, feeds: Feeds) -> Call:
    names = [output.name for output in session.get_outputs()]
    return lambda: session.run(names, feeds)


def stock(model: onnx.ModelProto, feeds: Feeds, threads: int) -> Call:
    return calling(ort.InferenceSession(model.SerializeToString(), options(threads)), feeds)


def enabled(model: onnx.ModelProto, feeds: Feeds, threads: int) -> Call:
    settings = ort_recurrent.enable(options(threads))
    return calling(ort.InferenceSession(model.SerializeToString(), settings), feeds)


def rewritten(model: onnx.ModelProto, feeds: Feeds, threads: int, weights: Any = None) -> Call:
    data = model.SerializeToString()
    return calling(ort_recurrent.InferenceSession(data, options(threads), weights=weights), feeds)


def openvino(model: onnx.ModelProto, feeds: Feeds, threads: int) -> Call:
    import openvino as ov

    core = ov.Core()
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
    }
    read = core.read_model(model.SerializeToString())
    read.reshape({name: value.shape for name, value in feeds.items()})
    request = core.compile_model(read, "CPU", settings).create_infer_request()
    return lambda: request.infer(feeds, share_inputs=True, share_outputs=True).to_tuple()


def pytorch(shape: Shape, threads: int) -> Call:
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    layer = getattr(torch.nn, shape.op)(
        shape.inputs, shape.hidden, bidirectional=shape.directions == 2
    )
    orders = ("iofc", "ifco") if shape.op == "LSTM" else ("zrh", "rzh")
    for d, suffix in enumerate(["l0", "l0_reverse"][: shape.directions]):
        w, r, b = (shape.weights[name][d] for name in "WRB")
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        for name, value in zip(names, (w, r, *np.split(b, 2)), strict=True):
            converted = torch.from_numpy(ort_recurrent.convert_gates(value, *orders))
            getattr(layer, f"{name}_{suffix}").copy_(converted)
    x, *states = (torch.from_numpy(value) for value in shape.feeds.values())
    state = tuple(states) if shape.op == "LSTM" else states[0]

    def call() -> Sequence[Any]:
        final = layer(x, state)[1]
        # Only the final states have ONNX's layout; a copy of Y would be unfair to PyTorch.
        return [None, *(final if shape.op == "LSTM" else [final])]

    return call


def largest_difference(outputs: Sequence[Any], reference: Sequence[np.ndarray]) -> float:
    pairs = [(np.asarray(a), b) for a, b in zip(outputs, reference, strict=True) if a is not None]
    return max(float(np.max(np.abs(a - b) / (1 + np.abs(b)), initial=0)) for a, b in pairs)


def race(
    calls: Mapping[str, Call],
    threads: int,
    seconds: float,
    tolerance: float = 1e-4,
    rounds: int = 9,
) -> dict[str, float]:
    """Check that every call agrees with the first, then return the seconds that each takes."""
    reference = next(iter(calls.values()))()
    for name, call in calls.items():
        difference = largest_difference(call(), reference)
        if not difference <= tolerance:
            raise SystemExit(f"{name} is {difference:.2g} away from {next(iter(calls))}")
    timings = time_in_turns(calls, seconds=seconds, rounds=rounds, pause=0.06 if threads > 1 else 0)
    return {name: timing.median for name, timing in timings.items()}


def print_row(*cells: object) -> None:
    print("| " + " | ".join(str(cell) for cell in cells) + " |", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print_row("---", *["--:"] * (len(cells) - 1))


def micros(seconds: float) -> str:
    return f"{seconds * 1e6:.{1 if seconds < 1e-4 else 0}f}"


def summary(ratios: Sequence[float]) -> str:
    return f"geometric mean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}"
