"""Turning a whole-sequence model into one that runs in chunks."""

import copy
from collections.abc import Collection

import onnx
import onnx_ir as ir

from ort_recurrent.base.precision import WeightType, check_weight_type
from ort_recurrent.base.signatures import QUANTIZED_LSTM
from ort_recurrent.editing.editor import Editor
from ort_recurrent.editing.normalize import normalize
from ort_recurrent.graph.model_files import ModelLike, load_model
from ort_recurrent.graph.nodes import Declined, describe, op_of
from ort_recurrent.graph.symbols import Expr, Int, new_size
from ort_recurrent.recurrence.ports import ports_of
from ort_recurrent.recurrence.state_pairs import find_state_pairs
from ort_recurrent.transforms.expose_state import StateExposer
from ort_recurrent.transforms.follow_chunks import ChunkProof, NotStreamable, blaming
from ort_recurrent.transforms.rewriter import finish, restructure


def make_streamable(
    model: ModelLike, *, weights: WeightType | None = None, keep_float: Collection[str] = ()
) -> onnx.ModelProto:
    """Return the rewritten model with its hidden state as further inputs and outputs.

    Run through `Stream`, chunks of any length give what the whole sequence gives, starting from the
    model's own initial state. Raises ValueError, naming the node, if the model looks ahead or mixes
    steps outside its recurrent nodes. ``weights`` and ``keep_float`` are as for `rewrite`.
    """
    check_weight_type(weights)
    original = load_model(model)
    try:
        return _with_exposed_state(original, weights, keep_float)
    except Declined as declined:
        raise ValueError(f"the model cannot be streamed: {declined}") from None


def _with_exposed_state(
    original: onnx.ModelProto, weights: WeightType | None, keep_float: Collection[str]
) -> onnx.ModelProto:
    editors = [
        _restructured(original, axis, weights)
        for axis in _time_axes(_restructured(original, None, weights)[0])
    ]
    proofs, failures = [], []
    for editor, steps in editors:
        try:
            proofs.append(ChunkProof(editor, steps))
        except NotStreamable as error:
            failures.append(error)
    if not proofs:
        raise failures[0]
    if len(proofs) > 1:
        raise ValueError(
            "the model could be streamed along several axes; give all but time a fixed size"
        )
    editor = proofs[0].editor
    exposer = StateExposer(editor)
    for node, row_order in proofs[0].recurrences.items():
        with blaming(node):
            exposer.expose(node, row_order)
    editor.tidy()
    pairs = find_state_pairs(editor) | exposer.pairs
    return finish(editor, pairs, weights, keep_float) or copy.deepcopy(original)


def _restructured(
    original: onnx.ModelProto, time: tuple[int, int] | None, weights: WeightType | None
) -> tuple[Editor, Expr]:
    """Return the model with our ops in it, and the size of the axis ``time`` of its inputs."""
    editor, steps = Editor(normalize(original), keeps_every_state=True), new_size()
    if time is not None:
        editor.facts.share_size(editor.model.graph.inputs[time[0]], time[1], steps)
    restructure(editor, weights)
    return editor, steps


def _time_axes(editor: Editor) -> list[tuple[int, int]]:
    """Return each input and free axis that some recurrence steps along."""
    graph, facts = editor.model.graph, editor.facts
    axes = {
        dim: (index, axis)
        for index, value in enumerate(graph.inputs)
        for axis, dim in enumerate(facts(value).shape or ())
        if isinstance(dim, Expr)
    }
    counts: dict[Int, ir.Node] = {}
    for node in list(graph):
        with blaming(node):
            if op_of(node) == QUANTIZED_LSTM:
                raise Declined(
                    "it takes one scale from all steps of a call, so chunks would round "
                    "differently; with weights='int8' each step has its own"
                )
            ports = ports_of(editor, node)
            if ports is not None and ports.stepped:
                if ports.steps is None:
                    raise Declined(f"the rank of {ports.stepped[0].value.name!r} is not known")
                counts.setdefault(ports.steps, node)
    if found := [axes[steps] for steps in counts if steps in axes]:
        return found
    if not counts:
        raise Declined("its main graph has no recurrent node that steps through a sequence")
    steps, node = next(iter(counts.items()))
    sized = (each for each in graph if any(steps in (facts(v).shape or ()) for v in each.outputs))
    source = None if isinstance(steps, int) else next(sized, None)
    reason = f"; {describe(source)} changes their number" if source else ""
    raise Declined(
        f"the steps of {describe(node)} are not those of a free axis of an input{reason}"
    )
