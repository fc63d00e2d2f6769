"""Turn a whole-sequence model into one that runs in chunks."""

import copy
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir

from ort_recurrent.base.precision import WeightType
from ort_recurrent.base.state_metadata import StatePair
from ort_recurrent.base.timing_metadata import KEY as TIMING_KEY
from ort_recurrent.base.timing_metadata import TIME_AXES_KEY, write_timing
from ort_recurrent.compiler.editing.editor import Editor, Settings
from ort_recurrent.compiler.graph.model_files import ModelLike, load_model
from ort_recurrent.compiler.graph.nodes import Declined
from ort_recurrent.compiler.graph.symbols import Int, new_size
from ort_recurrent.compiler.loops.node_ports import ports_of
from ort_recurrent.compiler.ops import arguments as args
from ort_recurrent.compiler.pipeline import Restructured, compile_model
from ort_recurrent.compiler.streaming.chunk_windows import WindowChunker
from ort_recurrent.compiler.streaming.expose_state import StateExposer
from ort_recurrent.compiler.streaming.find_time import (
    candidates_for_time,
    fixed_axes,
    has_window_on_one_entry,
    sizes_behind,
    step_counts,
)
from ort_recurrent.compiler.streaming.follow_chunks import (
    NO_STEPS,
    ChunkProof,
    NothingToStream,
    NotStreamable,
    blaming,
    check_goes_on,
)
from ort_recurrent.compiler.streaming.free_time import free_time

# Each costs a rewrite of the model.
_MOST_AXES_TO_TRY = 16

Axes = Mapping[int, int]  # by the index of an input


def make_streamable(
    model: ModelLike,
    *,
    time: Mapping[str, int] | None = None,
    weights: WeightType | None = None,
    keep_float: Collection[str] = (),
) -> onnx.ModelProto:
    """Return the rewritten model with its hidden state as further inputs and outputs.

    Run through `Stream`, chunks of any length give what the whole sequence gives, starting from the
    model's own initial state. If it looks some frames ahead, outputs come late, and `Stream.flush`
    returns the last. Raises ValueError, naming the node, if a frame may depend on any later one.

    ``time`` maps inputs to their axis of time, which may be fixed, where the model does not show
    it. ``weights`` and ``keep_float`` are as for `rewrite`.
    """
    settings = Settings(weights, keep_float, for_streaming=True)
    original = load_model(model)
    if any(entry.key == TIMING_KEY for entry in original.metadata_props):
        raise ValueError("the model is streamable already; start from the original model")
    try:
        outcome = compile_model(original, settings, expose_state=partial(_expose_state, time))
    except Declined as declined:
        raise ValueError(f"the model cannot be streamed: {declined}") from None
    return outcome.model or copy.deepcopy(original)


def _expose_state(
    time: Mapping[str, int] | None, restructured: Restructured
) -> tuple[Editor, dict[str, StatePair]]:
    editor = restructured(lambda editor: None)
    counts = step_counts(editor)
    if time:
        exposer = _expose_chunks(_prove(restructured, _named_axes(editor, time)))
    elif set(counts.values()) == {1}:
        exposer = _expose_single_steps(editor, counts)
    else:
        exposer = _expose_chunks(_find_proof(restructured, editor, counts))
    exposer.editor.refresh()
    return exposer.editor, exposer.pairs


def _named_axes(editor: Editor, time: Mapping[str, int]) -> Axes:
    inputs, axes = [value.name for value in editor.model.graph.inputs], {}
    for name, axis in time.items():
        if name not in inputs:
            raise ValueError(f"time= names {name!r}, but the model's inputs are {inputs}")
        rank = editor.facts(editor.model.graph.inputs[inputs.index(name)]).rank or 0
        if not isinstance(axis, int | np.integer) or not -rank <= axis < rank:
            raise ValueError(f"time= gives {name!r} the axis {axis!r}, but it declares {rank} axes")
        axes[inputs.index(name)] = int(axis) % rank
    return axes


def _prove(restructured: Restructured, axes: Axes) -> ChunkProof:
    """Prove that the model streams along these axes of its inputs, or raise NotStreamable."""
    steps, fixed = new_size(), dict[int, int]()

    def name_free_axes(editor: Editor) -> None:
        for index, axis in axes.items():
            value = editor.model.graph.inputs[index]
            if isinstance(args.shape_of(editor.facts, value)[axis], int):
                fixed[index] = axis
            else:
                editor.facts.share_size(value, axis, steps)

    editor = restructured(name_free_axes)
    if fixed:
        free_time(editor, fixed, steps)
    return ChunkProof(editor, steps)


def _find_proof(
    restructured: Restructured, editor: Editor, counts: dict[ir.Node, Int]
) -> ChunkProof:
    """Return the proof for the one axis that is clearly time, and streams."""
    failures: list[NotStreamable] = []

    def proofs_for(candidates: Sequence[Axes]) -> list[tuple[Axes, ChunkProof]]:
        proofs = []
        for axes in candidates[:_MOST_AXES_TO_TRY]:
            try:
                proofs.append((axes, _prove(restructured, axes)))
            except NotStreamable as error:
                failures.append(error)
        return proofs

    def choices(proofs: list[tuple[Axes, ChunkProof]]) -> str:
        inputs = editor.model.graph.inputs
        named = ({inputs[i].name: axis for i, axis in axes.items()} for axes, _ in proofs)
        return " or ".join(f"time={each}" for each in named)

    def the_only(proofs: list[tuple[Axes, ChunkProof]]) -> ChunkProof:
        if len(proofs) > 1:
            raise ValueError(
                f"the model could be streamed along several axes; pass {choices(proofs)}"
            )
        return proofs[0][1]

    for group in candidates_for_time(editor, counts):
        if proofs := proofs_for([dict([axis]) for axis in group]):
            return the_only(proofs)
    if all(isinstance(failure, NothingToStream) for failure in failures):
        candidates = fixed_axes(editor)
        # Beside a recurrence of one step, the others may step through a frame's own axes.
        if counts and 1 not in counts.values():
            stepped = [
                axes for axes in candidates[:_MOST_AXES_TO_TRY] if _moves_steps(restructured, axes)
            ]
            if proofs := proofs_for(stepped):
                # Where one input's axis is enough, another's of the same size is a coincidence.
                fewest = min(len(axes) for axes, _ in proofs)
                return the_only([proof for proof in proofs if len(proof[0]) == fewest])
            candidates = [axes for axes in candidates if axes not in stepped]
        if proofs := proofs_for(candidates):
            raise ValueError(
                f"no free axis and no recurrence shows which axis is time; pass {choices(proofs)}"
            )
    telling = (failure for failure in failures if not isinstance(failure, NothingToStream))
    raise next(telling, NothingToStream(f"the model cannot be streamed: {NO_STEPS}"))


def _moves_steps(restructured: Restructured, axes: Axes) -> bool:
    """Return whether some recurrence's number of steps follows these fixed axes."""
    editor = restructured(lambda editor: None)
    free_time(editor, axes, steps := new_size())
    return steps in sizes_behind(editor, list(step_counts(editor).values()))


def _expose_chunks(proof: ChunkProof) -> StateExposer:
    exposer, masks = StateExposer(proof.editor), {}
    if proof.plan.looks_back:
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
