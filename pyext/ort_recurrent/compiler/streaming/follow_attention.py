"""Follow the values that have an entry for each pair of frames, as an attention's scores do.

They start at a product of frames with frames, and end at one that sums over the keys. In between
they are masked and normalised. A mask must hide every key that lies more than some number of frames
ahead. The keys and values then become caches, which grow unless it hides those far behind too.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler.editing.editor import graph_of
from ort_recurrent.compiler.facts.finder import Facts
from ort_recurrent.compiler.graph.fact import Array, Fact, constant_fact
from ort_recurrent.compiler.graph.nodes import Declined, operand, reads
from ort_recurrent.compiler.graph.symbols import Expr
from ort_recurrent.compiler.ops import arguments as args
from ort_recurrent.compiler.ops.axes import MIXED, Kept
from ort_recurrent.compiler.ops.elementwise import Elementwise
from ort_recurrent.compiler.ops.record import Op
from ort_recurrent.compiler.ops.table import record_of
from ort_recurrent.compiler.streaming.delays import Band, Timing
from ort_recurrent.compiler.streaming.follow_timing import TimingPlan
from ort_recurrent.compiler.streaming.masks import Masks, by_distance
from ort_recurrent.compiler.streaming.time_axis import TimeAxis, check_fits_any_length

# A key whose score is lowered by this much gets no weight, as long as no real score is that large.
_HIDDEN = -1000
_HIGH_SCORE = 100


@dataclass
class Attention:
    scores: ir.Node  # its inputs are the queries and the keys
    size: Expr
    nodes: list[ir.Node] = field(default_factory=list)  # between the two products
    # What the masks that those read hold, by the distance from a query to a key.
    masks: dict[ir.Value, Array] = field(default_factory=dict)
    softmax: ir.Node | None = None
    masked: set[ir.Value] = field(default_factory=set)  # the scores that some mask has changed
    weights: set[ir.Value] = field(default_factory=set)  # what follows from the Softmax alone
    # For each of the two products, its second input (the keys, the values) and its axis of time.
    cached: dict[ir.Node, tuple[ir.Value, int]] = field(default_factory=dict)
    band: Band = field(default_factory=Band)
    key_timing: Timing = field(default_factory=Timing)  # of both, before they join their caches


class AttentionFollower:
    def __init__(self, plan: TimingPlan) -> None:
        self.plan, self.facts, self.frames = plan, plan.facts, plan.frames
        # Each has the queries and the keys on its last two axes.
        self.pairs: dict[ir.Value, Attention] = {}
        self.finished: list[Attention] = []

    def try_to_start(self, node: ir.Node) -> bool:
        """Return whether the node multiplies each frame with each, and if so follow its result."""
        record = record_of(self.facts, node)
        if not record.is_product() or not all(value in self.frames for value in node.inputs):
            return False
        rank = len(record.result_shape())
        uses = [self._use_of_time(record, index) for index in (0, 1)]
        if uses != [Kept(rank - 2), Kept(rank - 1)]:
            return False
        attention = Attention(node, self.plan.size_of(operand(node)))
        self._check_frames(attention, operand(node), operand(node, 1))
        if operand(node) is operand(node, 1):
            raise Declined("it reads one value as both its queries and its keys")
        self.pairs[node.outputs[0]] = attention
        return True

    def _use_of_time(self, record: Op, index: int) -> object:
        return record.axes(index)[self.frames[record.input(index)].axis]

    def _check_frames(self, attention: Attention, *values: ir.Value) -> None:
        for value in values:
            self.plan.check_can_hold(value)
            if self.plan.size_of(value) != attention.size:
                raise Declined("it attends between sequences of different lengths")

    def visit(self, node: ir.Node) -> None:
        """Follow a node that reads pairs."""
        attention, *others = (self.pairs[v] for v in reads(node) if v in self.pairs)
        if any(other is not attention for other in others) or attention.cached:
            raise Declined("it uses the scores of an attention outside that attention")
        record = record_of(self.facts, node)
        if record.is_product():
            return self._finish(attention, record)
        if not self.frames.keys().isdisjoint(reads(node)):
            raise Declined("it masks an attention by the data; leave out any mask for padding")
        for index, value in enumerate(node.inputs):
            if value in self.pairs:
                self._check_keeps_pairs(attention, record, index)
        if isinstance(record, Elementwise):
            check_fits_any_length(self.facts, node, [-2, -1])
        self._follow_masking(attention, node)
        attention.nodes.append(node)
        self._note_pairs(attention, node)
        if record.name == "Softmax":
            attention.softmax = node
            attention.weights.add(node.outputs[0])

    def _follow_masking(self, attention: Attention, node: ir.Node) -> None:
        """Check that no score gets round a mask, as masks are read with scores of 0."""
        given = {value for value in reads(node) if value in self.pairs}
        if given <= attention.weights:
            attention.weights.add(node.outputs[0])
        elif len(given) > 1 and not given.isdisjoint(attention.masked | attention.weights):
            raise Declined("it joins masked scores to others, which may bring hidden frames back")
        if given & attention.masked or self._masks_of([node]):
            attention.masked.add(node.outputs[0])

    def _masks_of(self, nodes: Iterable[ir.Node]) -> list[ir.Value]:
        others = (value for node in nodes for value in reads(node) if value not in self.pairs)
        return [value for value in dict.fromkeys(others) if not self.facts(value).load]

    def _check_keeps_pairs(self, attention: Attention, record: Op, index: int) -> None:
        rank = len(record.result_shape())
        is_softmax = record.name == "Softmax" and attention.softmax is None
        if record.axes(index)[-2:] != [Kept(rank - 2), MIXED if is_softmax else Kept(rank - 1)]:
            raise Declined("it mixes the scores of an attention, other than by one Softmax")
        if record.name in ("Reshape", "Expand"):
            raise Declined("it gives the scores of an attention a shape that holds the length")

    def _note_pairs(self, attention: Attention, node: ir.Node) -> None:
        """Record its result, whose sizes a mask that is cut from a table would hide."""
        result = node.outputs[0]
        shape = args.shape_of(self.facts, result)[:-2]
        self.facts.set(result, Fact(self.facts(result).dtype, (*shape, *[attention.size] * 2)))
        self.pairs[result] = attention

    def _finish(self, attention: Attention, record: Op) -> None:
        weights, values = record.input(), record.input(1)
        is_mixing = weights in self.pairs and values in self.frames
        if not is_mixing or not record.sums_over(record.input_rank() - 1, self.frames[values].axis):
            raise Declined("it mixes the scores of an attention, and not the values by them")
        query_use = record.axes(0)[-2]
        if weights not in attention.weights or not isinstance(query_use, Kept):
            raise Declined("it attends to all frames with no Softmax under a mask")
        self._check_frames(attention, values)
        attention.band = self._read_masks(attention, weights)
        for product in attention.scores, record.node:
            frames = operand(product, 1)
            attention.cached[product] = frames, self.frames[frames].axis
        self.frames[record.node.outputs[0]] = TimeAxis(query_use.axis)
        attention.key_timing = self.plan.add_attention(
            attention.scores, record.node, attention.band
        )
        self.finished.append(attention)

    def _read_masks(self, attention: Attention, weights: ir.Value) -> Band:
        """Return the keys that a query sees: those that get weight when all scores are 0."""
        assert attention.softmax is not None
        masks = self._masks_of(attention.nodes)
        if not masks:
            raise Declined("it attends to all frames, so it looks ahead; give it a causal mask")
        reader = Masks(self.facts, graph_of(attention.scores), masks, attention.size)
        facts, length = reader.computed(), reader.length
        attention.masks = {mask: by_distance(facts, mask, length) for mask in masks}

        _suppose_scores(facts, attention, length, 0)
        lowered = by_distance(facts, operand(attention.softmax), length).reshape(-1, 2 * length - 1)
        if not (lowered[:, length - 1] > _HIDDEN / 2).all():
            raise Declined("its mask hides a frame from itself")
        seen = np.flatnonzero((~(lowered <= _HIDDEN)).any(axis=0)) - (length - 1)
        if seen[-1] == length - 1:
            raise Declined("its mask leaves frames in view however far ahead they are")
        band = Band(None if seen[0] == 1 - length else -int(seen[0]), int(seen[-1]))
        distances = np.arange(length) - np.arange(length)[:, None]
        is_hidden = (distances < seen[0]) | (distances > seen[-1])

        def hides() -> bool:
            final = facts(weights).constant
            return final is not None and not final[..., is_hidden].any()

        if not hides():
            raise Declined("it gives weight to hidden frames after its Softmax")
        _suppose_scores(facts, attention, length, _HIGH_SCORE)
        if not hides():
            raise Declined("its mask does not hide frames whose scores are high")
        return band


def _suppose_scores(facts: Facts, attention: Attention, length: int, score: int) -> None:
    """Have the facts compute the attention's nodes, for the same score in every pair."""
    scores = attention.scores.outputs[0]
    dtype, rank = facts(scores).dtype, facts(scores).rank
    if dtype is None or rank is None:
        raise Declined("the type of its scores is not known")
    shape = *[1] * (rank - 2), length, length
    facts.set(scores, constant_fact(np.full(shape, score, dtype.numpy())))
    for node in attention.nodes:
        facts.add_node(node)
