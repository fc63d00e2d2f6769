"""Give the steps of an unrolled chain their ports."""

import numpy as np
import onnx_ir as ir

from ort_recurrent.analysis import arguments as args
from ort_recurrent.analysis.picks import PickedAxis
from ort_recurrent.editing.editor import Editor
from ort_recurrent.graph.nodes import op_of, reads
from ort_recurrent.recurrence.form import Recurrence, Sliced, Stacked, State

Step = dict[ir.Value, ir.Value]  # from each of the last step's values to its twin in another


def chain_recurrence(
    editor: Editor,
    body: list[ir.Value],
    slices: dict[ir.Value, tuple[PickedAxis, int]],
    updates: dict[ir.Value, ir.Value],
    steps: list[Step],
    inside: set[ir.Node],
    stride: int,
) -> Recurrence:
    """``body`` is the last step, in order. ``updates`` maps its old states to its new ones.
    ``inside`` holds the nodes of all steps."""
    nodes = list(dict.fromkeys(node for v in body if v not in slices and (node := v.producer())))
    r = Recurrence(editor, nodes[-1], nodes)
    r.mark_varying([*slices, *updates])
    initial = [steps[0][old] for old in updates]

    for inner, (picked, last) in slices.items():
        first = min(last, last - stride * (len(steps) - 1))
        outer = picked.source
        if args.shape_of(editor.facts, outer)[picked.axis] != len(steps):
            indices = np.arange(first, first + len(steps), dtype=np.int64)
            outer = editor.add(r.anchor, "Gather", outer, indices, axis=picked.axis)
        r.slices.append(Sliced(outer, inner, picked.axis, stride < 0, picked.keeps_axis))

    # Values that depend on no state are still right where they are.
    stateful = set(updates)
    for node in nodes:
        if not stateful.isdisjoint(reads(node)):
            stateful.update(node.outputs)
    finals: dict[ir.Value, ir.Value] = {}
    for value in (value for value in body if value in stateful):
        twins = [step.get(value) for step in steps]
        wanted = _lift_concats(r, value, twins, inside)
        if value in updates.values() and len(steps) - 1 in wanted:
            wanted.remove(len(steps) - 1)
            finals[value] = value
        if wanted:
            _lift_entries(r, value, {index: twins[index] for index in wanted})
    r.states = [
        State(first, old, new, finals.pop(new, None))
        for first, (old, new) in zip(initial, updates.items(), strict=True)
    ]
    r.prune()
    return r


def _lift_concats(
    r: Recurrence, value: ir.Value, twins: list[ir.Value | None], inside: set[ir.Node]
) -> list[int]:
    """Stack the value for each Concat that joins its twins; return the steps still wanted."""
    served = set(inside)
    for concat in (
        node for node in value.consumers() if op_of(node) == "Concat" and node not in inside
    ):
        pieces = list(concat.inputs)
        reverse = pieces[pieces.index(value) + 1 :][:1] == twins[-2:-1]
        start = pieces.index(value) - (0 if reverse else len(twins) - 1)
        if start < 0 or pieces[start : start + len(twins)] != twins[:: -1 if reverse else 1]:
            continue
        axis, result = args.axis_of(r.editor.facts, concat), concat.outputs[0]
        others = pieces[:start] + pieces[start + len(twins) :]
        if concat.graph is not r.anchor.graph or any(piece in twins for piece in others):
            continue
        if others:
            result = r.placeholder(value)
            pieces[start : start + len(twins)] = [result]
            r.replacements.append(
                (concat.outputs[0], r.editor.add(concat, "Concat", *pieces, axis=axis))
            )
        r.stacked.append(Stacked(value, result, axis, reverse, adds_axis=False))
        served.add(concat)
    return [
        index
        for index, twin in enumerate(twins)
        if twin is not None and (twin.is_graph_output() or not served.issuperset(twin.consumers()))
    ]


def _lift_entries(r: Recurrence, value: ir.Value, wanted: dict[int, ir.Value | None]) -> None:
    stacked = r.placeholder(value)
    r.stacked.append(Stacked(value, stacked))
    for index, twin in wanted.items():
        if twin is not None:
            r.replacements.append(
                (twin, r.editor.add(r.anchor, "Gather", stacked, np.array(index, np.int64)))
            )
