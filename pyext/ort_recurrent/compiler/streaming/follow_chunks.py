"""Prove that a model can run in chunks, and find the recurrent nodes that step through time.

Each value is one of five kinds. For example, with x of shape [T, C]:

    y, h = GRU(Conv(x))    x and y hold *frames*; h is an *ending*, as y[-1] would be
    s = y @ Transpose(y)   holds *pairs* of frames, which follow_attention.py follows
    p = 1 / T              is *positional*: it holds no frames, yet would differ with the chunk
    w = Transpose(weights) is none of those, and the same for every chunk

Frames are followed from the inputs, and from nodes that count them, as Range(T) does. A node that
reads them must treat each step on its own, read them through a window, keep a running total, or be
a forward recurrence. An ending may go to the model's outputs, but not back into the frames. A
positional value may go to neither. A node that only *measures* a value, as a Reshape does its
shape, takes nothing from it.
"""

import contextlib
from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.facts.finder import Facts
from ort_recurrent.compiler.graph import layouts
from ort_recurrent.compiler.graph.fact import INTEGERS
from ort_recurrent.compiler.graph.geometry import is_past_any_end
from ort_recurrent.compiler.graph.nodes import (
    Declined,
    ancestors,
    describe,
    is_used,
    made_by,
    op_of,
    operand,
    reads,
)
from ort_recurrent.compiler.graph.recurrent_node import RecurrentNode, is_recurrent
from ort_recurrent.compiler.graph.symbols import Expr, product, sizes_in
from ort_recurrent.compiler.loops.node_ports import Ports, axes_of_steps, ports_of
from ort_recurrent.compiler.ops import arguments as args
from ort_recurrent.compiler.ops.axes import Running
from ort_recurrent.compiler.ops.record import RECORDS, Op, Trait, has_trait
from ort_recurrent.compiler.ops.table import record_of
from ort_recurrent.compiler.program.decoding import is_program
from ort_recurrent.compiler.streaming.delays import Timing
from ort_recurrent.compiler.streaming.follow_attention import AttentionFollower
from ort_recurrent.compiler.streaming.follow_timing import TimingPlan
from ort_recurrent.compiler.streaming.time_axis import (
    TimeAxis,
    depends_on_length,
    follow_time,
    repeated_over_time,
    time_axis_in,
)

NO_STEPS = "its main graph has no recurrent node or window that steps through a sequence"
_FOR_A_RECURRENCE = "Run each recurrence forwards only, over every frame, from a state of its own"


class NotStreamable(ValueError):
    """Chunks would not give what the whole sequence gives."""


class NothingToStream(NotStreamable):
    """No node steps along the axis, as none does along a batch."""


@contextlib.contextmanager
def blaming(node: ir.Node) -> Iterator[None]:
    try:
        yield
    except Declined as declined:
        is_recurrence = is_recurrent(node) or is_program(node) or op_of(node) in ("Loop", "Scan")
        advice = _FOR_A_RECURRENCE if is_recurrence else RECORDS.get(op_of(node), Op).to_stream
        raise NotStreamable(
            f"the model cannot be streamed because of {describe(node)}: {declined}. {advice}."
        ) from None


