"""Turn what a Loop does with a list, other than append in every step, into work on tensors.

`out[-1]` becomes a carried value, and `len(out)` a count of steps. Where an If or an inner loop
decides whether to append, each step gives all that it might have appended, with a mask:

    for t in range(T):                  for t in range(T):
        if word != blank:       ->          words[t], kept[t] = word, word != blank
            out.append(word)            stack(out) = words[kept]
"""

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler import policy
from ort_recurrent.compiler.editing.editor import Editor, graph_of, sweep
from ort_recurrent.compiler.facts.dead_ends import branch_for
from ort_recurrent.compiler.facts.queries import appended_by, listed_tensors
from ort_recurrent.compiler.facts.trip_count import step_bounds
from ort_recurrent.compiler.graph.fact import INTEGERS, Array
from ort_recurrent.compiler.graph.loop_node import LoopNode
from ort_recurrent.compiler.graph.nodes import (
    Declined,
    attribute,
    is_used,
    made_by,
    op_of,
    operand,
    subgraphs,
)
from ort_recurrent.compiler.loops.appends import Append, AppendTrace
from ort_recurrent.compiler.ops.arguments import positive_axis


def simplify_lists(editor: Editor, node: ir.Node) -> tuple[ir.Node, Declined | None]:
    """Simplify a Loop's lists. Return the new Loop, and why it must stay in ORT, if it must."""
    facts, loop, fault = editor.facts, LoopNode(node), None
    for inner in [state.inner for state in loop.states()]:
        # Dropping a list moves the states after it.
        index = [state.inner for state in loop.states()].index(inner)
        state = loop.state(index)
        try:
            seeds = listed_tensors(facts, state.initial)
        except Declined:
            continue  # it is no list, or one that an outer loop carries
        insert = made_by(facts.source(state.next), "SequenceInsert")
        try:
            if insert is None or facts.source(operand(insert)) is not inner:
                if inner not in facts.carried_from and is_used(state.final):
                    loop = _Masker(editor).replace_list(loop, index, seeds)
            elif appended_by(facts, state.next):
                loop = _replace_reads(editor, loop, insert, seeds)
        except Declined as declined:
            fault = Declined(f"its list {inner.name!r} cannot be collected: {declined}")
    return loop.node, fault


def _replace_reads(
    editor: Editor, loop: LoopNode, insert: ir.Node, seeds: list[ir.Value]
) -> LoopNode:
    """Replace each `len(out)` and `out[-1]` of a list that every step appends to."""
    facts, body, piece = editor.facts, graph_of(insert), operand(insert, 1)
    before, after, last = facts.source(operand(insert)), insert.outputs[0], None
    replacements = {}
    for node in list(body):
        if op_of(node) not in ("SequenceLength", "SequenceAt"):
            continue
        listed = facts.source(operand(node))
        if listed not in (before, after):
            continue
        if op_of(node) == "SequenceLength" and facts(loop.iteration).rank == 0:
            earlier = np.array(len(seeds) + (listed is after), np.int64)
            replacements[node.outputs[0]] = editor.add(node, "Add", loop.iteration, earlier)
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
    new_loop, _ = _reissue_loop(editor, loop, None, carried)
    editor.remove(loop.node)
    return LoopNode(new_loop)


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
    """Replace a node whose graphs have changed. ``olds`` has None for each new output.

    The old node is left without graphs, so the caller must remove it, or sweep its graph.
    """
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
    editor.note_change()
    return new


def _reissue_loop(
    editor: Editor,
    loop: LoopNode,
    dropped: int | None,
    states: Sequence[tuple[ir.Value | Array, ir.Value, ir.Value]],
    scan_outputs: Sequence[ir.Value] = (),
) -> tuple[ir.Node, list[ir.Value]]:
    """Drop a state, and add others as (initial, inner, next). Return the added outputs too."""
    body = loop.body
    inputs: list[ir.Value | Array | None] = list(loop.node.inputs)
    olds: list[ir.Value | None] = list(loop.node.outputs)
    for initial, inner, following in states:
        olds.insert(loop.state_count, None)
        body.outputs.insert(loop.next_index(loop.state_count), following)
        body.inputs.append(inner)
        inputs.append(initial)
    body.outputs.extend(scan_outputs)
    olds += [None] * len(scan_outputs)
    if dropped is not None:
        del inputs[loop.input_index(dropped)], olds[dropped]
        body.outputs.pop(loop.next_index(dropped))
        body.inputs.pop(loop.input_index(dropped))
    new = _reissue(editor, loop.node, inputs, olds)
    return new, [value for old, value in zip(olds, new.outputs, strict=True) if old is None]


