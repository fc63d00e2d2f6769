"""The states that tell a chunk which of its frames lie within the sequence."""

from functools import cached_property

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler.graph.fact import Fact
from ort_recurrent.compiler.streaming.delays import Timing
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

    def _add(self, op: str, *inputs: ir.Value | int, **attributes: int) -> ir.Value:
        operands = (integer(each) if isinstance(each, int) else each for each in inputs)
        return self._editor.add(self._anchor, op, *operands, **attributes)

    @cached_property
    def count(self) -> ir.Value:
        """The input frames in this chunk."""
        return self._add("Gather", self._add("Shape", self._frames), self._axis)

    @cached_property
    def _position(self) -> ir.Value:
        position = self._states.add_input("state_position", Fact(ir.DataType.INT64, (1,)))
        self._states.add_output(position, self._add("Add", position, self.count), None)
        self.position_name = position.name
        return position

    @cached_property
    def ended(self) -> ir.Value:
        ended = self._states.add_input("state_ended", Fact(ir.DataType.BOOL, (1,)))
        self._states.add_output(ended, self._add("Identity", ended), None)
        return ended

    def _at_rate(self, count: ir.Value, timing: Timing) -> ir.Value:
        rate = timing.length.rate
        if rate.denominator > 1:
            count = self._add("Div", count, rate.denominator)
        return self._add("Mul", count, rate.numerator) if rate.numerator > 1 else count

    def _at_least(self, value: ir.Value, least: int) -> ir.Value:
        return self._add("Where", self._add("Less", value, least), least, value)

    def bounds(self, timing: Timing) -> tuple[ir.Value, ir.Value]:
        """Return where in this chunk the sequence starts and ends. Either may be past its end."""
        so_far = self._at_rate(self._position, timing)
        first = self._add("Sub", timing.delay, so_far)
        end = self._editor.constant(self._states.graph, integer(_NEVER))
        if self.has_flush:
            length = self._add("Add", so_far, timing.length.offset)
            last = self._add("Add", first, self._at_least(length, timing.length.least))
            end = self._add("Where", self.ended, self._at_least(last, 0), end)
        return self._at_least(first, 0), end

    def within(self, timing: Timing) -> ir.Value:
        """Return, for each frame of a chunk, whether it lies within the sequence."""
        if timing not in self._masks:
            count = self._editor.as_scalar(self._anchor, self._at_rate(self.count, timing))
            zero, one = np.array(0, np.int64), np.array(1, np.int64)
            frames = self._editor.add(self._anchor, "Range", zero, count, one)
            start, end = self.bounds(timing)
            has_started = self._add("Not", self._add("Less", frames, start))
            self._masks[timing] = self._add("And", has_started, self._add("Less", frames, end))
        return self._masks[timing]
