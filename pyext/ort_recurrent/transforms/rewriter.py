"""The graph pass: the order of its stages, and the promise that it never costs the user a model."""

import copy
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from ort_recurrent.base import state_metadata
from ort_recurrent.base.bugs import report_bug
from ort_recurrent.base.plain_text import escaped
from ort_recurrent.base.precision import PrecisionError, WeightType, check_weight_type
from ort_recurrent.base.signatures import DOMAIN, GATE_COUNT
from ort_recurrent.base.state_metadata import StatePair, read_pairs, write_pairs
from ort_recurrent.editing.editor import Decision, Editor
from ort_recurrent.editing.normalize import normalize
from ort_recurrent.editing.own_attributes import check_own_attributes
from ort_recurrent.graph.model_files import ModelLike, load_model, nodes_in
from ort_recurrent.graph.nodes import Declined, all_graphs, all_nodes, label, why_set_aside
from ort_recurrent.passes.absorb_layouts import absorb_layouts
from ort_recurrent.passes.bidirectional import merge_directions
from ort_recurrent.passes.chains import rewrite_chains
from ort_recurrent.passes.compile_step import compile_steps
from ort_recurrent.passes.decided_branches import inline_decided_branches
from ort_recurrent.passes.flat_cells import recognise_flat_cells
from ort_recurrent.passes.loops import rewrite_loops
from ort_recurrent.passes.node_reversals import fold_node_reversals
from ort_recurrent.passes.quantized_lstm import rewrite_quantized_lstms
from ort_recurrent.passes.scalar_bounds import pin_scalar_bounds
from ort_recurrent.passes.shrink_weights import shrink_weights
from ort_recurrent.passes.stale_shapes import drop_stale_shapes
from ort_recurrent.passes.standard_nodes import rewrite_standard_nodes
from ort_recurrent.passes.unfuse import unfuse
from ort_recurrent.recurrence.state_pairs import find_state_pairs

_RECURRENT_OPS = (*GATE_COUNT, "Loop", "Scan")
_logger = logging.getLogger("ort_recurrent")


@dataclass
class Outcome:
    model: onnx.ModelProto | None  # None if nothing changed
    decisions: list[Decision]


def restructure(editor: Editor, weights: WeightType | None = None) -> None:
    """Put our ops in the place of all that is recurrent."""
    for node in all_nodes(editor.model.graph):
        if node.op_type in _RECURRENT_OPS and (reason := why_set_aside(node)):
            editor.decisions.append(Decision(label(node), node.op_type, reason=f"it {reason}"))
    pin_scalar_bounds(editor)
    unfuse(editor)
    inline_decided_branches(editor)
    editor.tidy()
    rewrite_standard_nodes(editor)
    rewrite_quantized_lstms(editor, weights == "int8")
    editor.tidy()
    rewrite_loops(editor)
    rewrite_chains(editor)
    for graph in list(all_graphs(editor.model.graph)):
        recognise_flat_cells(editor, graph)
    editor.tidy()
    absorb_layouts(editor)
    if fold_node_reversals(editor):
        absorb_layouts(editor)
    if merge_directions(editor):
        absorb_layouts(editor)


def _recorded_pairs(metadata: Mapping[str, str]) -> dict[str, StatePair]:
    try:
        return read_pairs(metadata)
    except ValueError as error:
        raise Declined(str(error)) from None


def finish(
    editor: Editor,
    pairs: Mapping[str, StatePair],
    weights: WeightType | None,
    keep_float: Collection[str],
) -> onnx.ModelProto | None:
    """Return the finished model, or None if nothing changed. ``pairs`` is its streaming state."""
    if pairs and editor.changed:
        metadata = editor.model.metadata_props
        metadata[state_metadata.KEY] = write_pairs(_recorded_pairs(metadata) | dict(pairs))
        compile_steps(editor)
    if weights is not None and weights != "float32":
        shrink_weights(
            editor, weights, [keep_float] if isinstance(keep_float, str) else [*keep_float]
        )
    if not editor.changed:
        return None
    drop_stale_shapes(editor)
    editor.model.opset_imports.setdefault(DOMAIN, 1)
    return ir.serde.serialize_model(editor.model)


def _reason_for(error: Exception) -> str:
    """Return why the whole pass gave up. Rules do so only by Declined: all else is our bug."""
    if isinstance(error, Declined):
        return f"the model could not be analysed: {error}"
    if isinstance(error, RecursionError):
        return "the model could not be analysed: it is nested too deeply"
    return report_bug(error)


def log_unchanged(why: str) -> None:
    _logger.info("the model is left as it is: %s", escaped(why))


def run_passes(
    original: onnx.ModelProto, weights: WeightType | None = None, keep_float: Collection[str] = ()
) -> Outcome:
    check_weight_type(weights)
    check_own_attributes(original)
    try:
        editor = Editor(normalize(original))
        restructure(editor, weights)
        model = finish(editor, find_state_pairs(editor), weights, keep_float)
    except (MemoryError, PrecisionError):
        raise
    except Exception as error:
        reason = _reason_for(error)
        log_unchanged(reason)
        decisions = [
            Decision(node.name or "".join(node.output[:1]), node.op_type, reason=reason)
            for node in nodes_in(original)
            if node.op_type in _RECURRENT_OPS
        ]
        return Outcome(None, decisions)
    if model is None:
        log_unchanged("; ".join(map(str, editor.decisions)) or "it has nothing left to rewrite")
    return Outcome(model, editor.decisions)


def recurrent_node_names(original: onnx.ModelProto) -> set[str]:
    """Return the names of the nodes whose work our ops take over."""
    try:
        editor = Editor(normalize(original))
        restructure(editor)
    except MemoryError:
        raise
    except Exception as error:
        log_unchanged(_reason_for(error))
        return set()
    kept = {node.name for node in all_nodes(editor.model.graph) if node not in editor.made}
    return {node.name for node in nodes_in(original)} - kept


def rewrite(
    model: ModelLike, *, weights: WeightType | None = None, keep_float: Collection[str] = ()
) -> onnx.ModelProto:
    """Return the model with its recurrent nodes, loops and cells as ops of ``ort_recurrent``.

    ``model`` is a path, bytes or a ModelProto, and is not changed. What cannot be proved
    equivalent stays; `explain` says why. ``weights`` stores the matrices in a smaller type, except
    in the nodes that ``keep_float`` names.
    """
    original = load_model(model)
    return run_passes(original, weights, keep_float).model or copy.deepcopy(original)


def explain(model: ModelLike, *, weights: WeightType | None = None) -> list[Decision]:
    """Return what each recurrent node, loop and spelled-out cell becomes, or why it stays."""
    return run_passes(load_model(model), weights).decisions
