"""Follow the timing of the frames through a model, and plan what each node needs to run on chunks.

Each length that the frames take gets a symbol of its own in the facts. So a node that joins frames
of two lengths, or reshapes one to another, is refused as any that moves values between steps is.
"""

import math
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from ort_recurrent.base.timing_metadata import MAX_FRAMES
from ort_recurrent.compiler.facts.finder import Facts
from ort_recurrent.compiler.graph.fact import Fact
from ort_recurrent.compiler.graph.geometry import with_size
from ort_recurrent.compiler.graph.nodes import Declined, attribute, is_standard, op_of, operand
from ort_recurrent.compiler.graph.symbols import Expr, Int, new_size, substituted
from ort_recurrent.compiler.ops import arguments as args
from ort_recurrent.compiler.ops.axes import Counting, Running, Spread, Window
from ort_recurrent.compiler.ops.record import Trait, has_trait
from ort_recurrent.compiler.ops.table import MOVES, record_of
from ort_recurrent.compiler.streaming.delays import Band, Feed, Fill, Length, Timing
from ort_recurrent.compiler.streaming.time_axis import TimeAxis


@dataclass
class TimingPlan:
    facts: Facts
    steps: Expr  # the inputs' number of frames
    frames: dict[ir.Value, TimeAxis]
    reordered: dict[ir.Value, ir.Value]  # values whose rows are chosen anew in each chunk

    timings: dict[ir.Value, Timing] = field(default_factory=dict)
    lengths: dict[Expr, Length] = field(default_factory=dict)
    feeds: dict[ir.Node, dict[ir.Value, Feed]] = field(default_factory=dict)
    results: dict[ir.Value, Feed] = field(default_factory=dict)  # the model's outputs of frames
    windows: dict[ir.Node, Window] = field(default_factory=dict)  # as they will run on chunks
    uncounted: list[ir.Node] = field(default_factory=list)  # averages that leave out padding
    running: dict[ir.Node, Running] = field(default_factory=dict)
    counts: dict[ir.Node, Counting] = field(default_factory=dict)
    has_attention: bool = False

    def __post_init__(self) -> None:
        self.lengths[self.steps] = Length()

    @property
    def stride(self) -> int:
        return math.lcm(*(length.rate.denominator for length in self.lengths.values()))

    @property
    def looks_back(self) -> bool:
        """Whether any node but a recurrence needs to know of earlier chunks."""
        return bool(self.windows or self.running or self.counts or self.has_attention)

    def as_number(self, value: object) -> int | None:
        """Return a difference of lengths, such as len(x) - len(y), if it is the same for any x."""
        if not isinstance(value, Expr):
            return value if isinstance(value, int) else None
        strides = new_size()
        in_strides = {
            size: strides * int(length.rate * self.stride) + length.offset
            for size, length in self.lengths.items()
        }
        number = substituted(value, in_strides)
        return number if isinstance(number, int) else None

    def timing_of(self, value: ir.Value) -> Timing:
        """Return a value's timing. Inputs, and what is only repeated over time, are never late."""
        return self.timings.get(value) or Timing(self.lengths[self.size_of(value)])

    def size_of(self, value: ir.Value) -> Expr:
        """Return the symbol for the number of a value's frames."""
        roots = self.facts.roots(args.shape_of(self.facts, value)[self.frames[value].axis])
        sizes = roots.intersection(self.lengths) - {self.steps}
        return next(iter(sizes), self.steps)

    def window_in(self, node: ir.Node, given: list[ir.Value]) -> Window | None:
        """Return the window through which a node reads the frames, if it does."""
        if len(given) != 1:
            return None
        frames, axis = given[0], self.frames[given[0]].axis
        size = args.shape_of(self.facts, frames)[axis]
        if not isinstance(size, Expr) or size not in self.lengths or node.inputs.count(frames) != 1:
            return None
        own = self.lengths[size]

        def shortfall(bound: Int, lowest: int) -> int | None:
            for symbol, length in self.lengths.items():
                more, has_same_rate = bound - symbol, length.rate == own.rate
                if isinstance(more, int) and has_same_rate and length.shortest + more >= lowest:
                    return max(own.offset - length.offset - more, 0)
            return None

        record = record_of(_with_whole_strides(self.facts, node, frames, axis, own), node)
        try:
            return record.window_along(node.inputs.index(frames), axis, shortfall)
        except Declined:
            return None  # the proof that it treats each step on its own will give the reason

    def add_window(self, node: ir.Node, value: ir.Value, window: Window) -> None:
        feed, fill = Feed(self.timing_of(value)), _fill_of(self.facts, node, value)
        self.windows[node] = replace(window, before=0, after=0)
        if isinstance(window, Spread):
            self.windows[node] = feed.spread(window)
        elif has_trait(node, Trait.PADS):
            feed.pad(window.before, window.after, fill)
        else:
            is_padded_average = op_of(node) == "AveragePool" and (window.before or window.after)
            if is_padded_average and not attribute(node, "count_include_pad"):
                self.uncounted.append(node)
                feed.add_border()
            feed.slide(window, fill)
        self._keep(node, {value: feed})
        result = node.outputs[0]
        self.frames[result], self.timings[result] = TimeAxis(window.axis), feed.timing
        self.set_size(result, window.axis, self._symbol_for(feed.timing.whole_length))
        if self.stride > MAX_FRAMES:
            raise Declined(f"it makes the model's stride more than {MAX_FRAMES} frames")

    def add_count(self, node: ir.Node, count: Counting) -> None:
        assert isinstance(count.length, Expr)
        self.counts[node], self.frames[node.outputs[0]] = count, TimeAxis(count.axis)
        self.set_size(node.outputs[0], count.axis, count.length)

    def add_running(self, node: ir.Node, running: Running) -> None:
        value, result = operand(node), node.outputs[0]
        feed = Feed(self.timing_of(value))
        feed.fill_outside(running.neutral, at_the_end=False)
        self._keep(node, {value: feed})
        self.running[node] = running
        self.frames[result], self.timings[result] = self.frames[value], feed.timing

    def add_attention(self, scores: ir.Node, mixing: ir.Node, band: Band) -> Timing:
        """Make the queries late by the frames that they see ahead. Return the keys' timing."""
        given = operand(scores), operand(scores, 1), operand(mixing, 1)
        queries, keys, values = (Feed(self.timing_of(value)) for value in given)
        for feed in keys, values:
            if band.ahead:
                feed.wait_for_end()
        for feed in queries, keys, values:
            feed.add_border()
        delay = max(queries.timing.delay - band.ahead, keys.timing.delay, values.timing.delay)
        keys.delay_to(delay)
        values.delay_to(delay)
        queries.delay_to(delay + band.ahead)
        values.fill_outside(0.0, at_the_end=True)  # a weight of 0 would not hide a NaN
        self._keep(scores, {given[0]: queries, given[1]: keys})
        self._keep(mixing, {given[2]: values})
        self.timings[mixing.outputs[0]], self.has_attention = queries.timing, True
        return keys.timing

    def set_size(self, value: ir.Value, axis: int, size: Expr) -> None:
        shape = with_size(args.shape_of(self.facts, value), axis, size)
        self.facts.set(value, Fact(self.facts(value).dtype, shape))

    def _symbol_for(self, length: Length) -> Expr:
        for size, known in self.lengths.items():
            if (known.rate, known.offset) == (length.rate, length.offset):
                return size
        size = self.facts.new_size_from(self.steps)
        self.lengths[size] = length
        return size

    def add_stepwise(self, node: ir.Node, given: list[ir.Value], is_final: bool = False) -> Timing:
        """Bring the frames that a node reads into step, and return the timing of its results.

        A node that ``is_final`` gives how the sequence ends, so it must see no frame past the end.
        """
        feeds = {value: Feed(self.timing_of(value)) for value in given}
        if not self._only_moves(node, given):
            for feed in feeds.values():
                feed.add_border()
                if is_final:
                    feed.wait_for_end()
            delay = max(feed.timing.delay for feed in feeds.values())
            for feed in feeds.values():
                feed.delay_to(delay)
        self._keep(node, feeds)
        timing = min((feed.timing for feed in feeds.values()), key=lambda t: t.length.least)
        self.timings |= {value: timing for value in node.outputs if value in self.frames}
        return timing

    def _only_moves(self, node: ir.Node, given: list[ir.Value]) -> bool:
        """Return whether padding that the node's input is owed can be owed to its results."""
        if op_of(node) not in (MOVES - {"Concat"}) | {"Pad"} or given != [node.inputs[0]]:
            return False
        border = self.timing_of(given[0]).border
        if op_of(node) == "Pad" and border:  # of other axes, and the corners must agree
            return border.fill == _fill_of(self.facts, node, given[0])
        return all(v in self.frames and self.frames[v].merged_after is None for v in node.outputs)

    def add_result(self, value: ir.Value) -> None:
        feed = self.results[value] = Feed(self.timing_of(value))
        feed.wait_for_end()
        if feed.histories or feed.timing.delay or feed.timing.frames_to_flush:
            self.check_can_hold(value)

    def _keep(self, node: ir.Node, feeds: dict[ir.Value, Feed]) -> None:
        for value, feed in feeds.items():
            if feed.histories:
                self.check_can_hold(value)
        self.feeds[node] = feeds

    def check_can_hold(self, value: ir.Value) -> None:
        """Check that frames of the value can be kept from one chunk for the next."""
        if self.frames[value].merged_after is not None:
            raise Declined("it must wait for frames that are merged with another axis")
        if value in self.reordered:
            raise Declined("it needs earlier frames, but its rows are chosen anew in each chunk")


def _with_whole_strides(
    facts: Facts, node: ir.Node, frames: ir.Value, axis: int, length: Length
) -> Facts:
    """Return facts in which the length is whole strides plus its offset, as `auto_pad` needs."""
    strides = attribute(node, "strides") if is_standard(node) else None
    if not strides or not 0 <= axis - 2 < len(strides):
        return facts
    size = new_size() * strides[axis - 2] + length.offset
    supposed, shape = facts.supposing(), with_size(args.shape_of(facts, frames), axis, size)
    supposed.set(frames, Fact(facts(frames).dtype, shape))
    return supposed


def _fill_of(facts: Facts, node: ir.Node, frames: ir.Value) -> Fill:
    """Return the value that the node's padding has, or acts as."""
    return record_of(facts, node).padding_value(node.inputs.index(frames))
