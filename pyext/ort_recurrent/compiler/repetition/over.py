"""`over_streams` and `over_frames`: a per-frame model's step, repeated along a new first axis."""

from collections.abc import Collection, Mapping

import onnx
import onnx_ir as ir

from ort_recurrent.base import state_metadata
from ort_recurrent.base.find_state import find_state
from ort_recurrent.base.messages import log_slow
from ort_recurrent.base.precision import WeightType
from ort_recurrent.base.state_metadata import (
    StatePair,
    from_user,
    output_names,
    read_pairs,
    write_pairs,
)
from ort_recurrent.base.state_names import names_match
from ort_recurrent.base.timing_metadata import read_timing
from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.editing.normalize import normalize
from ort_recurrent.compiler.graph.model_files import ModelLike, load_model
from ort_recurrent.compiler.graph.nodes import Declined
from ort_recurrent.compiler.loops.read_evidence import read_evidence
from ort_recurrent.compiler.pipeline import evidence_in, rewrite
from ort_recurrent.compiler.repetition.by_loop import repeat_by_loop
from ort_recurrent.compiler.repetition.by_ports import Repetition, repeat_by_ports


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
    original, shared = load_model(model), [shared] if isinstance(shared, str) else shared
    step = _rewritten(original, weights, keep_float)
    pairs = _state_pairs(original, step, state, shared)
    varying = _varying_inputs(step, shared, pairs)
    by_stream = {name: StatePair(pair.output, 0) for name, pair in pairs.items()}
    step.metadata_props[state_metadata.KEY] = write_pairs(by_stream)
    return _repeated(original, step, Repetition("streams", varying, carried={}))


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
    original, shared = load_model(model), [shared] if isinstance(shared, str) else shared
    step = _rewritten(original, weights, keep_float)
    pairs = _state_pairs(original, step, state, shared)
    if not pairs and state is None:
        raise ValueError(
            "no output is clearly the next value of an input. Pass state={output: input}, give "
            "the model state with make_streamable, or pass state={} to carry none"
        )
    varying = [name for name in _varying_inputs(step, shared, pairs) if name not in pairs]
    step.metadata_props[state_metadata.KEY] = write_pairs(pairs)
    return _repeated(original, step, Repetition("frames", varying, output_names(pairs)))


def _rewritten(model: ModelLike, weights: WeightType | None, keep: Collection[str]) -> ir.Model:
    try:
        return normalize(rewrite(model, weights=weights, keep_float=keep))
    except Declined as declined:
        raise ValueError(f"the model cannot be read: {declined}") from None


def _required_inputs(step: ir.Model) -> dict[str, ir.Value]:
    return {value.name or "": value for value in step.graph.inputs if not value.is_initializer()}


def _state_pairs(
    original: onnx.ModelProto,
    step: ir.Model,
    state: Mapping[str, str] | None,
    shared: Collection[str],
) -> dict[str, StatePair]:
    """Return the pairs that the caller gives, and those that are recorded or found besides."""
    if state is not None and not state:
        return {}
    inputs = _required_inputs(step)
    evidence = read_evidence(Editor(step))
    given = from_user(state or {}, inputs, evidence.outputs, "state=")
    for name, output in given.items():
        if not evidence.inputs[name].could_take(evidence.outputs[output]):
            raise ValueError(f"output {output!r} differs from input {name!r} in type or shape")
    recorded = read_pairs(step.metadata_props)
    known = {name: pair for name, pair in recorded.items() if pair.output not in given.values()}
    for name, output in given.items():
        known[name] = StatePair(output, recorded[name].batch_axis if name in recorded else None)
    if not evidence.has_record:
        evidence = evidence_in(original) or evidence

    def is_state(name: str, pair: StatePair) -> bool:
        # To share an input says that it is no state. That overrules a pair that only we made.
        is_ours = name not in given and not names_match(name, pair.output)
        return name in inputs and not (is_ours and name in shared)

    pairs = find_state(evidence, known)
    return {name: pair for name, pair in pairs.items() if is_state(name, pair)}


def _varying_inputs(step: ir.Model, shared: Collection[str], pairs: Collection[str]) -> list[str]:
    inputs = _required_inputs(step)
    for name in shared:
        if name not in inputs or name in pairs:
            raise ValueError(f"shared= names {name!r}, which is state or is not in {list(inputs)}")
    return [name for name in inputs if name not in shared]


def _repeated(original: onnx.ModelProto, step: ir.Model, repetition: Repetition) -> onnx.ModelProto:
    timing = read_timing(step.metadata_props)
    if timing and timing.is_late:
        raise ValueError("the model's outputs come late, so its steps differ in their shapes")
    if not repetition.varying:
        raise ValueError(f"no input is left to count the {repetition.axis_name}")
    try:
        repeat_by_ports(step, repetition)
    except Declined as declined:
        log_slow(f"the {repetition.axis_name}", str(declined))
        # Programs hide the shapes that the original still proves.
        repeat_by_loop(step, repetition, read_evidence(Editor(normalize(original))).outputs)
    return ir.serde.serialize_model(step)
