"""What an op does to one axis of an input. Whatever moves work along a sequence asks this."""

from collections.abc import Collection
from dataclasses import dataclass

from ort_recurrent.compiler.graph.geometry import Sweep
from ort_recurrent.compiler.graph.symbols import Int


@dataclass(frozen=True)
class Kept:
    """Entry i along ``axis`` of each output needs only entry i, or one that is broadcast."""

    axis: int


@dataclass(frozen=True)
class Merged:
    """A reshape has made it part of ``axis``, with ``earlier`` entries of other axes before it."""

    axis: int
    earlier: Int


@dataclass(frozen=True)
class Window:
    """Entry i along ``axis`` needs ``size`` entries, from i * stride - before on.

    ``before`` and ``after`` pad the input, or cut it if they are negative.
    """

    axis: int
    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def reach(self) -> int:
        return Sweep(self.stride, self.dilation).reach(self.size)


@dataclass(frozen=True)
class Spread(Window):
    """A window turned around: entry i adds to ``size`` entries, from i * stride - before on.

    ``before`` and ``after`` cut the result, or extend it if they are negative.
    """


@dataclass(frozen=True)
class Mixed:
    """Any entry of the outputs may need any entry."""


MIXED = Mixed()
AxisUse = Kept | Merged | Window | Mixed


def kept_except(rank: int, mixed: Collection[int] = ()) -> list[AxisUse]:
    """For an output with the input's axes."""
    return [MIXED if axis in mixed else Kept(axis) for axis in range(rank)]


def kept_without(rank: int, removed: Collection[int]) -> list[AxisUse]:
    """For an output that lacks some of the input's axes."""
    left = [axis for axis in range(rank) if axis not in removed]
    return [Kept(left.index(axis)) if axis in left else MIXED for axis in range(rank)]


def broadcast_into(rank: int, output_rank: int) -> list[AxisUse]:
    """For an input whose last axis lines up with the output's."""
    return [Kept(axis) if axis >= 0 else MIXED for axis in range(output_rank - rank, output_rank)]
