"""Rewrite a model, check it against the original, and only then write it."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import onnx

from ort_recurrent.cli.terminal import print_decisions, print_json, say, shapes_text, working
from ort_recurrent.cli.trial_inputs import has_values, largest_error, working_inputs
from ort_recurrent.model_files import external_files, load_model, save_atomically
from ort_recurrent.rewriter import run_passes
from ort_recurrent.session import UnchangedSession
from ort_recurrent.stream import Stream
from ort_recurrent.streamable import make_streamable

TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 3e-2, "int8": 1e-1}
_ROUNDED_TO_16_BITS: dict[int, str] = {
    onnx.TensorProto.FLOAT16: "float16",
    onnx.TensorProto.BFLOAT16: "bfloat16",
}


def _tolerance(arguments: argparse.Namespace, model: onnx.ModelProto) -> float:
    if arguments.tolerance is not None:
        return float(arguments.tolerance)
    types = {
        _ROUNDED_TO_16_BITS.get(tensor.data_type, "float32") for tensor in model.graph.initializer
    }
    return max(TOLERANCES[name] for name in (*types, arguments.weights or "float32"))


def _check(
    arguments: argparse.Namespace, original: onnx.ModelProto, result: onnx.ModelProto
) -> tuple[float, dict[str, list[int]]]:
    """Return the largest error, and the shapes of the inputs that gave it."""
    # The original runs on our kernels too: ORT's own refuse some valid nodes and abort on others.
    reference = UnchangedSession(original)
    feeds, expected = working_inputs(reference, arguments.inputs, arguments.dim)
    if not has_values(expected):
        feeds, expected = working_inputs(reference, None, [])
    shapes = {name: list(value.shape) for name, value in feeds.items()}
    session, names = UnchangedSession(result), [output.name for output in reference.get_outputs()]
    if arguments.streamable:
        stream = Stream(session)
        stream.step(feeds)
        stream.reset()
        feeds |= stream.state
    return largest_error(session.run(names, feeds), expected), shapes


def run(arguments: argparse.Namespace) -> None:
    output: Path = arguments.output
    with working("Rewriting"):
        original = load_model(arguments.model)
        sources = [arguments.model, *external_files(arguments.model)]
        if output.exists() and any(output.samefile(source) for source in sources):
            raise ValueError(f"{str(output)!r} is the model itself; give another file to -o")
        if not output.parent.is_dir() or (output.exists() and not output.is_file()):
            raise ValueError(
                f"cannot write {str(output)!r}: it is not a regular file, or has no folder"
            )
        outcome = run_passes(original, arguments.weights, arguments.keep_float)
        result = outcome.model or original
        if arguments.streamable:
            result = make_streamable(
                original, weights=arguments.weights, keep_float=arguments.keep_float
            )
    tolerance, error, shapes = _tolerance(arguments, original), None, None
    if not arguments.no_check:
        with working("Checking"):
            error, shapes = _check(arguments, original, result)
        if not error <= tolerance:
            raise ValueError(
                f"the outputs differ by {error:.3g}, which exceeds --tolerance {tolerance:g}; "
                "nothing was written"
            )
    before = sum(source.stat().st_size for source in sources)
    with working("Writing"):
        after = sum(file.stat().st_size for file in save_atomically(result, output))

    report: dict[str, Any] = {
        "output": str(output),
        "inputs": shapes,
        "error": error,
        "tolerance": tolerance,
        "bytes_before": before,
        "bytes_after": after,
    }
    if arguments.json:
        print_json(report | {"nodes": [dataclasses.asdict(each) for each in outcome.decisions]})
        return
    print_decisions(outcome.decisions)
    say(
        "Not checked."
        if shapes is None
        else f"Checked on {shapes_text(shapes)}: "
        f"the largest error is {error:.2g} (tolerance {tolerance:g})."
    )
    say(f"Wrote {output}: size {after:,} bytes, {after / before:.0%} of the original's {before:,}.")
