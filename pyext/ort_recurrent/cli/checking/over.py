"""Builds the model for `optimize --over`, and checks it against one that takes single steps."""

import argparse

import numpy as np
import onnx

from ort_recurrent.base.state_metadata import output_names, read_pairs
from ort_recurrent.cli.checking.exposed_state import exposed_pairs, zero_state
from ort_recurrent.cli.checking.frames import largest_error, metadata_in, run_frames, seeded
from ort_recurrent.cli.checking.trial import Trial
from ort_recurrent.compiler.repetition.over import over_frames, over_streams
from ort_recurrent.runtime.sessions.session import UnchangedSession
from ort_recurrent.runtime.streams.repeated import stacked


def repeated_model(arguments: argparse.Namespace, step: onnx.ModelProto) -> onnx.ModelProto:
    repeat = over_frames if arguments.over == "frames" else over_streams
    return repeat(step, dict(arguments.state) or None, shared=arguments.shared)


def check_repeated(
    arguments: argparse.Namespace,
    trial: Trial,
    step: onnx.ModelProto,
    repeated: onnx.ModelProto,
    tolerance: float,
) -> None:
    """Give the repeated model the trial's frames in one call, and compare it with single steps.

    Over streams, each frame is a stream of its own, with the state that the frames before it left.
    """
    single, frames = UnchangedSession(seeded(step)), trial.frames
    pairs = output_names(read_pairs(metadata_in(repeated)))
    if arguments.streamable and (exposed := exposed_pairs(single, frames[0])):
        frames = [frames[0] | zero_state(single, exposed, frames[0]), *frames]
    frames = [frame | {name: frames[0][name] for name in arguments.shared} for frame in frames]
    outputs = run_frames(single, frames, pairs)
    rows = [frames[0]]
    for frame, before in zip(frames[1:], outputs, strict=False):
        rows.append(frame | {name: before[output] for name, output in pairs.items()})

    feeds, expected = stacked(rows), stacked(outputs)
    repeats = {port.name for port in single.get_inputs()} - set(arguments.shared)
    if arguments.over == "frames":
        repeats -= set(pairs)
        expected |= {output: outputs[-1][output] for output in pairs.values()}
    feeds |= {name: np.asarray(value) for name, value in rows[0].items() if name not in repeats}
    (actual,) = run_frames(UnchangedSession(seeded(repeated)), [feeds], {})
    if not (error := largest_error(actual, expected)) <= tolerance:
        raise ValueError(
            f"over {arguments.over}, the outputs differ by {error:.3g} from those of single steps; "
            "nothing was written"
        )
