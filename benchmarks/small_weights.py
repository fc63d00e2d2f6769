"""Time int8 and 16-bit weights on the shapes of workloads.csv, on one thread."""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import quantize_dynamic

import ort_recurrent
import runtimes
from ort_recurrent.precision import WEIGHT_TYPES
from runtimes import micros, print_header, print_row, summary
from shapes import Shape, workloads


def quantized_by_ort(model: onnx.ModelProto) -> onnx.ModelProto:
    with tempfile.TemporaryDirectory() as folder:
        quantize_dynamic(model, Path(folder, "model.onnx"))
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each runtime and shape")
    seconds = parser.parse_args().seconds
    logging.disable(logging.WARNING)
    print(f"{ort_recurrent.cpu_target()}, times in µs, errors as Y's RMS distance from float32\n")
    print_header("shape", "ORT", "ORT int8", *WEIGHT_TYPES, "int8 error / ORT's")
    over_int8, over_float = [], []
    for shape in (shape for shape in workloads() if shape.hidden >= 128):
        model = shape.model()
        calls = {"ORT": runtimes.stock(model, shape.feeds, 1)}
        if shape.op == "LSTM":  # ORT has no int8 GRU
            calls["ORT int8"] = runtimes.stock(quantized_by_ort(model), shape.feeds, 1)
        calls |= {name: runtimes.rewritten(model, shape.feeds, 1, name) for name in WEIGHT_TYPES}
        times = runtimes.race(calls, 1, seconds, tolerance=0.05)
        errors = rms_errors(calls, shape)
        cells = [
            micros(times[name]) if name in times else ""
            for name in ("ORT", "ORT int8", *WEIGHT_TYPES)
        ]
        print_row(
            shape,
            *cells,
            f"{errors['int8'] / errors['ORT int8']:.2f}" if "ORT int8" in times else "",
        )
        over_int8 += [times["ORT int8"] / times["int8"]] if "ORT int8" in times else []
        over_float += [times["ORT"] / times["int8"]] if shape.hidden >= 256 else []
    print("\nint8 over ORT's int8, LSTM:", summary(over_int8))
    print("int8 over stock float32, H >= 256:", summary(over_float))


if __name__ == "__main__":
    main()
