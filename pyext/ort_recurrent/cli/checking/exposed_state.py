"""Runs a model whose hidden state `--streamable` has turned into inputs and outputs."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnxruntime as ort

from ort_recurrent.base.state_metadata import for_user, read_pairs
from ort_recurrent.base.timing_metadata import ModelTiming, read_timing
from ort_recurrent.cli.checking.frames import Outputs, metadata_in
from ort_recurrent.runtime.streams.first_state import first_state
from ort_recurrent.runtime.streams.model import Arrays, StreamModel
from ort_recurrent.runtime.streams.source import metadata_of
from ort_recurrent.runtime.streams.stream import Stream

_STRIDES_IN_A_CHECK = 16


def timing_in(model: onnx.ModelProto) -> ModelTiming | None:
    return read_timing(metadata_in(model))


def sizes_for_a_check(timing: ModelTiming, original: onnx.ModelProto) -> list[tuple[str, int]]:
    """Return, as `--dim` would, a length of whole strides that is well past the look-ahead."""
    frames = _STRIDES_IN_A_CHECK * timing.stride + (timing.flush.frames if timing.flush else 0)
    dims = {value.name: value.type.tensor_type.shape.dim for value in original.graph.input}
    free = {name: axis for name, axis in timing.inputs.items() if dims[name][axis].dim_value < 1}
    return [(f"{name}:{axis}", frames) for name, axis in free.items()]


def run_and_flush(
    session: ort.InferenceSession,
    timing: ModelTiming,
    sequences: Sequence[Arrays],
    own_pairs: Mapping[str, str],
) -> list[Outputs]:
    """Return each sequence's whole outputs. The model's own state goes from each to the next."""
    pairs = exposed_pairs(session, sequences[0])
    stream, results = Stream(session, for_user(pairs)), []
    own_state: Arrays = {}
    for sequence in sequences:
        outputs = stream.step(sequence | own_state)
        for name, rest in stream.flush().items():
            frames = timing.outputs.get(name)
            outputs[name] = np.concatenate([outputs[name], rest], frames.axis) if frames else rest
        own_state = {name: outputs[output] for name, output in own_pairs.items()}
        results.append(outputs)
    return results


def run_padded(
    session: ort.InferenceSession, timing: ModelTiming, block: Arrays, expected: Outputs
) -> Outputs | None:
    """Run a block that is not whole strides, with zeros after it. None if it is whole strides."""
    padded = dict(block)
    for name, axis in timing.inputs.items():
        if not (missing := -block[name].shape[axis] % timing.stride):
            return None
        padded[name] = np.insert(block[name], [block[name].shape[axis]] * missing, 0, axis)
    (outputs,) = run_and_flush(session, timing, [padded], {})
    for name, frames in timing.outputs.items():
        outputs[name] = np.split(outputs[name], [expected[name].shape[frames.axis]], frames.axis)[0]
    return outputs


def exposed_pairs(session: ort.InferenceSession, original_feeds: Arrays) -> dict[str, str]:
    """Return the output for each state input that the original model did not have."""
    recorded = read_pairs(metadata_of(session))
    return {name: pair.output for name, pair in recorded.items() if name not in original_feeds}


def zero_state(session: ort.InferenceSession, pairs: Mapping[str, str], feeds: Arrays) -> Arrays:
    """Return zeros for the states, in the sizes that go with these inputs."""
    return first_state(StreamModel(session), pairs, feeds, {}, pairs).values
