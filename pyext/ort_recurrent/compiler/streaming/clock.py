"""Where a chunk lies in the sequence, worked out by nodes of the streamable model."""

import functools

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler.graph.fact import Fact
from ort_recurrent.compiler.streaming.delays import Length, Timing
from ort_recurrent.compiler.streaming.expose_state import StateExposer

_NEVER = 1 << 60


def integer(value: int) -> np.ndarray[tuple[int], np.dtype[np.int64]]:
    return np.full((1,), value, np.int64)


class Clock:
    """Adds the states `state_position`, the input frames so far, and `state_ended`, for a flush.

    Neither is added until something needs it. Each number here is a vector of one element.
    ``frames`` is an input of the model, with time on ``axis``.
    """

    def __init__(self, states: StateExposer, frames: ir.Value, axis: int, has_flush: bool) -> None:
        self._states, self._editor = states, states.editor
        self._frames, self._axis, self.has_flush = frames, axis, has_flush
        self._anchor = states.graph[0]
        self._masks: dict[Timing, ir.Value] = {}
        self.position_name: str | None = None

    def add(self, op: str, *inputs: ir.Value | int, **attributes: object) -> ir.Value:
        """Add a node on numbers, which need not be constants yet."""
        operands = (integer(each) if isinstance(each, int) else each for each in inputs)
        return self._editor.add(self._anchor, op, *operands, **attributes)

    def range(self, count: ir.Value) -> ir.Value:
        zero, one = np.array(0, np.int64), np.array(1, np.int64)
        limit = self._editor.as_scalar(self._anchor, count)
        return self._editor.add(self._anchor, "Range", zero, limit, one)

    def at_least(self, value: ir.Value, least: int) -> ir.Value:
        return self.add("Where", self.add("Less", value, least), least, value)

    @functools.cached_property
    def count(self) -> ir.Value:
        """The input frames in this chunk."""
        return self.add("Gather", self.add("Shape", self._frames), self._axis)

    @functools.cached_property
    def _position(self) -> ir.Value:
        position = self._states.add_input("state_position", Fact(ir.DataType.INT64, (1,)))
        self._states.add_output(position, self.add("Add", position, self.count), None)
        self.position_name = position.name
        return position

    @functools.cached_property
    def ended(self) -> ir.Value:
        ended = self._states.add_input("state_ended", Fact(ir.DataType.BOOL, (1,)))
        self._states.add_output(ended, self.add("Identity", ended), None)
        return ended

    def _at_rate(self, count: ir.Value, length: Length) -> ir.Value:
        if length.rate.denominator > 1:
            count = self.add("Div", count, length.rate.denominator)
        return self.add("Mul", count, length.rate.numerator) if length.rate.numerator > 1 else count

    def _places(self, length: Length) -> ir.Value:
        return self.range(self._at_rate(self.count, length))

    def positions(self, length: Length) -> ir.Value:
        """Return the place in the sequence of each frame of a chunk that is not late."""
        return self.add("Add", self._places(length), self._at_rate(self._position, length))

    def _span(self, timing: Timing) -> tuple[ir.Value, ir.Value]:
        """Return where the sequence starts and ends, counted from this chunk's first frame."""
        so_far = self._at_rate(self._position, timing.length)
        first = self.add("Sub", timing.delay, so_far)
        end = self._editor.constant(self._states.graph, integer(_NEVER))
        if self.has_flush:
            length = self.add("Add", so_far, timing.length.offset)
            last = self.add("Add", first, self.at_least(length, timing.length.least))
            end = self.add("Where", self.ended, last, end)
        return first, end

    def bounds(self, timing: Timing) -> tuple[ir.Value, ir.Value]:
        """Return where in this chunk the sequence starts and ends. Either may be past its end."""
        first, end = self._span(timing)
        return self.at_least(first, 0), self.at_least(end, 0) if self.has_flush else end

    def are_within(self, places: ir.Value, timing: Timing) -> ir.Value:
        """Return whether each place, counted from this chunk's first frame, is in the sequence."""
        first, end = self._span(timing)
        has_started = self.add("Not", self.add("Less", places, first))
        return self.add("And", has_started, self.add("Less", places, end))

    def within(self, timing: Timing) -> ir.Value:
        """Return, for each frame of a chunk, whether it lies within the sequence."""
        if timing not in self._masks:
            self._masks[timing] = self.are_within(self._places(timing.length), timing)
        return self._masks[timing]
