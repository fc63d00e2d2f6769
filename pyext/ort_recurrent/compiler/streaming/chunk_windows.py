"""Carry out a `TimingPlan`: give windows their earlier frames, and outputs only real ones."""

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ort_recurrent.base.timing_metadata import MAX_FRAMES, Flush, ModelTiming, OutputTiming
from ort_recurrent.compiler.graph.fact import Array, Fact
from ort_recurrent.compiler.graph.geometry import INT32_MAX, with_size
from ort_recurrent.compiler.graph.nodes import Declined, attributes_of, op_of, operand
from ort_recurrent.compiler.graph.recurrent_node import RecurrentNode, is_recurrent
from ort_recurrent.compiler.graph.symbols import Expr
from ort_recurrent.compiler.ops import arguments as args
from ort_recurrent.compiler.ops.axes import Counting, Running
from ort_recurrent.compiler.ops.record import Trait, has_trait
from ort_recurrent.compiler.ops.table import record_of
from ort_recurrent.compiler.streaming.chunk_attention import AttentionChunker
from ort_recurrent.compiler.streaming.clock import Clock, integer
from ort_recurrent.compiler.streaming.delays import History, Timing
from ort_recurrent.compiler.streaming.expose_state import StateExposer
from ort_recurrent.compiler.streaming.follow_chunks import ChunkProof, blaming


