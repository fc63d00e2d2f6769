"""`over_streams` and `over_frames`: a per-frame model's step, repeated along a new first axis."""

import dataclasses
from collections.abc import Collection, Mapping

import onnx
import onnx_ir as ir

from ort_recurrent.base import state_metadata
from ort_recurrent.base.log import log_slow
from ort_recurrent.base.precision import WeightType
from ort_recurrent.base.state_metadata import StatePair, names_match, read_pairs, write_pairs
from ort_recurrent.base.timing_metadata import read_timing
from ort_recurrent.editing.normalize import normalize
from ort_recurrent.graph.model_files import ModelLike
from ort_recurrent.graph.nodes import Declined
from ort_recurrent.transforms.repetition import Repetition, repeat_by_ports, repeat_by_scan
from ort_recurrent.transforms.rewriter import rewrite


def over_streams(
    model: ModelLike,
    state: Mapping[str, str] | None = None,
    *,
    shared: Collection[str] = (),
    weights: WeightType | None = None,
    keep_float: Collection[str] = (),
) -> onnx.ModelProto:
    """Return the rewritten model, made to step many independent streams in one call.

    Every output, and every input but those in ``shared``, gets a first axis named "streams". The
    states do too. ``state`` maps outputs to inputs, for the metadata, where that is not clear.
    """
    step = _rewritten(model, weights, keep_float)
    pairs = _state_pairs(step, state)
    varying = _varying_inputs(step, shared, pairs)
    _record(step, {name: StatePair(pair.output, 0) for name, pair in pairs.items()})
    return _repeated(step, Repetition("streams", varying, carried={}))


def over_frames(
    model: ModelLike,
    state: Mapping[str, str] | None = None,
    *,
    shared: Collection[str] = (),
    weights: WeightType | None = None,
    keep_float: Collection[str] = (),
) -> onnx.ModelProto:
    """Return the rewritten model, made to run many frames of one stream in one call.

    The states keep their shapes, and are carried from frame to frame. Every other output, and every
    other input but those in ``shared``, gets a first axis named "frames". ``state`` maps outputs to
    inputs, where that is not clear.
    """
    step = _rewritten(model, weights, keep_float)
    pairs = _state_pairs(step, state)
    if not pairs and state is None:
        raise ValueError(
            "no output is clearly the next value of an input. Pass state={output: input}, give "
            "the model state with make_streamable, or pass state={} to carry none"
        )
    varying = [name for name in _varying_inputs(step, shared, pairs) if name not in pairs]
    _record(step, pairs)
    carried = {name: pair.output for name, pair in pairs.items()}
    return _repeated(step, Repetition("frames", varying, carried))


def _rewritten(model: ModelLike, weights: WeightType | None, keep: Collection[str]) -> ir.Model:
    try:
        return normalize(rewrite(model, weights=weights, keep_float=keep))
    except Declined as declined:
        raise ValueError(f"the model cannot be read: {declined}") from None


def _required_inputs(step: ir.Model) -> dict[str, ir.Value]:
    return {value.name or "": value for value in step.graph.inputs if not value.is_initializer()}


def _could_feed(output: ir.Value, state: ir.Value) -> bool:
    if output.dtype != state.dtype:
        return False
    if not output.shape or not state.shape:  # ORT does not hold a value to a scalar's shape
        return True
    if len(output.shape) != len(state.shape):
        return False
    sizes = zip(output.shape, state.shape, strict=True)
    return all(a == b for a, b in sizes if isinstance(a, int) and isinstance(b, int))


def _state_pairs(step: ir.Model, state: Mapping[str, str] | None) -> dict[str, StatePair]:
    """Return the pairs that the caller gives, and then those that the record or the names do."""
    inputs = _required_inputs(step)
    outputs = {value.name or "": value for value in step.graph.outputs}
    recorded = {
        name: pair
        for name, pair in read_pairs(step.metadata_props).items()
        if name in inputs and pair.output in outputs
    }
    if state is None:
        return _pairs_by_name(inputs, outputs, recorded) | recorded
    pairs = {name: pair for name, pair in recorded.items() if state and pair.output not in state}
    for output, name in state.items():
        if name not in inputs or output not in outputs:
            raise ValueError(
                f"state= pairs output {output!r} with input {name!r}, but the model's outputs "
                f"are {list(outputs)} and its inputs {list(inputs)}"
            )
        if list(state.values()).count(name) > 1:
            raise ValueError("state= feeds one input from two outputs")
        if not _could_feed(outputs[output], inputs[name]):
            raise ValueError(f"output {output!r} differs from input {name!r} in type or shape")
        pairs[name] = dataclasses.replace(recorded.get(name, StatePair(output)), output=output)
    return pairs


def _pairs_by_name(
    inputs: Mapping[str, ir.Value],
    outputs: Mapping[str, ir.Value],
    recorded: Mapping[str, StatePair],
) -> dict[str, StatePair]:
    taken = {pair.output for pair in recorded.values()}
    pairs = {}
    # The first input is the signal, although "audio_in" and "audio_out" are named like a state.
    for name in list(inputs)[1:]:
        found = [
            output
            for output, value in outputs.items()
            if output not in taken
            and names_match(name, output)
            and _could_feed(value, inputs[name])
        ]
        if name not in recorded and len(found) == 1:
            pairs[name] = StatePair(found[0])
            taken.add(found[0])
    return pairs


def _varying_inputs(step: ir.Model, shared: Collection[str], pairs: Collection[str]) -> list[str]:
    inputs = _required_inputs(step)
    names = [shared] if isinstance(shared, str) else list(shared)
    for name in names:
        if name not in inputs or name in pairs:
            raise ValueError(f"shared= names {name!r}, which is state or is not in {list(inputs)}")
    return [name for name in inputs if name not in names]


def _record(step: ir.Model, pairs: Mapping[str, StatePair]) -> None:
    step.metadata_props[state_metadata.KEY] = write_pairs(pairs)


def _repeated(step: ir.Model, repetition: Repetition) -> onnx.ModelProto:
    timing = read_timing(step.metadata_props)
    if timing and timing.is_late:
        raise ValueError("the model's outputs come late, so its steps differ in their shapes")
    if not repetition.varying:
        raise ValueError(f"no input is left to count the {repetition.axis_name}")
    try:
        repeat_by_ports(step, repetition)
    except Declined as declined:
        log_slow(f"the {repetition.axis_name}", str(declined))
        repeat_by_scan(step, repetition)
    return ir.serde.serialize_model(step)
