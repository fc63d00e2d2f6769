"""Time each weight type on the shapes of workloads.csv, on one thread."""

import logging
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnxruntime.quantization import quantize_dynamic

import layers
import peers
import runtimes
from report import Figures, Table, headline, micros, section, summary
from runtimes import WEIGHT_TYPES
from settings import Settings
from shapes import Shape, workloads


class Result(NamedTuple):
    shape: Shape
    times: dict[str, float]
    errors: dict[str, float]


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


def contenders(shape: Shape, peer_names: list[str]) -> dict[str, runtimes.Call]:
    model, calls = shape.model(), layers.contenders(shape, 1, peer_names)
    del calls["ours"]
    if shape.op == "LSTM":  # ORT has no int8 GRU
        calls["ORT int8"] = runtimes.stock(quantized_by_ort(model), shape.feeds, 1)
    return calls | {name: runtimes.rewritten(model, shape.feeds, 1, name) for name in WEIGHT_TYPES}


def measure(shape: Shape, peer_names: list[str], effort: float) -> Result:
    calls = contenders(shape, peer_names)
    # Without VNNI, ORT's int8 saturates. The table shows its error.
    runtimes.check_agreement({name: calls[name] for name in calls if name != "ORT int8"}, 0.05)
    times = runtimes.medians(calls, 1, 0.1 * effort)
    compared = [name for name in ("ORT", "ORT int8", "float16", "int16", "int8") if name in calls]
    return Result(shape, times, rms_errors({name: calls[name] for name in compared}, shape))


def table_of_times(results: list[Result]) -> Table:
    names = "ORT", "ORT int8", *WEIGHT_TYPES
    table = Table("Microseconds on one thread", "shape", *names, "int8 error / ORT's")
    for shape, times, errors in results:
        error = f"{errors['int8'] / errors['ORT int8']:.2f}" if "ORT int8" in errors else ""
        table.add(shape, *(micros(times[name]) if name in times else "" for name in names), error)
    if ratios := [t["ORT int8"] / t["int8"] for _, t, _ in results if "ORT int8" in t]:
        table.note(f"int8 over ORT's int8, on the LSTMs: {summary(ratios)}.")
    return table


def table_of_int16(results: list[Result], peer_names: list[str]) -> Table:
    columns = "the fastest peer", "int16 over it", "int16 error / float16's"
    table = Table("int16 against float32, on sequences", "shape", *columns)
    ratios = []
    for shape, times, errors in results:
        peer = min(("ORT", *peer_names), key=times.__getitem__)
        ratios.append(times[peer] / times["int16"])
        table.add(shape, peer, f"{ratios[-1]:.2f}", f"{errors['int16'] / errors['float16']:.2f}")
    table.note(f"int16 over the fastest peer: {summary(ratios)}.")
    return table


def run(settings: Settings) -> Figures:
    peer_names = peers.installed(settings, "OpenVINO", "PyTorch")
    shapes = [shape for shape in workloads() if shape.hidden >= 128 and settings.wants(shape)]
    results = [measure(shape, peer_names, settings.effort) for shape in shapes]
    tables, figures = [table_of_times(results)], {}
    if large := [t["ORT"] / t["int8"] for shape, t, _ in results if shape.hidden >= 256]:
        tables[0].note(f"int8 over stock float32, from H = 256 up: {summary(large)}.")
        figures["headline-int8"] = headline(large)
    if sequences := [result for result in results if result.shape.steps > 1]:
        tables.append(table_of_int16(sequences, peer_names))
    return figures | {"small_weights": section("small_weights", tables, peer_names)}
