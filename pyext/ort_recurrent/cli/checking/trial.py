"""Runs the original model, in stock ONNX Runtime if possible, to get the reference outputs."""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
import onnxruntime as ort

from ort_recurrent.base import state_metadata
from ort_recurrent.base.find_state import find_state
from ort_recurrent.base.probe_options import CPU
from ort_recurrent.base.state_evidence import evidence_of_run
from ort_recurrent.base.state_metadata import from_user, output_names, read_pairs
from ort_recurrent.cli.checking.branches import Branch, unreached_branches
from ort_recurrent.cli.checking.child_process import ChildError, call_in_child
from ort_recurrent.cli.checking.frames import Outputs, make_frames, metadata_in, run_frames, seeded
from ort_recurrent.cli.checking.given_inputs import GivenInputs, read_inputs
from ort_recurrent.cli.checking.trial_inputs import compared_constants, working_inputs
from ort_recurrent.compiler.graph.model_files import load_model, serialize
from ort_recurrent.compiler.pipeline import evidence_in
from ort_recurrent.runtime.session_options import extension_op_in, register_extensions
from ort_recurrent.runtime.sessions.session import UnchangedSession
from ort_recurrent.runtime.streams.model import Arrays, input_ports
from ort_recurrent.runtime.streams.source import draws


@dataclass(frozen=True)
class Trial:
    frames: list[Arrays]
    pairs: dict[str, str]  # the output that feeds each state input
    outputs: list[Outputs]
    unreached_branches: list[Branch] | None
    stock_failure: str | None = None  # why the original ran under `enable` instead

    @property
    def shapes(self) -> dict[str, list[int]]:
        return {name: list(value.shape) for name, value in self.frames[0].items()}


def stock_session(
    source: Path | bytes, model: onnx.ModelProto, options: ort.SessionOptions
) -> ort.InferenceSession:
    register_extensions(extension_op_in(model), options)
    return ort.InferenceSession(source, options, [CPU])


def _found_pairs(
    model: onnx.ModelProto, metadata: Mapping[str, str], feeds: Arrays, outputs: Outputs
) -> dict[str, str]:
    """Return the state, given the rewritten model's metadata and the shapes of a real run."""
    has_record = state_metadata.KEY in metadata
    in_graph = None if has_record or len(feeds) < 2 else evidence_in(model)
    optional = (tensor.name for tensor in model.graph.initializer)
    evidence = evidence_of_run(feeds, outputs, in_graph, optional, has_record)
    pairs = output_names(find_state(evidence, read_pairs(metadata)))
    # A state that grows is not carried.
    return {
        n: output for n, output in pairs.items() if evidence.inputs[n] == evidence.outputs[output]
    }


def first_inputs(
    arguments: argparse.Namespace, model: onnx.ModelProto, session: ort.InferenceSession
) -> tuple[GivenInputs, Arrays]:
    """Return what --inputs gives, and the inputs of a first run, of which the rest are made up."""
    given = GivenInputs()
    if arguments.inputs:
        given = read_inputs(arguments.inputs, input_ports(session))
    return given, working_inputs(session, given.frame(0), arguments.dim, compared_constants(model))


def _run(
    arguments: argparse.Namespace, metadata: Mapping[str, str], trace_branches: bool, stock: bool
) -> Trial:
    original = load_model(arguments.model)
    model = seeded(original)

    def new_session() -> ort.InferenceSession:
        if not stock:
            return UnchangedSession(model)
        source = arguments.model if model is original else serialize(model) or arguments.model
        options = ort.SessionOptions()
        # Without VNNI, ORT's sums of int8 would saturate, and ours are exact.
        options.add_session_config_entry("session.x64quantprecision", "1")
        return stock_session(source, model, options)

    session = new_session()
    given, feeds = first_inputs(arguments, model, session)
    (outputs,) = run_frames(session, [feeds], {})
    if arguments.state:
        pairs = from_user(dict(arguments.state), feeds, outputs, "--state")
    else:
        pairs = _found_pairs(model, metadata, feeds, outputs)
    # Frames that the user gave are never replaced by an output.
    pairs = {name: output for name, output in pairs.items() if name not in given.stacked}
    frames = make_frames(feeds, outputs, pairs, given)
    unreached = unreached_branches(model, frames, pairs) if trace_branches else None
    if draws(session):
        session = new_session()  # the runs above have used up draws
    return Trial(frames, pairs, run_frames(session, frames, pairs), unreached)


def run_original(
    arguments: argparse.Namespace, rewritten: onnx.ModelProto, *, trace_branches: bool = False
) -> Trial:
    """Run the model that the command names. ``rewritten`` only tells which inputs are state."""
    metadata = metadata_in(rewritten)
    try:
        return call_in_child(_run, arguments, metadata, trace_branches, True)
    except ChildError as error:
        stock_failure = str(error)
    try:
        trial = call_in_child(_run, arguments, metadata, trace_branches, False)
    except ChildError as error:
        raise ValueError(f"could not run the original model: {error}") from None
    return replace(trial, stock_failure=stock_failure)