class WindowChunker:
    def __init__(self, proof: ChunkProof, states: StateExposer) -> None:
        self.proof, self.plan, self.states = proof, proof.plan, states
        self.editor, self.facts, self.graph = states.editor, states.facts, states.graph
        self.inputs = {v: proof.frames[v].axis for v in self.graph.inputs if v in proof.frames}
        self.endings = [v for v in self.graph.outputs if v in proof.endings]

        awaited = [feed.timing for feed in self.plan.results.values()]
        awaited += proof.final_timings.values()
        strides = -(-max((t.frames_to_flush for t in awaited), default=0) // self.plan.stride)
        self.flush_frames = strides * self.plan.stride
        if self.flush_frames > MAX_FRAMES:
            raise Declined(f"it looks more than {MAX_FRAMES} frames ahead")
        self.masks: dict[ir.Node, ir.Value | None] = {}  # the steps that each recurrence takes
        self.clock = Clock(states, *next(iter(self.inputs.items())), has_flush=strides > 0)

    def run(self) -> ModelTiming:
        """Rewrite every node for chunks but the recurrences, which must then be given `masks`."""
        plan = self.plan
        is_late = any(timing.delay for timing in plan.timings.values()) or self.flush_frames
        if (is_late or plan.has_attention) and not args.opset_has(self.facts.opset, "Range"):
            raise Declined("looking ahead and attention need opset 11 or later")
        for node in plan.feeds:
            with blaming(node):
                self._feed(node)
        for attention in self.proof.attention.finished:
            with blaming(attention.scores):
                AttentionChunker(attention, self.states, self.clock).run()
        outputs, held_back = {}, [value.name or "" for value in self.endings]
        for value, feed in plan.results.items():
            name = value.name or ""
            outputs[name] = OutputTiming(plan.frames[value].axis, feed.timing.delay)
            held_back += [name] if feed.timing.frames_to_flush else []
            self._finish_output(value, feed.histories, feed.timing)
        for node in reversed(plan.uncounted):
            self._divide_by_share(node)
        for node, count in plan.counts.items():
            with blaming(node):
                self._count_on(node, count)
        self.masks = {node: self._steps_to_take(node) for node in self.proof.recurrences}
        if plan.stride > 1:
            self._require_whole_strides()
        self.editor.note_change()
        flush = None
        if self.flush_frames:
            flush = Flush(self.clock.ended.name or "", self.flush_frames, held_back)
        inputs = {value.name or "": axis for value, axis in self.inputs.items()}
        # A count of frames alone changes no output's length.
        position = self.clock.position_name if is_late else None
        return ModelTiming(plan.stride, inputs, outputs, position, flush)

    # What nodes read

    def _feed(self, node: ir.Node) -> None:
        if node in self.plan.windows:
            (frames,) = self.plan.feeds[node]
            record, index = record_of(self.facts, node), node.inputs.index(frames)
            constant = functools.partial(self.editor.constant, self.graph)
            record.remove_padding(index, self.plan.windows[node], constant)
        for value, feed in self.plan.feeds[node].items():
            fed = self._with_histories(node, value, value, feed.histories)
            if node in self.proof.last_steps and self._has_frames_outside(feed.timing):
                self.plan.check_can_hold(value)
                fed = self._last_real_frame(node, value, fed, feed.timing)
            if fed is not value and op_of(node) == "Loop":
                raise Declined("it stays a loop, and its frames must wait for others")
            for index, given in enumerate(node.inputs):
                if given is value:
                    node.replace_input_with(index, fed)
        if node in self.plan.running:
            self._carry_total(node, self.plan.running[node])

    def _carry_total(self, node: ir.Node, running: Running) -> None:
        """Have the node's sums go on from the total so far. It then only cuts them out."""
        add, axis, (like,) = self.editor.add, running.axis, self.plan.feeds[node]
        neutral = self.editor.constant(self.graph, self._scalar_like(like, running.neutral))
        total, finish = self._open(node, like, 1, neutral)
        joined = add(node, "Concat", total, operand(node), axis=axis)
        sums = add(node, node.op_type, joined, operand(node, 1))
        finish(self._cut(node, sums, axis, -1, INT32_MAX))
        own = self._cut(node, sums, axis, *((0, -1) if running.is_exclusive else (1, INT32_MAX)))
        _make_identity(node, own)

    def _count_on(self, node: ir.Node, count: Counting) -> None:
        """Have the node count the frames from the start of the sequence."""
        add, result = self.editor.add, node.outputs[0]
        assert isinstance(count.length, Expr)
        positions = self.clock.positions(self.plan.lengths[count.length])
        if count.is_table:
            return _make_identity(
                node, add(node, "Gather", operand(node), positions, axis=count.axis)
            )
        numbers = self.clock.add("Add", self.clock.add("Mul", positions, count.step), count.start)
        _make_identity(node, add(node, "Cast", numbers, to=int(self.facts(result).dtype or 0)))

    def _has_frames_outside(self, timing: Timing) -> bool:
        return timing.delay > 0 or self.clock.has_flush

    def _with_histories(
        self, node: ir.Node, like: ir.Value, chunk: ir.Value, histories: Sequence[History]
    ) -> ir.Value:
        """Apply the histories to ``chunk``, which has the type and the axes of ``like``."""
        add, axis = self.editor.add, self.plan.frames[like].axis
        for history in histories:
            if history.fill is None:
                fill = self._cut(node, chunk, axis, 0, 1)
            else:
                fill = self.editor.constant(self.graph, self._scalar_like(like, history.fill))
            has_early = history.fills_start and history.of.delay > 0
            if has_early or (history.fills_end and self.clock.has_flush):
                within = self._along(node, like, self.clock.within(history.of))
                chunk = self.states.choose(node, within, chunk, fill)
            if history.kept > 0:
                own = fill if history.fills_start else None
                earlier, finish = self._open(node, like, history.kept, own)
                chunk = add(node, "Concat", earlier, chunk, axis=axis)
                finish(self._cut(node, chunk, axis, -history.kept, INT32_MAX))
            if history.kept < 0 or history.unread:
                end = -history.unread or INT32_MAX
                chunk = self._cut(node, chunk, axis, max(-history.kept, 0), end)
        return chunk

    def _open(
        self, node: ir.Node, like: ir.Value, count: int, own: ir.Value | None
    ) -> StateExposer.Opened:
        """Add a state that holds ``count`` frames of a value."""
        shape = with_size(args.shape_of(self.facts, like), self.plan.frames[like].axis, count)
        is_fixed = all(isinstance(size, int) for size in shape)
        batch_axis = 0 if is_fixed and has_trait(node, Trait.BATCH_FIRST) else None
        return self.states.open(node, own, Fact(self.facts(like).dtype, shape), batch_axis)

    def _scalar_like(self, value: ir.Value, number: float) -> Array:
        dtype = self.facts(value).dtype
        if dtype is None or dtype == ir.DataType.STRING:
            raise Declined(f"{value.name!r} is not known to hold numbers")
        return np.array(number, dtype.numpy())

    def _cut(self, node: ir.Node, value: ir.Value, axis: int, start: int, end: int) -> ir.Value:
        return self.editor.add(node, "Slice", value, starts=[start], ends=[end], axes=[axis])

    def _along(self, node: ir.Node, like: ir.Value, vector: ir.Value) -> ir.Value:
        """Return a vector with an entry for each frame, so that it broadcasts to ``like``."""
        later = len(args.shape_of(self.facts, like)) - self.plan.frames[like].axis - 1
        axes = list(range(1, later + 1))
        return self.editor.add(node, "Unsqueeze", vector, axes=axes) if axes else vector

    def _last_real_frame(
        self, node: ir.Node, like: ir.Value, chunk: ir.Value, timing: Timing
    ) -> ir.Value:
        """Return the last frame of the sequence so far, in every place of the chunk."""
        add, axis = self.editor.add, self.plan.frames[like].axis
        earlier, finish = self._open(node, like, 1, None)
        within = add(node, "Cast", self.clock.within(timing), to=int(ir.DataType.INT64))
        count = add(node, "ReduceSum", within)
        # After `earlier`, the last real frame is at start + count.
        place = add(node, "Add", self.clock.bounds(timing)[0], count)
        place = add(node, "Where", add(node, "Less", count, integer(1)), integer(0), place)
        last = add(node, "Gather", add(node, "Concat", earlier, chunk, axis=axis), place, axis=axis)
        finish(add(node, "Identity", last))
        return add(node, "Expand", last, add(node, "Shape", chunk))

    def _divide_by_share(self, node: ir.Node) -> None:
        """Correct an average that now counts its padding: divide by the same average of ones."""
        editor, result = self.editor, node.outputs[0]
        ((value, feed),) = self.plan.feeds[node].items()
        shape = editor.add(node, "Shape", value)
        ones = editor.add(node, "Expand", self._scalar_like(value, 1), shape)
        ones = self._with_histories(node, value, ones, feed.histories[-1:])
        share = editor.add(node, "AveragePool", ones, **attributes_of(node))
        counted = editor.add(node, "AveragePool", operand(node), **attributes_of(node))
        editor.replace(result, editor.add(node, "Div", counted, share))

    def _steps_to_take(self, node: ir.Node) -> ir.Value | None:
        """Return the mask of a recurrence, if it must skip some frames."""
        timing = next(iter(self.plan.feeds[node].values())).timing
        has_lengths = is_recurrent(node) and "lengths" in RecurrentNode.read(node).inputs
        must_stop = self.clock.has_flush and (has_lengths or node in self.proof.final_timings)
        return self.clock.within(timing) if timing.delay or must_stop else None

    # The model's inputs and outputs

    def _finish_output(self, value: ir.Value, histories: Sequence[History], timing: Timing) -> None:
        anchor, axis = value.producer(), self.plan.frames[value].axis
        assert anchor is not None
        chunk = self._with_histories(anchor, value, value, histories)
        if timing.delay or timing.frames_to_flush:
            inputs = [chunk, *self.clock.bounds(timing)]
            chunk = self.editor.add(anchor, "Slice", *inputs, integer(axis))
        declared = list(value.shape or ())
        if chunk is not value:
            chunk.name, value.name = value.name, self.editor.fresh_name(f"{value.name}/whole")
            chunk.type, chunk.doc_string = value.type, value.doc_string
            self.graph.outputs[:] = [chunk if v is value else v for v in self.graph.outputs]
            declared[axis : axis + 1] = [ir.SymbolicDim(None)] if declared else []
            chunk.shape = ir.Shape(declared) if declared else None

    def _require_whole_strides(self) -> None:
        """Make a chunk that is not whole strides fail in any host, by a Gather out of range."""
        add, anchor, stride = self.editor.add, self.graph[-1], self.plan.stride
        numeric = [v for v in self.inputs if v.dtype not in (ir.DataType.BOOL, ir.DataType.STRING)]
        if not numeric:
            raise Declined("it has a stride, and no input of frames holds numbers")
        frames, count = numeric[0], self.clock.count
        readers = [use for use in frames.uses() if op_of(use.node) != "Shape"]
        whole = add(anchor, "Mul", add(anchor, "Div", count, integer(stride)), integer(stride))
        is_float = frames.dtype is not None and frames.dtype.is_floating_point()
        table = self._scalar_like(frames, 1).reshape(1) if is_float else integer(1)
        one = self.editor.add_node(anchor, "Gather", [table, add(anchor, "Sub", count, whole)])
        one.name = self.editor.fresh_name(f"a chunk must be a multiple of {stride} frames")
        if is_float:
            checked = add(anchor, "Mul", frames, one.outputs[0])
        else:  # Mul takes few integer types, and fewer before opset 14
            as_int64 = add(anchor, "Cast", frames, to=int(ir.DataType.INT64))
            product = add(anchor, "Mul", as_int64, one.outputs[0])
            checked = add(anchor, "Cast", product, to=int(frames.dtype or 0))
        for node, index in readers:
            node.replace_input_with(index, checked)


def _make_identity(node: ir.Node, value: ir.Value) -> None:
    """Have the node pass a value on. Its result stays the one that the plan knows."""
    node.op_type = "Identity"
    node.attributes.clear()
    node.replace_input_with(0, value)
    node.resize_inputs(1)
