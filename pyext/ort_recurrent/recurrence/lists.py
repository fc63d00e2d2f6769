"""Turn what a Loop does with a list, other than append in every step, into work on tensors.

`out[-1]` becomes a carried value, and `len(out)` a count of steps. Where an If or an inner loop
decides whether to append, each step gives all that it might have appended, with a mask:

    for t in range(T):                  for t in range(T):
        if word != blank:       ->          words[t], kept[t] = word, word != blank
            out.append(word)            stack(out) = words[kept]
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ort_recurrent.analysis.dead_ends import branch_for
from ort_recurrent.analysis.lists import appended_by, listed_tensors
from ort_recurrent.analysis.trip_count import step_bounds
from ort_recurrent.editing.editor import Editor, graph_of, sweep
from ort_recurrent.graph.fact import INTEGERS, Array
from ort_recurrent.graph.nodes import (
    Declined,
    attribute,
    is_used,
    made_by,
    op_of,
    operand,
    subgraphs,
)
from ort_recurrent.ops.arguments import positive_axis

# An inner loop rewrites all of its places in each step.
_MOST_PLACES = 64


def simplify_lists(editor: Editor, loop: ir.Node) -> tuple[ir.Node, Declined | None]:
    """Return the loop or the node that has taken its place, and why a list makes it stay."""
    facts, body, fault = editor.facts, attribute(loop, "body"), None
    for inner in list(body.inputs[2:]):
        index = list(body.inputs).index(inner) - 2
        try:
            seeds = listed_tensors(facts, operand(loop, index + 2))
        except Declined:
            continue  # it is no list, or one that an outer loop carries
        following = facts.source(body.outputs[index + 1])
        insert = made_by(following, "SequenceInsert")
        try:
            if insert is None or facts.source(operand(insert)) is not inner:
                if inner not in facts.carried_from and is_used(loop.outputs[index]):
                    loop = _Masker(editor).replace_list(loop, index, seeds)
            elif appended_by(facts, following):
                loop = _replace_reads(editor, loop, insert, seeds)
        except Declined as declined:
            fault = Declined(f"its list {inner.name!r} cannot be collected: {declined}")
    return loop, fault


def _replace_reads(
    editor: Editor, loop: ir.Node, insert: ir.Node, seeds: list[ir.Value]
) -> ir.Node:
    facts, body, piece = editor.facts, graph_of(insert), operand(insert, 1)
    before, after, last = facts.source(operand(insert)), insert.outputs[0], None
    replacements = {}
    for node in list(body):
        listed = (
            facts.source(operand(node))
            if op_of(node).startswith("Sequence") and node.inputs
            else None
        )
        if listed not in (before, after):
            continue
        if op_of(node) == "SequenceLength" and facts(body.inputs[0]).rank == 0:
            earlier = np.array(len(seeds) + (listed is after), np.int64)
            replacements[node.outputs[0]] = editor.add(node, "Add", body.inputs[0], earlier)
        elif op_of(node) == "SequenceAt" and facts(operand(node, 1)).scalar == -1:
            if listed is before and seeds and last is None:
                last = _new_input(editor, facts(seeds[-1]).dtype)
            if entry := piece if listed is after else last:
                replacements[node.outputs[0]] = entry
    if not replacements:
        return loop
    for old, new in replacements.items():
        editor.replace(old, new)
    carried = (
        [(seeds[-1], last, editor.add(insert, "Identity", operand(insert, 1)))] if last else []
    )
    return _reissue_loop(editor, loop, None, carried, [])[0]


def _new_input(editor: Editor, dtype: ir.DataType | None) -> ir.Value:
    if dtype is None:
        raise Declined("the type of a list is not known")
    return ir.Value(name=editor.fresh_name("carried"), type=ir.TensorType(dtype))


def _reissue(
    editor: Editor,
    node: ir.Node,
    inputs: list[ir.Value | Array | None],
    olds: list[ir.Value | None],
) -> ir.Node:
    """Replace a node whose graphs have changed. ``olds`` has None for each new output."""
    for graph in subgraphs(node):
        graph.sort()
        sweep(graph)
    new = editor.add_node(node, node.op_type, inputs, dict(node.attributes), outputs=len(olds))
    node.attributes.clear()  # the graphs are the new node's now
    for index in range(len(node.inputs)):
        node.replace_input_with(index, None)
    for old, value in zip(olds, new.outputs, strict=True):
        if old is not None and is_used(old):
            editor.replace(old, value)
    new.name, node.name = node.name or new.name, editor.fresh_name("replaced")
    node.op_type = "Identity"  # until it is swept away, no pass may take it for a loop
    editor.note_change()
    return new


def _reissue_loop(
    editor: Editor,
    loop: ir.Node,
    dropped: int | None,
    carried: Sequence[tuple[ir.Value | Array, ir.Value, ir.Value]],
    stacked: list[ir.Value],
) -> tuple[ir.Node, list[ir.Value]]:
    """Drop a carried value, and add others (first, inner, next). Return the added outputs too."""
    body: ir.Graph = attribute(loop, "body")
    inputs: list[ir.Value | Array | None] = list(loop.inputs)
    olds: list[ir.Value | None] = list(loop.outputs)
    for first, inner, following in carried:
        olds.insert(len(inputs) - 2, None)
        body.outputs.insert(len(inputs) - 1, following)
        body.inputs.append(inner)
        inputs.append(first)
    body.outputs.extend(stacked)
    olds += [None] * len(stacked)
    if dropped is not None:
        del inputs[dropped + 2], olds[dropped]
        body.outputs.pop(dropped + 1)
        body.inputs.pop(dropped + 2)
    new = _reissue(editor, loop, inputs, olds)
    return new, [value for old, value in zip(olds, new.outputs, strict=True) if old is None]


@dataclass
class _Append:
    """A SequenceInsert, an If or a Loop that may lengthen the list, its output ``index``."""

    node: ir.Node
    index: int
    within: list[list["_Append"]]  # in each branch, or in the body
    repeats: int = 1


class _Places(NamedTuple):
    """What may have been appended: ``size`` tensors along a first axis, and which of them were."""

    values: ir.Value
    mask: ir.Value
    size: int


class _Masker:
    def __init__(self, editor: Editor) -> None:
        self.editor, self.facts = editor, editor.facts
        self.steps: set[ir.Node] = set()  # every node that hands the list on
        self.lists: set[ir.Value] = set()
        self.entries: list[ir.Value] = []

    def replace_list(self, loop: ir.Node, index: int, seeds: list[ir.Value]) -> ir.Node:
        """Raises Declined before it changes anything."""
        appends, final = self._in_body(loop, index), loop.outputs[index]
        joins, add = list(final.consumers()), functools.partial(self.editor.add, loop)
        if final.is_graph_output() or set(map(op_of, joins)) != {"ConcatFromSequence"}:
            raise Declined("the list is used for more than joining it")
        if any(not self.steps.issuperset(value.consumers()) for value in self.lists):
            raise Declined("the loop reads the list")
        kinds = {(self.facts(each).dtype, self.facts(each).shape) for each in self.entries + seeds}
        if not self.entries or len(kinds) > 1 or not self.facts(self.entries[0]).size:
            raise Declined("the list's tensors may differ in shape")
        ((dtype, shape),) = kinds
        if dtype not in (ir.DataType.FLOAT, *INTEGERS):
            raise Declined("a program cannot hold the list's tensors")
        self.dtype, self.shape = dtype, [size for size in shape or () if isinstance(size, int)]
        ranks = {join: len(self.shape) + bool(attribute(join, "new_axis", 0)) for join in joins}
        axes = {join: positive_axis(attribute(join, "axis"), rank) for join, rank in ranks.items()}

        places = self._places(attribute(loop, "body"), appends)
        new, (values, mask) = _reissue_loop(self.editor, loop, index, [], [*places[:2]])
        values, mask = (
            add("Reshape", values, _sizes(-1, *self.shape)),
            add("Reshape", mask, _sizes(-1)),
        )
        kept = add("Compress", values, mask, axis=0)
        if seeds:
            kept = add("Concat", *(add("Unsqueeze", s, axes=[0]) for s in seeds), kept, axis=0)
        for join in joins:
            self.editor.replace(join.outputs[0], self._joined(kept, join, axes[join]))
        return new

    def _joined(self, entries: ir.Value, join: ir.Node, axis: int) -> ir.Value:
        """Return what a ConcatFromSequence gives, from the list's tensors along a first axis."""
        if axis:
            order = [*range(1, axis + 1), 0, *range(axis + 1, len(self.shape) + 1)]
            entries = self.editor.add(join, "Transpose", entries, perm=order)
        if attribute(join, "new_axis", 0):
            return entries
        sizes = _sizes(*self.shape[:axis], -1, *self.shape[axis + 1 :])
        return self.editor.add(join, "Reshape", entries, sizes)

    # Following the list

    def _in_body(self, loop: ir.Node, index: int) -> list[_Append]:
        body: ir.Graph = attribute(loop, "body")
        if index + 2 >= len(body.inputs):
            raise Declined("it is not a carried value")
        start, appends = self._follow(body, body.outputs[index + 1])
        if start is not body.inputs[index + 2]:
            raise Declined("the list is replaced")
        return appends

    def _follow(self, graph: ir.Graph, value: ir.Value) -> tuple[ir.Value, list[_Append]]:
        """Go back from a graph's output. Return the list that enters it, and the appends."""
        appends: list[_Append] = []
        uses_as_output = 1
        while True:
            self.lists.add(value)
            node = value.producer()
            if value.graph is graph and list(graph.outputs).count(value) != uses_as_output:
                raise Declined("the list is handed on twice")
            if node is None or node.graph is not graph:
                return value, appends[::-1]
            self.steps.add(node)
            uses_as_output = 0
            if op_of(node) == "Identity":
                value = operand(node)
            else:
                value, append = self._append(node, list(node.outputs).index(value))
                appends.append(append)

    def _append(self, node: ir.Node, index: int) -> tuple[ir.Value, _Append]:
        if appended_by(self.facts, node.outputs[0]) is node:
            self.entries.append(operand(node, 1))
            return operand(node), _Append(node, index, [])
        if op_of(node) == "If":
            branches = [branch_for(node, taken) for taken in (True, False)]
            (start, first), (other, second) = (self._follow(b, b.outputs[index]) for b in branches)
            if start is other:
                return start, _Append(node, index, [first, second])
        if op_of(node) == "Loop" and node in self.facts.loops:
            bounds = [max(n, 1) for n in step_bounds(self.facts, node) if isinstance(n, int)]
            if bounds and min(bounds) <= _MOST_PLACES:
                within = [self._in_body(node, index)]
                return operand(node, index + 2), _Append(node, index, within, min(bounds))
        raise Declined("it is not known how much is appended")

    # Building the masks

    def _nothing(self, *counts: int) -> tuple[Array, Array]:
        return np.zeros([*counts, *self.shape], self.dtype.numpy()), np.zeros(counts, bool)

    def _places(self, graph: ir.Graph, appends: list[_Append], spare: int = 0) -> _Places:
        """Return new values in the graph, with that many empty places after its own."""
        parts: list[tuple[ir.Value | Array, ir.Value | Array]] = [
            self._places_of(append) for append in appends
        ]
        parts += [self._nothing(spare)] * bool(spare or not parts)
        add = functools.partial(self.editor.add, graph[-1])
        values, mask = (add("Concat", *column, axis=0) for column in zip(*parts, strict=True))
        return _Places(values, mask, _count(appends) + spare)

    def _places_of(self, append: _Append) -> tuple[ir.Value | Array, ir.Value | Array]:
        node = append.node
        if op_of(node) == "If":
            return self._places_of_if(append)
        if op_of(node) == "Loop":
            return self._places_of_loop(append)
        return self.editor.add(node, "Unsqueeze", operand(node, 1), axes=[0]), np.ones(1, bool)

    def _places_of_if(self, append: _Append) -> tuple[ir.Value, ir.Value]:
        node, size = append.node, _count([append])
        for taken, appends in zip((True, False), append.within, strict=True):
            branch = branch_for(node, taken)
            places = self._places(branch, appends, spare=size - _count(appends))
            branch.outputs.pop(append.index)
            branch.outputs.extend(places[:2])
        olds: list[ir.Value | None] = [v for i, v in enumerate(node.outputs) if i != append.index]
        *_, values, mask = _reissue(self.editor, node, [operand(node)], [*olds, None, None]).outputs
        return values, mask

    def _places_of_loop(self, append: _Append) -> tuple[ir.Value, ir.Value]:
        """Each step fills its own row of a buffer."""
        node, editor = append.node, self.editor
        body: ir.Graph = attribute(node, "body")
        places = self._places(body, append.within[0])
        add = functools.partial(editor.add, body[-1])
        rows = np.arange(append.repeats).reshape(-1, 1)
        empty_values, empty_mask = self._nothing(append.repeats, places.size)
        values, mask = _new_input(editor, self.dtype), _new_input(editor, ir.DataType.BOOL)
        is_own_row = add("Equal", rows.reshape(-1, 1, *[1] * len(self.shape)), body.inputs[0])
        new_values = add("Where", is_own_row, places.values, values)
        new_mask = add("Or", add("And", add("Equal", rows, body.inputs[0]), places.mask), mask)
        carried = [
            (empty_values, values, new_values),
            (empty_mask, mask, new_mask),
        ]
        new, (values, mask) = _reissue_loop(editor, node, append.index, carried, [])
        flat = editor.add(new, "Reshape", values, _sizes(-1, *self.shape))
        return flat, editor.add(new, "Reshape", mask, _sizes(-1))


def _count(appends: list[_Append]) -> int:
    """Return the most tensors that they can append."""
    return sum(each.repeats * max(map(_count, each.within), default=1) for each in appends)


def _sizes(*sizes: int) -> Array:
    return np.array(sizes, np.int64)
