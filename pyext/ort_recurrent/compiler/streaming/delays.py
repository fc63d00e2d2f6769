"""The delay and length of the frames of a value that lies after windows over time.

Every chunk of a value has `rate` frames for each frame of the inputs' chunk, but they may be late.
Here a convolution of 3 frames, with one of padding at each end, gets chunks of 3:

    x            | x0 x1 x2 | x3 x4 x5 | flush
    with history | 0  0  x0 x1 x2 | x1 x2 x3 x4 x5 | x4 x5 0  ?  ?
    y            | ?  y0 y1 | y2 y3 y4 | y5 ?  ?          a delay of 1

A frame marked ? lies outside the sequence. No window, recurrence or output may use one: a window
that pads sees its padding there, a recurrence skips it, and an output leaves it out.
"""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

from ort_recurrent.base.timing_metadata import MAX_FRAMES
from ort_recurrent.compiler.graph.nodes import Declined
from ort_recurrent.compiler.ops.axes import Spread, Window

# What padding holds: a number, or None if it repeats the frame at the edge.
Fill = float | None


@dataclass(frozen=True)
class Length:
    """A number of frames: rate * T + offset, and at least `least`, for T input frames.

    T is a whole number of strides.
    """

    rate: Fraction = Fraction(1)
    offset: int = 0
    least: int = 0

    def plus(self, count: int) -> "Length":
        return Length(self.rate, self.offset + count, max(self.least + count, 0))

    def through(self, window: Window) -> "Length":
        stride, border = window.stride, window.before + window.after
        if isinstance(window, Spread):
            spread = Length(self.rate * stride, self.offset * stride, self.least * stride)
            return spread.plus(window.reach - stride - border)
        spans = self.plus(border - window.reach + stride)
        return Length(spans.rate / stride, spans.offset // stride, spans.least // stride)

    @property
    def shortest(self) -> int:
        """The length when there are as few input frames as can be, but some."""
        return max(self.rate.numerator + self.offset, self.least)


@dataclass(frozen=True)
class Border:
    """Padding that is not yet applied. The next window takes it over, which saves a delay."""

    before: int
    after: int
    fill: Fill


@dataclass(frozen=True)
class Timing:
    length: Length = Length()  # without the border
    delay: int = 0  # the frames, in all, that chunks hold before the sequence's first
    border: Border | None = None

    def __post_init__(self) -> None:
        rate = self.length.rate
        if max(self.delay, abs(self.length.offset), rate.numerator, rate.denominator) > MAX_FRAMES:
            raise Declined(f"its delay or stride is above {MAX_FRAMES} frames")

    @property
    def whole_length(self) -> Length:
        return self.length.plus(self.border.before + self.border.after if self.border else 0)

    @property
    def frames_to_flush(self) -> int:
        """How many more input frames bring out the last of the sequence."""
        length = self.length
        held_back = self.delay + length.shortest - length.rate.numerator
        return max(math.ceil(held_back / length.rate), 0)


@dataclass(frozen=True)
class History:
    """Put the last `kept` frames before a chunk, and take `unread` frames off its end."""

    of: Timing
    kept: int  # if negative, that many are skipped
    unread: int = 0
    # What must stand outside the sequence, at each of its ends.
    fill: Fill = 0.0
    fills_start: bool = False
    fills_end: bool = False

    def __post_init__(self) -> None:
        if abs(self.kept) > MAX_FRAMES:
            raise Declined(f"it needs more than {MAX_FRAMES} earlier frames")
        if self.fill is None and (self.fills_end or (self.fills_start and self.of.delay)):
            raise Declined("its padding repeats the last frame, or a first frame that comes late")


@dataclass(frozen=True)
class Band:
    """How many frames before and after itself a query sees. None stands for all."""

    behind: int | None = None
    ahead: int = 0

    @property
    def kept(self) -> int | None:
        """The keys that a chunk needs from before it, if its queries come late by `ahead`."""
        return None if self.behind is None else self.behind + self.ahead


class Feed:
    """What is done to the chunks of a value before one node reads them, and their timing then."""

    def __init__(self, timing: Timing) -> None:
        self.timing = timing
        self.histories: list[History] = []

    def delay_to(self, delay: int) -> None:
        self.add_border()
        if (more := delay - self.timing.delay) > 0:
            self.histories.append(History(self.timing, kept=more, unread=more))
            self.timing = replace(self.timing, delay=delay)

    def wait_for_end(self) -> None:
        """Hold back the frames that a cut would take off, were the sequence to end now."""
        self.add_border()
        self.delay_to(-self.timing.length.offset)

    def fill_outside(self, fill: float, at_the_end: bool) -> None:
        """Put ``fill`` in the frames before the sequence, and perhaps in those after it."""
        self.add_border()
        self.histories.append(History(self.timing, 0, 0, fill, True, at_the_end))

    def add_border(self) -> None:
        """Apply the pending padding, as frames of their own."""
        if self.timing.border:
            self.slide(Window(axis=0, size=1), self.timing.border.fill)

    def pad(self, before: int, after: int, fill: Fill) -> None:
        if min(before, after) < 0:
            cut = Window(axis=0, size=1, before=min(before, 0), after=min(after, 0))
            least = self.timing.whole_length.least + cut.before + cut.after
            self.slide(cut, fill)
            # Unlike a Slice, it takes what a short sequence lacks out of the other end's padding.
            self.timing = replace(self.timing, length=replace(self.timing.length, least=least))
        before, after = max(before, 0), max(after, 0)
        if self.timing.border and self.timing.border.fill != fill:
            self.add_border()
        owed = self.timing.border or Border(0, 0, fill)
        if before or after:
            border = Border(owed.before + before, owed.after + after, fill)
            self.timing = replace(self.timing, border=border)

    def slide(self, window: Window, fill: Fill) -> None:
        """Prepare for the window to run without padding. `timing` becomes that of its result."""
        border = self.timing.border
        has_own_padding = window.before > 0 or window.after > 0
        is_cut = window.before < 0 or window.after < 0
        if border and (is_cut or (has_own_padding and fill != border.fill)):
            self.add_border()
        elif border:
            before, after = window.before + border.before, window.after + border.after
            window, fill = replace(window, before=before, after=after), border.fill
            self.timing = replace(self.timing, border=None)
        if window.after > 0:
            self.wait_for_end()
        given, stride = self.timing, window.stride
        # A chunk's last window must end within it.
        overhang = given.delay - window.before + window.reach - stride
        delay = max(-(-overhang // stride), 0)
        kept = delay * stride + window.before - given.delay
        unread = delay * stride - overhang
        self.histories.append(
            History(given, kept, unread, fill, window.before > 0, window.after > 0)
        )
        self.timing = Timing(given.length.through(window), delay)

    def spread(self, spread: Spread) -> Spread:
        """Prepare for a transposed convolution, and return it as it must run on a chunk."""
        self.wait_for_end()
        given, stride = self.timing, spread.stride
        kept = (spread.reach - 1) // stride
        self.histories.append(History(given, kept, fills_start=True, fills_end=True))
        self.timing = Timing(given.length.through(spread), given.delay * stride + spread.before)
        return replace(spread, before=kept * stride, after=spread.reach - stride)
