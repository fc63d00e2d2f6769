"""Lift an unrolled chain to a `Recurrence`, and find the products that share weights."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler.editing.editor import Editor, graph_of
from ort_recurrent.compiler.facts.finder import Facts
from ort_recurrent.compiler.facts.queries import PickedAxis
from ort_recurrent.compiler.graph.loop_node import State
from ort_recurrent.compiler.graph.nodes import op_of, operands, reads
from ort_recurrent.compiler.graph.recurrent_node import is_recurrent
from ort_recurrent.compiler.loops.form import ConcatenatedOutput, Recurrence, SlicedInput
from ort_recurrent.compiler.ops import arguments as args
from ort_recurrent.compiler.ops.record import Trait
from ort_recurrent.compiler.ops.table import FLOAT_LAYERS, ops_with

Twins = dict[ir.Value, ir.Value]  # from each of the last step's values to its twin in another
_PRODUCTS = FLOAT_LAYERS | ops_with(Trait.CONTRACTION) | {"MatMulInteger"}
# An exporter may store a copy for each step. This many elements tell different matrices apart.
_SAMPLE = 64


def chain_recurrence(
    editor: Editor,
    body: list[ir.Value],
    slices: dict[ir.Value, tuple[PickedAxis, int]],
    updates: dict[ir.Value, ir.Value],
    steps: list[Twins],
    inside: set[ir.Node],
    stride: int,
) -> Recurrence:
    """Lift a chain. ``body`` is its last step, in order, and ``inside`` the nodes of all steps.

    ``updates`` maps the last step's old states to its new ones.
    """
    nodes = list(dict.fromkeys(node for v in body if v not in slices and (node := v.producer())))
    recurrence = Recurrence(editor, nodes[-1], nodes)
    recurrence.mark_varying([*slices, *updates])
    initial = [steps[0][old] for old in updates]

    for inner, (picked, last) in slices.items():
        first = min(last, last - stride * (len(steps) - 1))
        outer = picked.source
        if args.shape_of(editor.facts, outer)[picked.axis] != len(steps):
            indices = np.arange(first, first + len(steps), dtype=np.int64)
            outer = editor.add(recurrence.anchor, "Gather", outer, indices, axis=picked.axis)
        port = SlicedInput(outer, inner, picked.axis, stride < 0, picked.keeps_axis)
        recurrence.sliced_inputs.append(port)

    if not slices:
        recurrence.step_count = editor.constant(graph_of(nodes[-1]), np.array(len(steps), np.int64))

    # Values that depend on no state are still right where they are.
    stateful = set(updates)
    for node in nodes:
        if not stateful.isdisjoint(reads(node)):
            stateful.update(node.outputs)
    finals: dict[ir.Value, ir.Value] = {}
    for value in (value for value in body if value in stateful):
        twins = [step.get(value) for step in steps]
        wanted = _lift_concats(recurrence, value, twins, inside | _fold_shapes(recurrence, twins))
        if value in updates.values() and len(steps) - 1 in wanted:
            wanted.remove(len(steps) - 1)
            finals[value] = value
        if wanted:
            _lift_entries(recurrence, value, {index: twins[index] for index in wanted})
    recurrence.states = [
        State(first, old, new, finals.pop(new, None))
        for first, (old, new) in zip(initial, updates.items(), strict=True)
    ]
    recurrence.prune()
    return recurrence


def _fold_shapes(recurrence: Recurrence, twins: list[ir.Value | None]) -> set[ir.Node]:
    """Put constants in the place of the Shape nodes that read fixed sizes, and return those."""
    editor, found = recurrence.editor, set()
    for node in (node for twin in twins if twin is not None for node in twin.consumers()):
        sizes = editor.facts.constant(node.outputs[0]) if op_of(node) == "Shape" else None
        if sizes is not None:
            found.add(node)
            constant = editor.constant(graph_of(node), sizes)
            recurrence.replacements.append((node.outputs[0], constant))
    return found


def _run_of(twins: list[ir.Value | None], pieces: list[ir.Value | None]) -> tuple[int, bool] | None:
    """Return where all the twins lie side by side among the pieces, and whether last to first."""
    last = pieces.index(twins[-1])
    if pieces[last : last + len(twins)] == twins[::-1]:
        return last, True
    start = last + 1 - len(twins)
    if start >= 0 and pieces[start : last + 1] == twins:
        return start, False
    return None


def _lift_concats(
    recurrence: Recurrence, value: ir.Value, twins: list[ir.Value | None], inside: set[ir.Node]
) -> list[int]:
    """Stack the value for each Concat that joins its twins; return the steps still wanted."""
    served = set(inside)
    for concat in value.consumers():
        if op_of(concat) != "Concat" or concat in inside:
            continue
        pieces = list(concat.inputs)
        found = _run_of(twins, pieces)
        if found is None:
            continue
        start, reverse = found
        axis, result = args.axis_of(recurrence.editor.facts, concat), concat.outputs[0]
        others = pieces[:start] + pieces[start + len(twins) :]
        if concat.graph is not recurrence.anchor.graph or any(piece in twins for piece in others):
            continue
        if others:
            result = recurrence.placeholder(value)
            pieces[start : start + len(twins)] = [result]
            whole = recurrence.editor.add(concat, "Concat", *pieces, axis=axis)
            recurrence.replacements.append((concat.outputs[0], whole))
        port = ConcatenatedOutput(value, result, axis, reverse, adds_axis=False)
        recurrence.concatenated.append(port)
        served.add(concat)
    return [
        index
        for index, twin in enumerate(twins)
        if twin is not None and (twin.is_graph_output() or not served.issuperset(twin.consumers()))
    ]


def _lift_entries(
    recurrence: Recurrence, value: ir.Value, wanted: dict[int, ir.Value | None]
) -> None:
    stacked = recurrence.placeholder(value)
    recurrence.concatenated.append(ConcatenatedOutput(value, stacked))
    for index, twin in wanted.items():
        if twin is not None:
            position = np.array(index, np.int64)
            entry = recurrence.editor.add(recurrence.anchor, "Gather", stacked, position)
            recurrence.replacements.append((twin, entry))


def products_by_weights(facts: Facts, nodes: Iterable[ir.Node], fewest: int) -> list[list[ir.Node]]:
    """Return the groups of ``fewest`` or more products that seem to share weights, in order."""
    by_shape: defaultdict[Hashable, list[tuple[ir.Node, ir.Value]]] = defaultdict(list)
    for node in nodes:
        if op_of(node) in _PRODUCTS or (is_recurrent(node) and node.op_type.endswith("Cell")):
            weights = [v for v in operands(node) if facts(v).load and (facts(v).rank or 0) >= 2]
            if weights and not facts(node.outputs[0]).load:
                by_shape[op_of(node), facts(weights[0]).shape].append((node, weights[0]))
    groups: defaultdict[Hashable, list[ir.Node]] = defaultdict(list)
    for key, uses in by_shape.items():
        for node, value in uses if len(uses) >= fewest else ():
            if (matrix := facts.constant(value)) is not None:
                groups[key, matrix.flat[:: matrix.size // _SAMPLE + 1].tobytes()].append(node)
    return [group for group in groups.values() if len(group) >= fewest]
