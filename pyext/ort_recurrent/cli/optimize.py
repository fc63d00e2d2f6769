"""Rewrite a model, check it against stock ONNX Runtime, and only then write it."""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import onnx

from ort_recurrent.base.precision import WeightType
from ort_recurrent.cli.auto_weights import AUTO, Choice, choose_weights, print_choices
from ort_recurrent.cli.checking.check import Check, check, print_check, reference_run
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
from ort_recurrent.compiler.streaming.streamable import make_streamable

TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 3e-2, "int16": 5e-3, "int8": 1e-1}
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
    output: Path = arguments.output
    weights = _fixed_weights(arguments)
    if arguments.shared and not arguments.over:
        raise ValueError("--shared goes with --over")
    with working("Rewriting"):
        original = load_model(arguments.model)
        sources = [arguments.model, *external_files(arguments.model)]
        _refuse_bad_output(output, [*sources, arguments.inputs] if arguments.inputs else sources)
        outcome = compile_model(original, Settings(weights, arguments.keep_float))
        result, changed = outcome.model or original, outcome.model is not None
        if arguments.streamable:
            result = make_streamable(original, weights=weights, keep_float=arguments.keep_float)
            changed = changed or result.graph.input != original.graph.input
    tolerance, checked = _tolerance(arguments, original), None
    choices: list[Choice] = []
    if not arguments.no_check:
        with working("Checking"):
            trial = reference_run(arguments, result)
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
