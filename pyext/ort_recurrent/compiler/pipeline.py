"""The compiler: `compile_model`, the order of its passes, and `rewrite` and `explain` for users."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

import onnx
import onnx_ir as ir

from ort_recurrent.base import state_metadata, timing_metadata
from ort_recurrent.base.find_state import find_state, leaves_nothing_open
from ort_recurrent.base.interrupts import reraise_interrupt
from ort_recurrent.base.messages import log_unchanged, report_bug
from ort_recurrent.base.precision import PrecisionError, WeightType
from ort_recurrent.base.signatures import DOMAIN, GATE_COUNT
from ort_recurrent.base.state_evidence import Evidence
from ort_recurrent.base.state_metadata import StatePair, read_pairs, write_pairs
from ort_recurrent.compiler.cells.absorb_layouts import absorb_input_layouts, absorb_output_layouts
from ort_recurrent.compiler.cells.bidirectional import merge_directions
from ort_recurrent.compiler.cells.flat_cells import rewrite_flat_cells
from ort_recurrent.compiler.cells.node_reversals import fold_node_reversals
from ort_recurrent.compiler.cells.standard_nodes import (
    rewrite_quantized_lstms,
    rewrite_standard_nodes,
)
from ort_recurrent.compiler.editing.editor import Editor, Settings
from ort_recurrent.compiler.editing.normalize import normalize
from ort_recurrent.compiler.editing.programs import program_of
from ort_recurrent.compiler.editing.report import APART, CompiledLayers, Decision, LeftToOrt
from ort_recurrent.compiler.editing.schemas import check_own_attributes
from ort_recurrent.compiler.graph.held_weights import HeldWeights
from ort_recurrent.compiler.graph.model_files import ModelLike, load_model, nodes_in
from ort_recurrent.compiler.graph.nodes import Declined, all_nodes, label, why_set_aside
from ort_recurrent.compiler.loops.batches import batching_nodes
from ort_recurrent.compiler.loops.chains import rewrite_chains
from ort_recurrent.compiler.loops.growing_tensors import list_growing_tensors
from ort_recurrent.compiler.loops.read_evidence import read_evidence
from ort_recurrent.compiler.loops.rewrite import rewrite_loops
from ort_recurrent.compiler.ops.branching import let_join_its_step
from ort_recurrent.compiler.prepare.decided_branches import inline_decided_branches
from ort_recurrent.compiler.prepare.scalar_bounds import (
    pin_scalar_bounds,
    pin_scalar_offsets,
    unify_short_circuits,
)
from ort_recurrent.compiler.prepare.stale_shapes import drop_stale_shapes
from ort_recurrent.compiler.prepare.unfuse import fuse_again, unfuse
from ort_recurrent.compiler.prepare.widen_float16 import widen_float16
from ort_recurrent.compiler.program.decoding import is_program
from ort_recurrent.compiler.regions.compile_layers import compile_layers
from ort_recurrent.compiler.weights.shrink_weights import shrink_weights

_RECURRENT_OPS = (*GATE_COUNT, "Loop", "Scan")

# Returns a new editor of the model with our ops in it. Its argument may first add to the facts.
Restructured = Callable[[Callable[[Editor], None]], Editor]
# Returns one such editor with the model's state made into ports, and the pairs of those.
ExposeState = Callable[[Restructured], tuple[Editor, Mapping[str, StatePair]]]


@dataclass
class Outcome:
    """The result of `compile_model`."""

    model: onnx.ModelProto | None = None  # None if nothing changed
    reason: str = ""  # why nothing changed
    is_bug: bool = False
    decisions: list[Decision] = field(default_factory=list)
    compiled: list[CompiledLayers] = field(default_factory=list)
    left: list[LeftToOrt] = field(default_factory=list)
    # For each instruction of each new program, the nodes that it was compiled from.
    origins: dict[str, list[tuple[str, ...]]] = field(default_factory=dict)
    # The names of the original's nodes whose work our recurrent ops and loops take over.
    recurrent_nodes: set[str] = field(default_factory=set)
    evidence: Evidence | None = None  # of the model's state; None if it could not be read


@dataclass(frozen=True)
class Pass:
    run: Callable[[Editor], None]
    # Changes that only clear the way for other passes are no reason to return a new model.
    only_prepares: bool = False


def rewrite(
    model: ModelLike, *, weights: WeightType | None = None, keep_float: Collection[str] = ()
) -> onnx.ModelProto:
    """Return the model with its recurrent nodes, loops and cells as ops of ``ort_recurrent``.

    ``model`` is a path, bytes or a ModelProto, and is not changed. What cannot be proved
    equivalent stays; `explain` says why. ``weights`` stores the matrices in a smaller type, except
    in the nodes that ``keep_float`` names.
    """
    original = load_model(model)
    return _compile_and_log(original, Settings(weights, keep_float)).model or copy.deepcopy(
        original
    )


def explain(model: ModelLike, *, weights: WeightType | None = None) -> list[Decision]:
    """Return what each recurrent node, loop and spelled-out cell becomes, or why it stays."""
    return _compile_and_log(load_model(model), Settings(weights)).decisions


def _compile_and_log(original: onnx.ModelProto, settings: Settings) -> Outcome:
    outcome = compile_model(original, settings)
    if outcome.model is None:
        log_unchanged(outcome.reason)
    return outcome


def compile_model(
    original: onnx.ModelProto,
    settings: Settings | None = None,
    held: HeldWeights | None = None,
    *,
    expose_state: ExposeState | None = None,
    analyse_only: bool = False,
) -> Outcome:
    """Run the passes on a copy of the model. If they fail, the outcome says why.

    If ``held`` has the original's large weights, it gets the result's too. ``analyse_only`` stops
    once the evidence is read. ``expose_state`` runs before the layers are compiled; with it a
    failure is raised, since the original would be no substitute.
    """

    def restructured(assume: Callable[[Editor], None] = lambda editor: None) -> Editor:
        model = normalize(original)
        if held:
            held.lend_to(model)
        editor = Editor(model, settings)
        assume(editor)
        restructure(editor)
        return editor

    if expose_state:
        return _finish(original, *expose_state(restructured), held)
    if not analyse_only:
        check_own_attributes(original)
    try:
        if analyse_only:
            return Outcome(evidence=read_evidence(restructured()))
        return _finish(original, restructured(), {}, held)
    except (MemoryError, PrecisionError):
        raise
    except Exception as error:
        reraise_interrupt(error)
        return _failure(original, error)


def run_in_order(editor: Editor, passes: Iterable[Pass]) -> None:
    """Run the passes. Each finds the graph sorted, free of dead nodes, and with fresh facts."""
    editor.tidy()
    for each in passes:
        changed_before = editor.changed
        each.run(editor)
        editor.tidy()
        if editor.facts_are_stale:
            editor.refresh()
        if each.only_prepares:
            editor.changed = changed_before


def restructure(editor: Editor) -> None:
    """Replace recurrent nodes, loops and spelled-out cells by our ops."""
    for node in all_nodes(editor.model.graph):
        if node.op_type in _RECURRENT_OPS and (reason := why_set_aside(node)):
            decision = Decision(label(node), node.op_type, reason=f"it {reason}")
            editor.report.decisions.append(decision)
    # Outputs first: a node between two of ours is then gone, and not merely bypassed.
    absorb_layouts = [Pass(absorb_output_layouts), Pass(absorb_input_layouts)]
    passes = [
        Pass(pin_scalar_bounds, only_prepares=True),
        Pass(pin_scalar_offsets, only_prepares=True),
        Pass(unfuse, only_prepares=True),
        Pass(inline_decided_branches, only_prepares=True),
        Pass(unify_short_circuits, only_prepares=True),
        Pass(list_growing_tensors, only_prepares=True),
        Pass(rewrite_standard_nodes),
        Pass(rewrite_quantized_lstms),
        Pass(widen_float16, only_prepares=True),
        Pass(rewrite_loops),
        Pass(rewrite_chains),
        Pass(rewrite_flat_cells),
        # Each of the last two needs the layouts absorbed, and may bring more within reach.
        *absorb_layouts,
        Pass(fold_node_reversals),
        *absorb_layouts,
        Pass(merge_directions),
        *absorb_layouts,
    ]
    run_in_order(editor, passes)


def _finish(
    original: onnx.ModelProto,
    editor: Editor,
    exposed: Mapping[str, StatePair],
    held: HeldWeights | None,
) -> Outcome:
    """Compile the layers, record the state and write the model. ``exposed`` is state just added."""
    graph, metadata, report = editor.model.graph, editor.model.metadata_props, editor.report
    # Read these now: once the layers are compiled, programs hide them.
    kept = {node.name for node in all_nodes(graph) if node not in editor.made}
    evidence = read_evidence(editor)
    assert evidence.flow is not None
    pairs = find_state(evidence, _recorded_pairs(metadata) | dict(exposed))
    carries_cell = any(len(cell.outputs) == 1 for cell in evidence.flow.cells.values())
    takes_chunks = timing_metadata.KEY in metadata
    has_state = (bool(exposed) or carries_cell or takes_chunks) and editor.changed
    # That makes the step one node. But the layers of an inner loop keep their weights' type.
    if takes_chunks and not exposed and not editor.settings.weights:
        for node in filter(is_program, editor.made):
            let_join_its_step(node)
    passes = [
        Pass(partial(compile_layers, has_state=has_state)),
        Pass(shrink_weights),
        Pass(fuse_again, only_prepares=True),
    ]
    run_in_order(editor, passes)
    # From outside, a program's outputs depend on all its inputs, so record even "no state".
    hides_flow = editor.has_compiled_layers and len(evidence.inputs) > 1
    if pairs or has_state or (hides_flow and leaves_nothing_open(evidence)):
        metadata[state_metadata.KEY] = write_pairs(pairs)

    outcome = Outcome(serialized(editor, held), decisions=report.decisions, evidence=evidence)
    outcome.recurrent_nodes = {node.name for node in nodes_in(original)} - kept
    if outcome.model is None:
        outcome.reason = "; ".join(map(str, report.decisions)) or "it has nothing left to rewrite"
    else:
        outcome.compiled, outcome.left = report.compiled, _left_to_ort(editor)
        for node in filter(is_program, editor.made):
            instructions = program_of(editor, node).instructions
            outcome.origins[label(node)] = [each.origins for each in instructions]
    return outcome


def _recorded_pairs(metadata: Mapping[str, str]) -> dict[str, StatePair]:
    try:
        return read_pairs(metadata)
    except ValueError as error:
        reraise_interrupt(error)
        raise Declined(str(error)) from None


def serialized(editor: Editor, held: HeldWeights | None = None) -> onnx.ModelProto | None:
    """Serialize the model, or return None if nothing changed."""
    if not editor.changed:
        return None
    drop_stale_shapes(editor)
    editor.model.opset_imports.setdefault(DOMAIN, 1)
    if held:
        held.take_from(editor.model)
    return ir.serde.serialize_model(editor.model)


def _failure(original: onnx.ModelProto, error: Exception) -> Outcome:
    """Return the outcome of passes that gave up. Any error but Declined is our bug."""
    is_bug = not isinstance(error, Declined | RecursionError)
    why = "it is nested too deeply" if isinstance(error, RecursionError) else error
    reason = report_bug(error) if is_bug else f"the model could not be analysed: {why}"
    decisions = [
        Decision(node.name or "".join(node.output[:1]), node.op_type, reason=reason)
        for node in nodes_in(original)
        if node.op_type in _RECURRENT_OPS
    ]
    return Outcome(reason=reason, is_bug=is_bug, decisions=decisions)


def _left_to_ort(editor: Editor) -> list[LeftToOrt]:
    graph, report = editor.model.graph, editor.report
    declined = {each.node: each.reason for each in report.decisions if each.reason}
    in_batches = "it runs an unbounded loop in batches, to let it be stopped"
    report.leave(batching_nodes(graph), in_batches)
    left = []
    for node in all_nodes(graph):
        if node.domain != DOMAIN and node.op_type not in ("Constant", "Identity"):
            reason = report.why_left.get(node, APART)
            left.append(LeftToOrt(label(node), node.op_type, declined.get(label(node), reason)))
    return left


def evidence_in(model: onnx.ModelProto) -> Evidence | None:
    """Return the evidence that the graph pass would see, or None if it cannot read the model."""
    return compile_model(model, analyse_only=True).evidence
