"""Turning a whole-sequence model into one that runs in chunks."""

import copy
from collections.abc import Collection

import onnx

from ort_recurrent.analysis.symbols import Expr
from ort_recurrent.editor import Editor
from ort_recurrent.model_files import ModelLike, load_model
from ort_recurrent.nodes import Declined, describe
from ort_recurrent.passes.expose_state import StateExposer
from ort_recurrent.passes.follow_chunks import ChunkProof, step_count
from ort_recurrent.passes.normalize import normalize
from ort_recurrent.passes.state_pairs import find_state_pairs
from ort_recurrent.precision import WeightType, check_weight_type
from ort_recurrent.rewriter import finish, restructure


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
        index, axis = _time_axis(_restructured(original, None, weights))
        editor = _restructured(original, (index, axis), weights)
    except Declined as declined:
        raise ValueError(f"the model cannot be streamed: {declined}") from None
    steps = (editor.facts(editor.model.graph.inputs[index]).shape or ())[axis]
    assert isinstance(steps, Expr)
    recurrences = ChunkProof(editor, steps).recurrences
    editor.tidy()
    exposer = StateExposer(editor)
    for node, row_order in recurrences.items():
        try:
            exposer.expose(node, row_order)
        except Declined as declined:
            raise ValueError(
                f"the model cannot be streamed because of {describe(node)}: {declined}"
            ) from None
    editor.tidy()
    return finish(
        editor, find_state_pairs(editor) | exposer.pairs, weights, keep_float
    ) or copy.deepcopy(original)


def _restructured(
    original: onnx.ModelProto, time: tuple[int, int] | None, weights: WeightType | None
) -> Editor:
    editor = Editor(normalize(original), keeps_every_state=True)
    if time is not None:
        value = editor.model.graph.inputs[time[0]]
        steps, name = (
            (editor.facts(value).shape or ())[time[1]],
            getattr(value.shape and value.shape[time[1]], "value", None),
        )
        if name and isinstance(steps, Expr):
            editor.facts.share_size(steps, name)
    restructure(editor, weights)
    return editor


def _time_axis(editor: Editor) -> tuple[int, int]:
    """Return the input and the axis that the first recurrence over a free axis steps along."""
    graph, facts = editor.model.graph, editor.facts
    axes = {
        dim: (i, axis)
        for i, value in enumerate(graph.inputs)
        for axis, dim in enumerate(facts(value).shape or ())
        if isinstance(dim, Expr)
    }
    reason = "it has no recurrent node that steps through a sequence"
    for node in list(graph):
        try:
            steps = step_count(editor, node)
        except Declined as declined:
            raise Declined(f"{describe(node)}: {declined}") from None
        if steps in axes:
            return axes[steps]
        if steps is not None:
            sized = (
                each for each in graph if any(steps in (facts(v).shape or ()) for v in each.outputs)
            )
            source = None if isinstance(steps, int) else next(sized, None)
            reason = f"the steps of {describe(node)} are not those of a free axis of an input"
            reason += (
                f"; {describe(source)} changes their number, so it mixes steps" if source else ""
            )
            if not isinstance(steps, int):
                break
    raise Declined(reason)
