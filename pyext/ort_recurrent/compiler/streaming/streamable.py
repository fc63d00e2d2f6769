"""Turn a whole-sequence model into one that runs in chunks."""

import copy
import json
from collections.abc import Collection, Iterable

import onnx
import onnx_ir as ir

from ort_recurrent.base.precision import WeightType
from ort_recurrent.base.state_metadata import StatePair
from ort_recurrent.base.timing_metadata import KEY as TIMING_KEY
from ort_recurrent.base.timing_metadata import TIME_AXES_KEY, write_timing
from ort_recurrent.compiler.editing.editor import Editor, Settings
from ort_recurrent.compiler.graph.model_files import ModelLike, load_model
from ort_recurrent.compiler.graph.nodes import Declined
from ort_recurrent.compiler.graph.symbols import new_size
from ort_recurrent.compiler.loops.node_ports import ports_of
from ort_recurrent.compiler.pipeline import Restructured, compile_model
from ort_recurrent.compiler.streaming.chunk_windows import WindowChunker
from ort_recurrent.compiler.streaming.expose_state import StateExposer
from ort_recurrent.compiler.streaming.find_time import (
    InputAxis,
    candidates_for_time,
    has_window_on_one_entry,
    step_counts,
)
from ort_recurrent.compiler.streaming.follow_chunks import (
    ChunkProof,
    NotStreamable,
    blaming,
    check_goes_on,
)


def make_streamable(
    model: ModelLike, *, weights: WeightType | None = None, keep_float: Collection[str] = ()
) -> onnx.ModelProto:
    """Return the rewritten model with its hidden state as further inputs and outputs.

    Run through `Stream`, chunks of any length give what the whole sequence gives, starting from the
    model's own initial state. If it looks some frames ahead, outputs come late, and `Stream.flush`
    returns the last. Raises ValueError, naming the node, if it mixes steps other than in forward
    recurrences, convolutions and pools. ``weights`` and ``keep_float`` are as for `rewrite`.
    """
    settings = Settings(weights, keep_float, for_streaming=True)
    original = load_model(model)
    if any(entry.key == TIMING_KEY for entry in original.metadata_props):
        raise ValueError("the model is streamable already; start from the original model")
    try:
        outcome = compile_model(original, settings, expose_state=_expose_state)
    except Declined as declined:
        raise ValueError(f"the model cannot be streamed: {declined}") from None
    return outcome.model or copy.deepcopy(original)


def _expose_state(restructured: Restructured) -> tuple[Editor, dict[str, StatePair]]:
    editor = restructured(lambda editor: None)
    counts = step_counts(editor)
    if set(counts.values()) == {1}:
        exposer = _expose_single_steps(editor, counts)
    else:
        exposer = _expose_chunks(_only_proof(restructured, candidates_for_time(editor, counts)))
    exposer.editor.refresh()
    return exposer.editor, exposer.pairs


def _prove(restructured: Restructured, time: InputAxis) -> ChunkProof:
    """Prove that the model streams along this axis of an input, or raise NotStreamable."""
    (index, axis), steps = time, new_size()

    def name_time(editor: Editor) -> None:
        editor.facts.share_size(editor.model.graph.inputs[index], axis, steps)

    return ChunkProof(restructured(name_time), steps)


def _only_proof(restructured: Restructured, candidates: list[list[InputAxis]]) -> ChunkProof:
    """Return the proof for the one axis that streams, in the first group that has any."""
    failures = []
    for group in candidates:
        proofs = []
        for axis in group:
            try:
                proofs.append(_prove(restructured, axis))
            except NotStreamable as error:
                failures.append(error)
        if len(proofs) > 1:
            raise ValueError(
                "the model could be streamed along several axes; give all but time a fixed size"
            )
        if proofs:
            return proofs[0]
    raise failures[0]


def _expose_chunks(proof: ChunkProof) -> StateExposer:
    exposer, masks = StateExposer(proof.editor), {}
    if proof.plan.windows:
        chunker = WindowChunker(proof, exposer)
        proof.editor.model.metadata_props[TIMING_KEY] = write_timing(chunker.run())
        masks = chunker.masks
    else:
        inputs = [value for value in exposer.graph.inputs if value in proof.frames]
        axes = {value.name: proof.frames[value].axis for value in inputs}
        proof.editor.model.metadata_props[TIME_AXES_KEY] = json.dumps(axes)
    for node, row_order in proof.recurrences.items():
        with blaming(node):
            exposer.expose(node, row_order, masks.get(node))
    return exposer


def _expose_single_steps(editor: Editor, nodes: Iterable[ir.Node]) -> StateExposer:
    """Expose the state of a model that was exported with one fixed step."""
    exposer = StateExposer(editor)
    for node in editor.model.graph:
        with blaming(node):
            if has_window_on_one_entry(editor.facts, node):
                raise Declined(
                    "it has a window on an axis of size one, which may be time; "
                    "export the model with a free axis of time"
                )
    for node in nodes:
        with blaming(node):
            ports = ports_of(editor, node)
            assert ports is not None
            check_goes_on(editor.facts, node, ports)
            starts = [editor.facts(state.initial) for state in ports.states]
            if not all(fact.load or fact.fill is not None for fact in starts):
                raise Declined("it takes one step, from a state that the model is already given")
            exposer.expose(node)
    return exposer
