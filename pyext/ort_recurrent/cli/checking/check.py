"""Checks a rewritten model against the original, and reports what the check covered."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass

import onnx
import onnxruntime as ort

from ort_recurrent.base.state_metadata import for_user
from ort_recurrent.cli.checking.branches import Branch
from ort_recurrent.cli.checking.exposed_state import (
    exposed_pairs,
    run_and_flush,
    run_padded,
    sizes_for_a_check,
    timing_in,
    zero_state,
)
from ort_recurrent.cli.checking.frames import Outputs, has_values, largest_error, run_frames, seeded
from ort_recurrent.cli.checking.trial import Trial, run_original
from ort_recurrent.cli.terminal import say, shapes_text
from ort_recurrent.runtime.sessions.session import UnchangedSession
from ort_recurrent.runtime.streams.model import Arrays

_FRAMES_TO_TIME = 8


@dataclass(frozen=True)
class Check:
    """The result of a check. The fields are those of the JSON report."""

    inputs: dict[str, list[int]]
    error: float
    reference: str  # "stock", or "enable" if stock cannot run the original
    stock_failure: str | None
    frames: int
    state: dict[str, str]
    unreached_branches: list[Branch] | None  # None if that could not be found out

    @property
    def reference_text(self) -> str:
        return "the original under enable()" if self.stock_failure else "stock ONNX Runtime"


def reference_run(
    arguments: argparse.Namespace, original: onnx.ModelProto, result: onnx.ModelProto
) -> Trial:
    timing = timing_in(result) if arguments.streamable or arguments.stft else None
    if timing and not arguments.inputs and not arguments.dim:
        arguments = argparse.Namespace(
            **vars(arguments) | {"dim": sizes_for_a_check(timing, original)}
        )
    trial = run_original(arguments, result, trace_branches=True)
    if not has_values(trial.outputs):
        stock = f". In stock ONNX Runtime: {trial.stock_failure}" if trial.stock_failure else ""
        raise ValueError(
            f"on {shapes_text(trial.shapes)} every output is empty or not finite, which leaves "
            f"nothing to compare; supply other inputs with --inputs FILE.npz{stock}"
        )
    return trial


def _outputs_of(
    arguments: argparse.Namespace,
    trial: Trial,
    result: onnx.ModelProto,
    session: ort.InferenceSession,
    frames: list[Arrays],
) -> list[Outputs]:
    if arguments.streamable and (timing := timing_in(result)):
        is_one_block = len(frames) == 1
        padded = run_padded(session, timing, frames[0], trial.outputs[0]) if is_one_block else None
        return [padded] if padded else run_and_flush(session, timing, frames, trial.pairs)
    if arguments.streamable and (exposed := exposed_pairs(session, frames[0])):
        state = zero_state(session, exposed, frames[0])
        frames = [frame | state for frame in frames]
    return run_frames(session, frames, trial.pairs, list(trial.outputs[0]))


def call_to_time(
    arguments: argparse.Namespace, trial: Trial, result: onnx.ModelProto
) -> Callable[[], object]:
    """Return a call that runs the model as the check does, on one thread and a few frames."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session, frames = UnchangedSession(result, options), trial.frames[:_FRAMES_TO_TIME]
    return lambda: _outputs_of(arguments, trial, result, session, frames)


def check(arguments: argparse.Namespace, trial: Trial, result: onnx.ModelProto) -> Check:
    session = UnchangedSession(seeded(result))
    outputs = _outputs_of(arguments, trial, result, session, trial.frames)
    return Check(
        inputs=trial.shapes,
        error=largest_error(outputs, trial.outputs),
        reference="enable" if trial.stock_failure else "stock",
        stock_failure=trial.stock_failure,
        frames=len(trial.frames),
        state=for_user(trial.pairs),
        unreached_branches=trial.unreached_branches,
    )


def print_check(checked: Check, tolerance: float) -> None:
    if checked.stock_failure:
        say(
            "Only enable() could run the original, so the check compares the plugin with itself. "
            f"In stock ONNX Runtime: {checked.stock_failure}"
        )
    scope = shapes_text(checked.inputs)
    if checked.frames > 1:
        scope += f", over {checked.frames} frames"
    if checked.state:
        pairs = (f"{output} -> {name}" for output, name in checked.state.items())
        scope += f" with the state carried ({', '.join(pairs)})"
    say(
        f"Checked against {checked.reference_text} on {scope}: "
        f"the largest error is {checked.error:.2g} (tolerance {tolerance:g})."
    )
    if checked.unreached_branches is None:
        say("Could not tell which If branches the inputs reached.")
    for each in checked.unreached_branches or ():
        say(f"Not checked: the inputs never reached the {each.branch} of If {each.node!r}.")
