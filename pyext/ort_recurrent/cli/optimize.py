"""Rewrite a model, check it against stock ONNX Runtime, and only then write it."""

import argparse
import dataclasses
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx

from ort_recurrent.base.precision import WeightType
from ort_recurrent.cli.auto_weights import AUTO, Choice, choose_weights, print_choices
from ort_recurrent.cli.checking.check import Check, call_to_time, check, print_check, reference_run
from ort_recurrent.cli.checking.over import check_repeated, repeated_model
from ort_recurrent.cli.terminal import print_decisions, print_json, say, working
from ort_recurrent.compiler.editing.editor import Settings
from ort_recurrent.compiler.graph.model_files import (
    external_files,
    load_model,
    nodes_in,
    save_atomically,
)
from ort_recurrent.compiler.pipeline import compile_model
from ort_recurrent.compiler.repetition.with_stft import LONGEST_WINDOW, with_stft
from ort_recurrent.compiler.streaming.streamable import make_streamable

TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 3e-2, "int16": 5e-3, "int8": 1e-1}
# Each gives a symmetric window, which without its last sample is a periodic one.
WINDOWS: dict[str, Callable[[int], Any]] = {
    "hann": np.hanning,
    "sqrt-hann": lambda size: np.sqrt(np.hanning(size)),
    "hamming": np.hamming,
    "rectangle": np.ones,
}
_ROUNDED_TO_16_BITS: dict[int, str] = {
    onnx.TensorProto.FLOAT16: "float16",
    onnx.TensorProto.BFLOAT16: "bfloat16",
}
# A float near the border of two levels may round to either, which moves it by a whole level.
_ROUNDING_TO_LEVELS = ("DynamicQuantize", "QuantizeLinear")  # how the ops' names start


def _tolerance(arguments: argparse.Namespace, model: onnx.ModelProto) -> float:
    if arguments.tolerance is not None:
        return float(arguments.tolerance)
    types = {
        _ROUNDED_TO_16_BITS.get(tensor.data_type, "float32") for tensor in model.graph.initializer
    }
    if any(node.op_type.startswith(_ROUNDING_TO_LEVELS) for node in nodes_in(model)):
        types.add("int8")
    return max(TOLERANCES[name] for name in (*types, arguments.weights or "float32"))


def _refuse_bad_output(output: Path, files_read: Sequence[Path]) -> None:
    name = repr(str(output))
    for file in files_read:
        if output.exists() and file.exists() and output.samefile(file):
            raise ValueError(f"{name} is a file that this command reads; give another to -o")
    if ".ort" in (output.suffix.lower(), output.resolve().suffix.lower()):
        raise ValueError(
            f"cannot write {name}: the result is ONNX, but ONNX Runtime would read a file named "
            ".ort in its own format; give a name that ends in .onnx to -o"
        )
    if not output.parent.is_dir() or (output.exists() and not output.is_file()):
        raise ValueError(f"cannot write {name}: it is not a regular file, or has no folder")


def _fixed_weights(arguments: argparse.Namespace) -> WeightType | None:
    """Return the one type for the whole model, if there is one."""
    if arguments.weights != AUTO:
        return cast(WeightType | None, arguments.weights)
    if arguments.tolerance is None or arguments.inputs is None or arguments.no_check:
        raise ValueError(
            "--weights auto goes by the error on your own inputs: give --tolerance and --inputs, "
            "and leave out --no-check"
        )
    return None


def run(arguments: argparse.Namespace) -> None:
    arguments.streamable |= bool(arguments.time)
    sources = [arguments.model, *external_files(arguments.model)]
    _refuse_bad_output(
        arguments.output, [*sources, arguments.inputs] if arguments.inputs else sources
    )
    if not arguments.stft:
        return _optimize(arguments, sources)
    if arguments.streamable:
        raise ValueError("--stft takes a per-frame model, so write that first with --streamable")
    name, size, hop = arguments.stft
    with tempfile.TemporaryDirectory() as folder:
        # The check then has this to run in stock ORT.
        wrapped = Path(folder, arguments.model.name)
        window = WINDOWS[name](min(size, LONGEST_WINDOW + 1) + 1)[:-1]
        save_atomically(with_stft(arguments.model, window=window, hop=hop), wrapped)
        _optimize(argparse.Namespace(**vars(arguments) | {"model": wrapped}), sources)


def _optimize(arguments: argparse.Namespace, sources: Sequence[Path]) -> None:
    output: Path = arguments.output
    weights = _fixed_weights(arguments)
    if arguments.shared and not arguments.over:
        raise ValueError("--shared goes with --over")
    with working("Rewriting"):
        original = load_model(arguments.model)
        outcome = compile_model(original, Settings(weights, arguments.keep_float))
        result, changed = outcome.model or original, bool(outcome.model or arguments.stft)
        if arguments.streamable:
            result = make_streamable(
                original,
                time=dict(arguments.time),
                weights=weights,
                keep_float=arguments.keep_float,
            )
            changed = changed or result.graph.input != original.graph.input
    tolerance, checked = _tolerance(arguments, original), None
    choices: list[Choice] = []
    if not arguments.no_check:
        with working("Checking"):
            trial = reference_run(arguments, original, result)
            checked = check(arguments, trial, result)
        if not checked.error <= tolerance:
            raise ValueError(
                f"the outputs differ by {checked.error:.3g} from {checked.reference_text}, "
                f"which exceeds --tolerance {tolerance:g}; nothing was written"
            )
        if arguments.weights == AUTO:
            with working("Choosing the weights' types"):
                result, choices = choose_weights(
                    result,
                    arguments.keep_float,
                    lambda model: check(arguments, trial, model).error,
                    lambda model: call_to_time(arguments, trial, model),
                    tolerance,
                    has_idle_branches=trial.unreached_branches != [],
                )
                checked = check(arguments, trial, result)
            changed = changed or any(choice.type != "float32" for choice in choices)
    if arguments.over:
        with working(f"Repeating it over {arguments.over}"):
            step, result, changed = result, repeated_model(arguments, result), True
            if not arguments.no_check:
                check_repeated(arguments, trial, step, result, tolerance)
    before = sum(source.stat().st_size for source in sources)
    with working("Writing"):
        after = sum(file.stat().st_size for file in save_atomically(result, output))

    if arguments.json:
        report: dict[str, Any] = {"output": str(output), "changed": changed}
        if checked:
            report |= dataclasses.asdict(checked)
        else:
            report |= {field.name: None for field in dataclasses.fields(Check)}
        report |= {"tolerance": tolerance, "bytes_before": before, "bytes_after": after}
        report["layers"] = [dataclasses.asdict(choice) for choice in choices]
        print_json(report | {"nodes": [dataclasses.asdict(each) for each in outcome.decisions]})
        return
    print_decisions(outcome.decisions)
    if choices:
        print_choices(choices)
    if checked:
        print_check(checked, tolerance)
    else:
        say("Not checked.")
    if not changed:
        say("Nothing changed: the output is the same model as the original.")
    say(f"Wrote {output}: size {after:,} bytes, {after / before:.0%} of the original's {before:,}.")
