"""The graph pass: its stages, and the promise that it never costs the user a model."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from ort_recurrent.base import state_metadata
from ort_recurrent.base.bugs import report_bug
from ort_recurrent.base.find_state import find_state, leaves_nothing_open
from ort_recurrent.base.interrupts import reraise_interrupt
from ort_recurrent.base.log import log_unchanged
from ort_recurrent.base.precision import PrecisionError, WeightType, check_weight_type
from ort_recurrent.base.signatures import DOMAIN, GATE_COUNT
from ort_recurrent.base.state_metadata import StatePair, read_pairs, write_pairs
from ort_recurrent.editing.decisions import CompiledLayers, Decision, LeftToOrt
from ort_recurrent.editing.editor import Editor
from ort_recurrent.editing.normalize import normalize
from ort_recurrent.editing.own_attributes import check_own_attributes
from ort_recurrent.editing.programs import origins_in
from ort_recurrent.editing.runner import run_in_order
from ort_recurrent.graph.held_weights import HeldWeights
from ort_recurrent.graph.model_files import ModelLike, load_model, nodes_in
from ort_recurrent.graph.nodes import Declined, all_nodes, label, why_set_aside
from ort_recurrent.passes.order import finishing_passes, restructuring_passes
from ort_recurrent.passes.stale_shapes import drop_stale_shapes
from ort_recurrent.recurrence.batches import batching_nodes
from ort_recurrent.recurrence.read_evidence import read_evidence

_RECURRENT_OPS = (*GATE_COUNT, "Loop", "Scan")


@dataclass
class Outcome:
    model: onnx.ModelProto | None  # None if nothing changed
    decisions: list[Decision]
    compiled: list[CompiledLayers] = field(default_factory=list)
    left: list[LeftToOrt] = field(default_factory=list)
    # For each instruction of each new program, the nodes that it was compiled from.
    origins: dict[str, list[tuple[str, ...]]] = field(default_factory=dict)
    reason: str = ""  # why nothing changed
    is_bug: bool = False


def restructure(editor: Editor, weights: WeightType | None = None) -> None:
    """Put our ops in the place of all that is recurrent."""
    for node in all_nodes(editor.model.graph):
        if node.op_type in _RECURRENT_OPS and (reason := why_set_aside(node)):
            editor.decisions.append(Decision(label(node), node.op_type, reason=f"it {reason}"))
    run_in_order(editor, restructuring_passes(weights))


def _recorded_pairs(metadata: Mapping[str, str]) -> dict[str, StatePair]:
    try:
        return read_pairs(metadata)
    except ValueError as error:
        reraise_interrupt(error)
        raise Declined(str(error)) from None


def finish(
    editor: Editor,
    exposed: Mapping[str, StatePair],
    weights: WeightType | None,
    keep_float: Collection[str],
    held: HeldWeights | None = None,
) -> onnx.ModelProto | None:
    """Return the finished model, with its state recorded, or None if nothing changed.

    ``exposed`` is the state that the caller has added to the model.
    """
    metadata = editor.model.metadata_props
    evidence = read_evidence(editor)  # compiling hides it
    assert evidence.flow is not None
    pairs = find_state(evidence, _recorded_pairs(metadata) | dict(exposed))
    carries_cell = any(len(cell.outputs) == 1 for cell in evidence.flow.cells.values())
    has_state = (bool(exposed) or carries_cell) and editor.changed
    run_in_order(editor, finishing_passes(has_state, weights, keep_float))
    # Seen from outside, a program's outputs depend on all its inputs. So even no state is news.
    hides_flow = bool(editor.compiled) and len(evidence.inputs) > 1
    if pairs or has_state or (hides_flow and leaves_nothing_open(evidence)):
        metadata[state_metadata.KEY] = write_pairs(pairs)
    return serialized(editor, held)


def serialized(editor: Editor, held: HeldWeights | None = None) -> onnx.ModelProto | None:
    """Return the model, or None if nothing changed."""
    if not editor.changed:
        return None
    drop_stale_shapes(editor)
    editor.model.opset_imports.setdefault(DOMAIN, 1)
    if held:
        held.take_from(editor.model)
    return ir.serde.serialize_model(editor.model)


def reason_for(error: Exception) -> str:
    """Return why the whole pass gave up. Rules do so only by Declined: all else is our bug."""
    if isinstance(error, Declined):
        return f"the model could not be analysed: {error}"
    if isinstance(error, RecursionError):
        return "the model could not be analysed: it is nested too deeply"
    return report_bug(error)


def _left_to_ort(editor: Editor) -> list[LeftToOrt]:
    declined = {each.node: each.reason for each in editor.decisions if each.reason}
    why_left = editor.why_left | dict.fromkeys(
        batching_nodes(editor.model.graph),
        "it runs an unbounded loop in batches, to let it be stopped",
    )
    left = []
    for node in all_nodes(editor.model.graph):
        if node.domain != DOMAIN and node.op_type not in ("Constant", "Identity"):
            reason = declined.get(label(node)) or why_left.get(node)
            left.append(
                LeftToOrt(
                    label(node), node.op_type, reason or "it lies apart from what is compiled"
                )
            )
    return left


def run_passes(
    original: onnx.ModelProto, weights: WeightType | None = None, keep_float: Collection[str] = ()
) -> Outcome:
    outcome = outcome_of(original, weights, keep_float)
    if outcome.model is None:
        log_unchanged(outcome.reason)
    return outcome


def outcome_of(
    original: onnx.ModelProto,
    weights: WeightType | None,
    keep_float: Collection[str],
    held: HeldWeights | None = None,
) -> Outcome:
    """If ``held`` has the original's large weights, it gets the result's too."""
    check_weight_type(weights)
    check_own_attributes(original)
    try:
        normalized = normalize(original)
        if held:
            held.lend_to(normalized)
        editor = Editor(normalized)
        restructure(editor, weights)
        model = finish(editor, {}, weights, keep_float, held)
    except (MemoryError, PrecisionError):
        raise
    except Exception as error:
        reraise_interrupt(error)
        reason = reason_for(error)
        decisions = [
            Decision(node.name or "".join(node.output[:1]), node.op_type, reason=reason)
            for node in nodes_in(original)
            if node.op_type in _RECURRENT_OPS
        ]
        is_bug = not isinstance(error, Declined | RecursionError)
        return Outcome(None, decisions, reason=reason, is_bug=is_bug)
    if model is None:
        reason = "; ".join(map(str, editor.decisions)) or "it has nothing left to rewrite"
        return Outcome(None, editor.decisions, reason=reason)
    origins = {label(n): origins_in(n) for n in all_nodes(editor.model.graph) if origins_in(n)}
    return Outcome(model, editor.decisions, editor.compiled, _left_to_ort(editor), origins)


def recurrent_node_names(original: onnx.ModelProto) -> set[str]:
    """Return the names of the nodes whose work our ops take over."""
    try:
        editor = Editor(normalize(original))
        restructure(editor)
    except MemoryError:
        raise
    except Exception as error:
        reraise_interrupt(error)
        log_unchanged(reason_for(error))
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
