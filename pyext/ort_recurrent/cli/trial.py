"""Running the original model, in stock ONNX Runtime if it can, for the answers to compare with."""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
import onnxruntime as ort

from ort_recurrent.base.providers import CPU
from ort_recurrent.base.state_metadata import read_pairs
from ort_recurrent.cli.branches import Branch, unreached_branches
from ort_recurrent.cli.child_process import ChildError, call_in_child
from ort_recurrent.cli.compared_constants import compared_constants
from ort_recurrent.cli.frames import Outputs, find_pairs, make_frames, run_frames
from ort_recurrent.cli.given_inputs import GivenInputs, read_inputs
from ort_recurrent.cli.trial_inputs import input_ports, working_inputs
from ort_recurrent.graph.model_files import load_model
from ort_recurrent.runtime.session import UnchangedSession
from ort_recurrent.runtime.session_options import extension_op_in, register_extensions
from ort_recurrent.runtime.stream_model import Arrays


@dataclass(frozen=True)
class Trial:
    frames: list[Arrays]
    pairs: dict[str, str]  # the state, from output to input
    outputs: list[Outputs]
    unreached_branches: list[Branch] | None
    stock_failure: str | None = None  # why the original ran under `enable` instead

    @property
    def shapes(self) -> dict[str, list[int]]:
        return {name: list(value.shape) for name, value in self.frames[0].items()}


def stock_session(
    path: Path, model: onnx.ModelProto, options: ort.SessionOptions
) -> ort.InferenceSession:
    register_extensions(extension_op_in(model), options)
    return ort.InferenceSession(path, options, [CPU])


def _chosen_pairs(pairs: Mapping[str, str], feeds: Arrays, outputs: Outputs) -> dict[str, str]:
    for output, name in pairs.items():
        if output not in outputs or name not in feeds:
            raise ValueError(
                f"--state pairs {output!r} with {name!r}, but the model's outputs are "
                f"{list(outputs)} and its inputs {list(feeds)}"
            )
    return dict(pairs)


def _run(
    arguments: argparse.Namespace, recorded: Mapping[str, str], trace_branches: bool, stock: bool
) -> Trial:
    model = load_model(arguments.model)
    if stock:
        session = stock_session(arguments.model, model, ort.SessionOptions())
    else:
        session = UnchangedSession(model)
    given = GivenInputs()
    if arguments.inputs:
        given = read_inputs(arguments.inputs, input_ports(session))
    feeds = working_inputs(session, given.frame(0), arguments.dim, compared_constants(model))
    (outputs,) = run_frames(session, [feeds], {})
    if arguments.state:
        pairs = _chosen_pairs(dict(arguments.state), feeds, outputs)
    else:
        pairs = find_pairs(feeds, outputs, recorded)
    # Frames that the user gave are never replaced by an output.
    pairs = {output: name for output, name in pairs.items() if name not in given.stacked}
    frames = make_frames(feeds, outputs, pairs, given)
    unreached = unreached_branches(model, frames, pairs) if trace_branches else None
    return Trial(frames, pairs, run_frames(session, frames, pairs), unreached)


def run_original(
    arguments: argparse.Namespace, rewritten: onnx.ModelProto, *, trace_branches: bool = False
) -> Trial:
    """Run the model that the command names. ``rewritten`` only tells which inputs are state."""
    metadata = {entry.key: entry.value for entry in rewritten.metadata_props}
    recorded = {pair.output: name for name, pair in read_pairs(metadata).items()}
    try:
        return call_in_child(_run, arguments, recorded, trace_branches, True)
    except ChildError as error:
        stock_failure = str(error)
    try:
        trial = call_in_child(_run, arguments, recorded, trace_branches, False)
    except ChildError as error:
        raise ValueError(f"could not run the original model: {error}") from None
    return replace(trial, stock_failure=stock_failure)
