"""Time int8 and 16-bit weights on the shapes of workloads.csv, on one thread."""

import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import quantize_dynamic

import runtimes
from report import Figures, Table, headline, micros, section, summary
from runtimes import WEIGHT_TYPES
from settings import Settings
from shapes import Shape, workloads


def quantized_by_ort(model: onnx.ModelProto) -> onnx.ModelProto:
    with tempfile.TemporaryDirectory() as folder:
        logging.disable(logging.WARNING)  # it advises on every call
        quantize_dynamic(model, Path(folder, "model.onnx"))
        logging.disable(logging.NOTSET)
        return onnx.load(Path(folder, "model.onnx"))


def rms_errors(calls: dict[str, runtimes.Call], shape: Shape) -> dict[str, float]:
    """Return each one's distance from stock ORT, over enough inputs to tell them apart."""
    squares, rng = dict.fromkeys(calls, 0.0), np.random.default_rng(2)
    for _ in range(1 + 200 // (shape.steps * shape.batch)):
        shape.feeds["X"][...] = rng.normal(size=shape.feeds["X"].shape)
        shape.feeds["initial_h"][...] = rng.uniform(-0.5, 0.5, shape.feeds["initial_h"].shape)
        exact = calls["ORT"]()[0]
        for name, call in calls.items():
            squares[name] += float(np.sum((call()[0] - exact) ** 2))
    return {name: total**0.5 for name, total in squares.items()}


def run(settings: Settings) -> Figures:
    names = "ORT", "ORT int8", *WEIGHT_TYPES
    table = Table("Microseconds on one thread", "shape", *names, "int8 error / ORT's")
    over_int8, over_float = [], []
    for shape in (shape for shape in workloads() if shape.hidden >= 128 and settings.wants(shape)):
        model = shape.model()
        calls = {"ORT": runtimes.stock(model, shape.feeds, 1)}
        if shape.op == "LSTM":  # ORT has no int8 GRU
            calls["ORT int8"] = runtimes.stock(quantized_by_ort(model), shape.feeds, 1)
        calls |= {name: runtimes.rewritten(model, shape.feeds, 1, name) for name in WEIGHT_TYPES}
        times = runtimes.race(calls, 1, 0.1 * settings.effort, tolerance=0.05)
        error = ""
        if "ORT int8" in calls:
            errors = rms_errors({name: calls[name] for name in ("ORT", "ORT int8", "int8")}, shape)
            error = f"{errors['int8'] / errors['ORT int8']:.2f}"
            over_int8.append(times["ORT int8"] / times["int8"])
        if shape.hidden >= 256:
            over_float.append(times["ORT"] / times["int8"])
        table.add(shape, *(micros(times[name]) if name in times else "" for name in names), error)
    if over_int8:
        table.note(f"int8 over ORT's int8, on the LSTMs: {summary(over_int8)}.")
    figures = {}
    if over_float:
        table.note(f"int8 over stock float32, from H = 256 up: {summary(over_float)}.")
        figures["headline-int8"] = headline(over_float)
    return figures | {"small_weights": section("small_weights", [table])}