class ChunkProof:
    """Proves that chunks give what the whole does, or raises NotStreamable naming the node."""

    def __init__(self, editor: Editor, steps: Expr) -> None:
        self.editor, self.facts, self.steps = editor, editor.facts, steps
        graph = editor.model.graph
        self.frames = {
            v: TimeAxis(shape.index(steps))
            for v in graph.inputs
            if steps in (shape := self.facts(v).shape or ())
        }
        self.endings: set[ir.Value] = set()
        self.positional: set[ir.Value] = set()  # from the chunk's length
        self.counted: set[ir.Value] = set()  # the frames that follow from their positions alone
        self.hidden_sizes: set[Expr] = set()  # symbols that may stand for a function of the length
        self.row_orders: dict[ir.Value, ir.Value] = {}
        self.plan = TimingPlan(self.facts, steps, self.frames, self.row_orders)
        self.attention = AttentionFollower(self.plan)
        self.last_steps: set[ir.Node] = set()  # the nodes that take the last of the frames
        # For each node whose endings are used, the timing of the frames that it reads.
        self.final_timings: dict[ir.Node, Timing] = {}
        # Each recurrence through time, with the permutation that its rows have been through.
        self.recurrences: dict[ir.Node, ir.Value | None] = {}
        # Exporters run a first step only to take its shape, which is known without it.
        given = self._sizes_in(graph.inputs)

        def is_known(value: ir.Value) -> bool:
            is_filled = self.facts(value).fill is not None and not value.is_graph_output()
            return is_filled and self._sizes_in([value]) <= given

        needed = ancestors(graph.outputs, is_known)
        for node in list(graph):
            if self.plan.looks_back or self.attention.pairs:
                self.facts.add_node(node)  # again, now that the lengths before it have symbols
                self._fix_differences(node)
            if node in needed:
                with blaming(node):
                    self._visit(node)
                    self._check_results([v for v in node.outputs if v.is_graph_output()])
        self._check_windows()

    def _fix_differences(self, node: ir.Node) -> None:
        """Make a constant of len(x) - len(y), if it is one. In a chunk it would be 0."""
        for value in node.outputs:
            fact = self.facts(value)
            if fact.symbolic is None or fact.dtype not in INTEGERS or value.is_graph_output():
                continue
            numbers = list(map(self.plan.as_number, fact.symbolic.flat))
            if None not in numbers:
                array = np.array(numbers).astype(fact.dtype.numpy()).reshape(fact.symbolic.shape)
                value.replace_all_uses_with(self.editor.as_value(node, array))

    def _check_windows(self) -> None:
        windows, feeds = self.plan.windows, self.plan.feeds.values()
        if not self.plan.looks_back and not self.recurrences:
            raise NothingToStream(f"the model cannot be streamed: {NO_STEPS}")
        for node in self.recurrences if self.plan.counts or self.plan.running else ():
            with blaming(node):
                if is_recurrent(node) and "lengths" in RecurrentNode.read(node).inputs:
                    raise Declined("its lengths count within a chunk, but other nodes count on")
        are_cuts = all(has_trait(n, Trait.CUTS) and w.stride == 1 for n, w in windows.items())
        histories = (h for each in feeds for feed in each.values() for h in feed.histories)
        is_alone = not self.plan.running and not self.plan.has_attention
        if windows and are_cuts and is_alone and not any(history.kept for history in histories):
            with blaming(next(iter(windows))):
                raise Declined("it only drops steps, which no window has added or reads")

    def _check_results(self, results: list[ir.Value]) -> None:
        others = (v for v in results if v not in self.frames and v not in self.endings)
        if any(map(self._is_positional, others)):
            raise Declined("its result depends on a step's position or on the length")
        if any(self.frames[v].merged_after not in (None, 1) for v in results if v in self.frames):
            raise Declined("its steps are merged with an earlier axis")
        for value in filter(self.frames.__contains__, results):
            self.plan.add_result(value)

    def _measures(self, node: ir.Node, value: ir.Value) -> bool:
        """Return whether the node takes only sizes from the value."""
        op, fact = op_of(node), self.facts(value)
        # Lifting a loop proves that it only counts with these.
        sized = ["Reshape", "Expand", "Tile"]
        sized += ["Slice", "Gather"] if node.inputs[0] in self.frames else []
        is_sizes = op == "Loop" or (op in sized and value is not node.inputs[0])
        is_known = fact.symbolic is not None and not fact.is_opaque
        is_plain = value not in self.positional and value not in self.endings
        if is_sizes and is_known and is_plain:
            return op not in ("Gather", "Slice") or not self._indexes_by_length(node)
        return op == "Shape"

    def _indexes_by_length(self, node: ir.Node) -> bool:
        """Return whether a Gather or a Slice of frames uses the length other than along time."""
        time = self.frames[operand(node)].axis
        if op_of(node) == "Gather":
            is_last = self.facts(operand(node, 1)).scalar == self.plan.size_of(operand(node)) - 1
            return not is_last or args.axis_of(self.facts, node) != time
        return any(
            not self.facts.roots(bound).isdisjoint({self.steps, *self.hidden_sizes})
            for axis, start, end, _ in args.slices(self.facts, node)
            if axis != time
            for bound in (start, end)
        )

    def _sizes_in(self, values: Iterable[ir.Value]) -> set[Expr]:
        """Return the symbols in the values' shapes and known elements."""
        numbers: list[object] = []
        for fact in map(self.facts, values):
            numbers += [*(fact.shape or ()), fact.fill]
            numbers += [] if fact.symbolic is None else list(fact.symbolic.flat)
        return {size for n in numbers if isinstance(n, Expr) for size in self.facts.roots(n)}

    def _is_positional(self, value: ir.Value) -> bool:
        return value in self.positional or depends_on_length(self.facts, value, self.steps)

    def _spans_time(self, value: ir.Value) -> bool:
        return any(self.steps in self.facts.roots(d) for d in self.facts(value).shape or ())

    def _visit(self, node: ir.Node) -> None:
        data = {value for value in reads(node) if not self._measures(node, value)}
        if not data.isdisjoint(self.attention.pairs):
            return self.attention.visit(node)
        if self._try_to_count(node):
            return
        running = self._running_in(node)
        frames = [v for v in dict.fromkeys(reads(node)) if v in data and v in self.frames]
        reads_ending = not data.isdisjoint(self.endings)
        positional = [v for v in data - self.frames.keys() if self._is_positional(v)]
        if not frames and not reads_ending:
            return self._visit_without_frames(node, bool(positional))
        is_counted = not reads_ending and self.counted.issuperset(frames)
        if is_counted and (positional or any(map(self._has_pairs, node.outputs))):
            return self._visit_without_frames(node, True)  # it may be part of an attention's mask
        if positional:
            raise Declined(
                f"it depends, through {positional[0].name!r}, on a step's position or on the length"
            )
        ports = ports_of(self.editor, node, self._measures)
        takes_steps = bool(frames or (ports and ports.sliced_inputs))
        if reads_ending and (takes_steps or any(map(self._spans_time, node.outputs))):
            raise Declined("it reads how the sequence ends, so it looks ahead")
        if reads_ending:
            self.endings.update(node.outputs)
        elif running:
            self.plan.add_running(node, running)
        elif self.attention.try_to_start(node):
            return
        elif window := self.plan.window_in(node, frames):
            self.plan.add_window(node, frames[0], window)
        else:
            self._visit_stepwise(node, ports, frames)
        self._follow_rows(node, data)
        if is_counted:
            self.counted.update(value for value in node.outputs if value in self.frames)

    def _has_pairs(self, value: ir.Value) -> bool:
        return sum(self.steps in self.facts.roots(d) for d in self.facts(value).shape or ()) > 1

    def _try_to_count(self, node: ir.Node) -> bool:
        """Return whether the node counts the frames, and if so follow its result."""
        with contextlib.suppress(Declined):
            count = record_of(self.facts, node).counting()
            if count and count.length in self.plan.lengths:
                self.plan.add_count(node, count)
                self.counted.add(node.outputs[0])
                return True
        return False

    def _running_in(self, node: ir.Node) -> Running | None:
        """Return the node's running total over time, if any. One of ones counts the frames."""
        with contextlib.suppress(Declined):
            value, uses = operand(node), record_of(self.facts, node).axes(0)
            for use in (use for use in uses if isinstance(use, Running)):
                is_over_time = args.shape_of(self.facts, value)[use.axis] in self.plan.lengths
                is_filled = self.facts(value).fill is not None and not self._is_positional(value)
                if is_over_time and is_filled and not self._has_pairs(value):
                    self.frames.setdefault(value, TimeAxis(use.axis))
                if self.frames.get(value) == TimeAxis(use.axis):
                    return use
        return None

    def _visit_stepwise(self, node: ir.Node, ports: Ports | None, frames: list[ir.Value]) -> None:
        size, *other_sizes = {self.plan.size_of(value) for value in frames}
        if other_sizes:
            raise Declined("it joins sequences of different lengths")
        if self._takes_last_step(node, size):
            self.endings.update(node.outputs)
            self.last_steps.add(node)
        elif ports and ports.sliced_inputs and (ports.steps == size or not is_recurrent(node)):
            self._visit_recurrence(node, ports, set(frames), size)
        elif is_recurrent(node):
            self._visit_within_frames(node, set(frames))
        else:
            found = follow_time(self.facts, node, self.frames, size)
            if any(self._has_other_length(value, size) for value in node.outputs):
                raise Declined("it joins sequences of different lengths")
            self.frames |= dict(zip(node.outputs, found, strict=True))
        is_final = any(value in self.endings and is_used(value) for value in node.outputs)
        timing = self.plan.add_stepwise(node, frames, is_final)
        if is_final:
            self.final_timings[node] = timing

    def _has_other_length(self, value: ir.Value, size: Expr) -> bool:
        """Return whether any length but ``size`` shows in the value's shape."""
        shape = args.shape_of(self.facts, value)
        axis = time_axis_in(self.facts, value, self.steps)
        lengths = {each for each in sizes_in(shape[axis]) if self.steps in self.facts.roots(each)}
        return len(self.plan.lengths) > 1 and lengths != {size}

    def _visit_without_frames(self, node: ir.Node, is_positional: bool) -> None:
        outputs = [self.facts(value) for value in node.outputs]
        reads_time = any(self._is_positional(v) or self._spans_time(v) for v in reads(node))
        if not reads_time or all(fact.load for fact in outputs):
            return
        made = self._sizes_in(node.outputs)
        self.hidden_sizes |= made - self._sizes_in(reads(node))
        if made & self.hidden_sizes:
            self.positional.update(node.outputs)
        elif all(fact.fill is not None or fact.symbolic is not None for fact in outputs):
            pass  # its facts say how it depends on the length
        elif not is_positional and (axis := self._repeated_over_time(node)):
            self.frames[node.outputs[0]] = axis
        else:
            self.positional.update(node.outputs)

    def _repeated_over_time(self, node: ir.Node) -> TimeAxis | None:
        for size in self.plan.lengths:
            if axis := repeated_over_time(self.facts, node, size):
                return None if self._has_other_length(node.outputs[0], size) else axis
        return None

    def _takes_last_step(self, node: ir.Node, size: Expr) -> bool:
        op, source = op_of(node), node.inputs[0]
        time = self.frames.get(source) if source else None
        if op not in ("Gather", "Slice") or time is None or time.merged_after is not None:
            return False
        axis, last = time.axis, (-1, size - 1)
        if op == "Gather":
            index = self.facts(operand(node, 1)).scalar
            return args.axis_of(self.facts, node) == axis and index in last
        cuts = [cut[1:] for cut in args.slices(self.facts, node) if cut[0] == axis]
        return any(
            start in last and step == 1 and (end == size or is_past_any_end(end))
            for start, end, step in cuts
        )

    def _follow_rows(self, node: ir.Node, data: set[ir.Value]) -> None:
        orders = {self.row_orders[value] for value in data if value in self.row_orders}
        is_gather = op_of(node) == "Gather" and operand(node) in self.frames
        if is_gather and (indices := self.facts(operand(node, 1))).load is None:
            picks_rows = indices.rank == 1 and args.axis_of(self.facts, node) < 2
            orders.add(operand(node, 1) if picks_rows else node.outputs[0])
        if len(orders) > 1:
            # The rows may now be in any order. The result stands for that unknown order, under
            # which no later recurrence can keep its state.
            orders = {node.outputs[0]}
        if orders:
            self.row_orders |= dict.fromkeys(node.outputs, orders.pop())

    def _visit_within_frames(self, node: ir.Node, frames: set[ir.Value]) -> None:
        """Follow time through a recurrent op that steps along another axis, with time as rows."""
        own = RecurrentNode.read(node)
        x = own.value("X")
        if (
            x is None
            or frames != {x}
            or node.inputs.count(x) > 1
            or own.layout("x").find("N") != self.frames[x].axis
            or "lengths" in own.inputs
        ):
            raise Declined("it mixes steps")
        before = self.frames[x].merged_after
        for value in filter(is_used, node.outputs):
            axis = time_axis_in(self.facts, value, self.steps)
            if before is not None and (axis or self.frames[x].axis):
                raise Declined("its steps are merged with another axis")
            self.frames[value] = TimeAxis(axis, before)

    def _visit_recurrence(
        self, node: ir.Node, ports: Ports, frames: set[ir.Value], size: Expr
    ) -> None:
        sliced = ports.sliced_inputs
        stepped = {p.value for p in sliced if self.frames.get(p.value) == TimeAxis(p.axis)}
        if any(p.value not in stepped and self.facts(p.value).fill is None for p in sliced):
            raise Declined("it steps through something other than the frames")
        if not stepped >= frames or not ports.whole.isdisjoint(self.frames):
            raise Declined("each step sees the whole sequence, so it looks ahead")
        self._check_steps(node, ports, size)
        if is_program(node) and self.plan.looks_back:
            # Its facts are still those from when it was made.
            for value, axis in axes_of_steps(self.editor, node).items():
                self.plan.set_size(value, axis, size)
        for value in (port.value for port in ports.concatenated):
            axis = time_axis_in(self.facts, value, self.steps)
            if args.shape_of(self.facts, value)[axis] == size:
                self.frames[value] = TimeAxis(axis)
            elif is_recurrent(node):
                own = RecurrentNode.read(node)
                earlier = own.layout("y").partition("T")[0].replace("(", "").replace(")", "")
                shape = layouts.shape_for(earlier, own.output_sizes(self.facts, "Y"))
                self.frames[value] = TimeAxis(axis, product(shape))
            else:
                raise Declined("its steps are merged with another axis")
        self.endings.update(value for value in node.outputs if value not in self.frames)
        order = next((self.row_orders[v] for v in stepped if v in self.row_orders), None)
        if order is not None and not made_by(self.facts.source(order), "TopK"):
            raise Declined("its rows are chosen anew in each chunk")
        self.recurrences[node] = order

    def _check_steps(self, node: ir.Node, ports: Ports, size: Expr) -> None:
        """Check that a recurrence takes the same steps in chunks as it does over the whole."""
        check_goes_on(self.facts, node, ports)
        if is_recurrent(node):
            if "lengths" in RecurrentNode.read(node).inputs and size != self.steps:
                raise Declined("its lengths do not count the frames of the inputs")
        elif op_of(node) in ("Loop", "Scan"):
            if any(depends_on_length(self.facts, value, self.steps) for value in ports.whole):
                raise Declined("its steps depend on the length")
            if any(p.value.producer() is not node or not p.adds_axis for p in ports.concatenated):
                raise Declined(
                    "it stays a loop, and collects its results other than as scan outputs"
                )


def check_goes_on(facts: Facts, node: ir.Node, ports: Ports) -> None:
    """Check that a recurrence can go on in the next call from where it ends in this one."""
    if ports.has_exit:
        raise Declined("its exit depends on the data, and the next chunk would start it again")
    if ports.tests_first_step:
        raise Declined("its first step differs from the rest, and each chunk would have one")
    if not ports.runs_forwards:
        raise Declined("it runs backwards, so it looks ahead")
    if is_recurrent(node):
        if RecurrentNode.read(node).array(facts, "lengths") is not None:
            raise Declined("its constant lengths would start again in each chunk")
        if not node.domain:
            raise Declined("it could not be rewritten")
