"""Small questions about a value: where it was moved from, what reads it, and what it holds."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ort_recurrent.compiler.facts.finder import Facts
from ort_recurrent.compiler.graph import layouts
from ort_recurrent.compiler.graph.fact import FactSource
from ort_recurrent.compiler.graph.geometry import is_reversal
from ort_recurrent.compiler.graph.nodes import (
    Declined,
    attribute,
    made_by,
    op_of,
    operand,
    operands,
    optional_input,
)
from ort_recurrent.compiler.graph.symbols import Int
from ort_recurrent.compiler.ops import arguments as args
from ort_recurrent.compiler.ops.record import Trait
from ort_recurrent.compiler.ops.table import MOVES, ops_with

MOVING_OPS = MOVES | ops_with(Trait.PASSES_ON)


def moved_from(value: ir.Value) -> ir.Value:
    """Return the value that this one is a part or a rearrangement of."""
    while (node := value.producer()) is not None and op_of(node) in MOVING_OPS - {"Concat"}:
        value = operand(node)
    return value


def _fed_by_shape(facts: Facts, measure: ir.Node) -> set[ir.Node | None]:
    """Return the nodes at which arithmetic on a shape ends; None stands for a graph's output."""
    ends: set[ir.Node | None] = set()
    pending, seen = [measure], {measure}
    while pending:
        node = pending.pop()
        if any(facts(v).elements is None and facts(v).fill is None for v in node.outputs):
            ends.add(node)
            continue
        for output in node.outputs:
            ends |= {None} if output.is_graph_output() else set()
            pending += [reader for reader in output.consumers() if reader not in seen]
            seen.update(output.consumers())
    return ends


def reader_chain(facts: Facts, value: ir.Value) -> Iterator[tuple[ir.Node, bool]]:
    """Yield the chain of nodes after a value, while each is the only one to read the elements.

    Exporters also take such values' shapes, to give a later Reshape or ReverseSequence its sizes.
    With each node comes whether all such uses end in it or before: then nothing else needs the
    values so far.
    """
    waiting: set[ir.Node | None] = set()
    while not value.is_graph_output():
        uses = [(node, index) for node, index in value.uses() if op_of(node) != "Shape"]
        if len(uses) != 1 or uses[0][1] != 0 or uses[0][0].graph is not value.graph:
            return
        for measure in value.consumers():
            waiting |= _fed_by_shape(facts, measure) if op_of(measure) == "Shape" else set()
        node = uses[0][0]
        waiting.discard(node)
        yield node, not waiting
        value = node.outputs[0]


def joined_on_features(values: list[ir.Value], layout: str) -> ir.Value | None:
    """Return the Concat of ``values`` on their axis H, if that is all that reads them."""
    readers = {node for value in values for node in value.consumers()}
    if len(readers) != 1 or any(value.is_graph_output() for value in values):
        return None
    (concat,) = readers
    joins_them = op_of(concat) == "Concat" and list(concat.inputs) == values
    if not joins_them or concat.graph is not values[0].graph:
        return None
    axes = layouts.axes_of(layout)
    on_features = "H" in axes and axes.index("H") - attribute(concat, "axis") in (0, len(axes))
    return concat.outputs[0] if on_features else None


@dataclass(frozen=True)
class PickedAxis:
    source: ir.Value
    axis: int
    keeps_axis: bool


def _entries(facts: Facts, node: ir.Node) -> tuple[int, list[Int | None]]:
    if op_of(node) == "Split":
        axis, ranges = args.split_ranges(facts, node)
        return axis, [r.start if len(r) == 1 else None for r in ranges]
    if op_of(node) == "Gather":
        index = facts(operand(node, 1))
        return args.axis_of(facts, node), [index.scalar if index.rank == 0 else None]
    cuts = args.slices(facts, node)
    if len(cuts) != 1 or args.shape_of(facts, node.outputs[0])[cuts[0][0]] != 1:
        return 0, [None]
    return cuts[0][0], [cuts[0][1]]


def picks_of(facts: Facts, node: ir.Node) -> dict[ir.Value, tuple[PickedAxis, int]]:
    """Return the axis and the index for each of the node's outputs that is one entry."""
    picks = op_of(node) in ("Gather", "Slice", "Split")
    if not picks or facts(node.outputs[0]).symbolic is not None:
        return {}
    try:
        axis, indices = _entries(facts, node)
        size = args.shape_of(facts, operand(node))[axis]
    except Declined:
        return {}
    picked = PickedAxis(facts.source(operand(node)), axis, op_of(node) != "Gather")
    return {
        value: (picked, index)
        for value, index in zip(node.outputs, indices, strict=True)
        if isinstance(index, int) and index >= 0 and not (isinstance(size, int) and index >= size)
    }


@dataclass(frozen=True)
class Reversal:
    axis: int
    lengths: ir.Value | None = None  # None if the whole axis is reversed, in every row


def reversal_of(facts: Facts, node: ir.Node | None) -> Reversal | None:
    if node is None or op_of(node) not in ("ReverseSequence", "Slice"):
        return None
    try:
        shape = args.shape_of(facts, operand(node))
        if op_of(node) == "Slice":
            cuts = args.slices(facts, node)
            reverses = len(cuts) == 1 and is_reversal(shape[cuts[0][0]], *cuts[0][1:])
            return Reversal(cuts[0][0]) if reverses else None
    except Declined:
        return None
    time, batch = attribute(node, "time_axis", 0), attribute(node, "batch_axis", 1)
    if {time, batch} != {0, 1} or len(shape) < 2:
        return None
    lengths = facts(operand(node, 1))
    is_whole = lengths.shape == (shape[batch],) and lengths.uniform == shape[time]
    return Reversal(time, None if is_whole else operand(node, 1))


def appended_by(facts: FactSource, sequence: ir.Value) -> ir.Node | None:
    """Return the node that makes the sequence by adding a tensor to the end of another."""
    node = made_by(facts.source(sequence), "SequenceInsert")
    return node if node is not None and optional_input(node, 2) is None else None


def listed_tensors(facts: FactSource, sequence: ir.Value) -> list[ir.Value]:
    appended: list[ir.Value] = []
    while node := appended_by(facts, sequence):
        appended.append(operand(node, 1))
        sequence = operand(node)
    start = made_by(facts.source(sequence), "SequenceEmpty", "SequenceConstruct")
    if start is None:
        raise Declined(f"the sequence {sequence.name!r} starts with tensors that are not known")
    return operands(start) + appended[::-1]
