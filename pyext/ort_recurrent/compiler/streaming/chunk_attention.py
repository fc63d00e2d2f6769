"""Rewrite an attention for chunks: its keys and values get caches, and its masks another shape."""

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler.graph.fact import Fact
from ort_recurrent.compiler.graph.geometry import INT32_MAX, with_size
from ort_recurrent.compiler.graph.nodes import op_of, operand
from ort_recurrent.compiler.graph.symbols import new_size
from ort_recurrent.compiler.ops import arguments as args
from ort_recurrent.compiler.streaming.clock import Clock
from ort_recurrent.compiler.streaming.expose_state import StateExposer
from ort_recurrent.compiler.streaming.follow_attention import Attention


class AttentionChunker:
    """Its queries, keys and values must have been given their delays already."""

    def __init__(self, attention: Attention, states: StateExposer, clock: Clock) -> None:
        self.attention, self.states, self.clock = attention, states, clock
        self.editor, self.facts = states.editor, states.facts

    def run(self) -> None:
        attention, add = self.attention, self.clock.add
        pairs = [node.outputs[0] for node in (attention.scores, *attention.nodes)]
        measures = [use.node for v in pairs for use in v.uses() if op_of(use.node) == "Shape"]
        for product, (frames, axis) in attention.cached.items():
            self._add_cache(product, frames, axis)

        shape = add("Shape", pairs[0])
        queries, keys = (add("Gather", shape, axis) for axis in (-2, -1))
        for node in measures:  # a chunk's length is that of its queries
            node.replace_input_with(0, add("Slice", operand(node), 0, queries, -1))
        # Each key's place in the chunk, which is below 0 for those from the cache.
        places = add("Add", self.clock.range(keys), add("Sub", queries, keys))
        rows = add("Unsqueeze", self.clock.range(queries), axes=[1])
        self._replace_masks(add("Add", add("Sub", places, rows), attention.band.ahead))
        self._hide_outside(places)

    def _add_cache(self, product: ir.Node, frames: ir.Value, axis: int) -> None:
        add, kept = self.editor.add, self.attention.band.kept
        if kept == 0:
            return
        shape = with_size(args.shape_of(self.facts, frames), axis, kept or new_size())
        earlier, finish = self.states.open_cache(Fact(self.facts(frames).dtype, shape), axis)
        joined = add(product, "Concat", earlier, operand(product, 1), axis=axis)
        product.replace_input_with(1, joined)
        if kept is None:
            finish(add(product, "Identity", joined))
        else:
            finish(add(product, "Slice", joined, starts=[-kept], ends=[INT32_MAX], axes=[axis]))

    def _replace_masks(self, distances: ir.Value) -> None:
        add = self.clock.add
        for mask, table in self.attention.masks.items():
            last = table.shape[-1] - 1
            index = self.clock.at_least(add("Add", distances, last // 2), 0)
            index = add("Where", add("Less", index, last), index, last)
            values = self.editor.as_value(self.attention.scores, table)
            chunked = add("Gather", values, index, axis=table.ndim - 1)
            for node, place in list(mask.uses()):
                if node in self.attention.nodes:
                    node.replace_input_with(place, chunked)

    def _hide_outside(self, places: ir.Value) -> None:
        """Hide the keys from before the sequence's start, and from after its end."""
        attention, timing = self.attention, self.attention.key_timing
        if not attention.band.kept and not timing.delay and not attention.band.ahead:
            return
        softmax = attention.softmax
        assert softmax is not None
        dtype = self.facts(operand(softmax)).dtype
        assert dtype is not None
        is_real, hidden = self.clock.are_within(places, timing), np.array(-np.inf, dtype.numpy())
        masked = self.editor.add(softmax, "Where", is_real, operand(softmax), hidden)
        softmax.replace_input_with(0, masked)