class _Masker:
    """Replaces a list by *places*: a stack of all that may be appended, and a mask of what is."""

    def __init__(self, editor: Editor) -> None:
        self.editor, self.facts = editor, editor.facts
        self.repeats: dict[ir.Node, int] = {}  # the most steps of each inner loop

    def replace_list(self, loop: LoopNode, index: int, seeds: list[ir.Value]) -> LoopNode:
        """Replace a list by values and a mask. Raises Declined before it changes anything."""
        trace = AppendTrace(loop, index, self._is_append, self._is_short)
        entries = [operand(insert, 1) for insert in trace.appenders]
        final = loop.node.outputs[index]
        joins, add = list(final.consumers()), functools.partial(self.editor.add, loop.node)
        if final.is_graph_output() or set(map(op_of, joins)) != {"ConcatFromSequence"}:
            raise Declined("the list is used for more than joining it")
        if trace.is_read():
            raise Declined("the loop reads the list")
        kinds = {(self.facts(each).dtype, self.facts(each).shape) for each in entries + seeds}
        if not entries or len(kinds) > 1 or not self.facts(entries[0]).size:
            raise Declined("the list's tensors may differ in shape")
        ((dtype, shape),) = kinds
        if dtype not in (ir.DataType.FLOAT, *INTEGERS):
            raise Declined("a program cannot hold the list's tensors")
        self.dtype, self.shape = dtype, [size for size in shape or () if isinstance(size, int)]
        ranks = {join: len(self.shape) + bool(attribute(join, "new_axis", 0)) for join in joins}
        axes = {join: positive_axis(attribute(join, "axis"), rank) for join, rank in ranks.items()}

        places = self._places(loop.body, trace.appends)
        new, (values, mask) = _reissue_loop(self.editor, loop, index, [], places)
        kept = add("Compress", *self._flat(loop.node, values, mask), axis=0)
        if seeds:
            kept = add("Concat", *(add("Unsqueeze", s, axes=[0]) for s in seeds), kept, axis=0)
        for join in joins:
            self.editor.replace(join.outputs[0], self._joined(kept, join, axes[join]))
        self.editor.remove(*joins, loop.node)
        return LoopNode(new)

    def _joined(self, entries: ir.Value, join: ir.Node, axis: int) -> ir.Value:
        """Return what a ConcatFromSequence gives, from the list's tensors along a first axis."""
        if axis:
            order = [*range(1, axis + 1), 0, *range(axis + 1, len(self.shape) + 1)]
            entries = self.editor.add(join, "Transpose", entries, perm=order)
        if attribute(join, "new_axis", 0):
            return entries
        sizes = _sizes(*self.shape[:axis], -1, *self.shape[axis + 1 :])
        return self.editor.add(join, "Reshape", entries, sizes)

    def _is_append(self, node: ir.Node) -> bool:
        return appended_by(self.facts, node.outputs[0]) is node

    def _is_short(self, loop: ir.Node) -> bool:
        """Return whether an inner loop has a small bound on its steps, and note it in `repeats`."""
        bounds = step_bounds(self.facts, loop) if loop in self.facts.loops else []
        small = [max(n, 1) for n in bounds if isinstance(n, int) and n <= policy.MOST_INNER_APPENDS]
        self.repeats[loop] = min(small, default=0)
        return bool(small)

    def _count(self, appends: list[Append]) -> int:
        """Return the most tensors that they can append."""
        return sum(
            self.repeats.get(each.node, 1) * max(map(self._count, each.within), default=1)
            for each in appends
        )

    def _nothing(self, *counts: int) -> tuple[Array, Array]:
        return np.zeros([*counts, *self.shape], self.dtype.numpy()), np.zeros(counts, bool)

    def _places(self, graph: ir.Graph, appends: list[Append], spare: int = 0) -> list[ir.Value]:
        """Return the values and the mask of a graph, with ``spare`` empty places after its own."""
        parts = [self._places_of(append) for append in appends]
        parts += [self._nothing(spare)] * bool(spare or not parts)
        add = functools.partial(self.editor.add, graph[-1])
        return [add("Concat", *column, axis=0) for column in zip(*parts, strict=True)]

    def _places_of(self, append: Append) -> tuple[ir.Value | Array, ir.Value | Array]:
        node = append.node
        if op_of(node) == "If":
            return self._places_of_if(append)
        if op_of(node) == "Loop":
            return self._places_of_loop(append)
        return self.editor.add(node, "Unsqueeze", operand(node, 1), axes=[0]), np.ones(1, bool)

    def _places_of_if(self, append: Append) -> tuple[ir.Value, ir.Value]:
        node, size = append.node, self._count([append])
        for taken, appends in zip((True, False), append.within, strict=True):
            branch = branch_for(node, taken)
            places = self._places(branch, appends, spare=size - self._count(appends))
            branch.outputs.pop(append.index)
            branch.outputs.extend(places)
        olds: list[ir.Value | None] = [v for i, v in enumerate(node.outputs) if i != append.index]
        *_, values, mask = _reissue(self.editor, node, [operand(node)], [*olds, None, None]).outputs
        return values, mask

    def _places_of_loop(self, append: Append) -> tuple[ir.Value, ir.Value]:
        """Give an inner loop a buffer, of which each step fills its own row."""
        loop, editor, repeats = LoopNode(append.node), self.editor, self.repeats[append.node]
        own_values, own_mask = self._places(loop.body, append.within[0])
        add = functools.partial(editor.add, loop.body[-1])
        rows = np.arange(repeats).reshape(-1, 1)
        empty_values, empty_mask = self._nothing(repeats, self._count(append.within[0]))
        values, mask = _new_input(editor, self.dtype), _new_input(editor, ir.DataType.BOOL)
        is_own_row = add("Equal", rows.reshape(-1, 1, *[1] * len(self.shape)), loop.iteration)
        new_values = add("Where", is_own_row, own_values, values)
        new_mask = add("Or", add("And", add("Equal", rows, loop.iteration), own_mask), mask)
        carried = [(empty_values, values, new_values), (empty_mask, mask, new_mask)]
        new, (values, mask) = _reissue_loop(editor, loop, append.index, carried)
        return self._flat(new, values, mask)

    def _flat(self, at: ir.Node, values: ir.Value, mask: ir.Value) -> tuple[ir.Value, ir.Value]:
        flat = self.editor.add(at, "Reshape", values, _sizes(-1, *self.shape))
        return flat, self.editor.add(at, "Reshape", mask, _sizes(-1))


def _sizes(*sizes: int) -> Array:
    return np.array(sizes, np.int64)
