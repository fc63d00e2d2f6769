"""What an op does to one axis of an input. Whatever moves work along a sequence asks this."""

from collections.abc import Collection
from dataclasses import dataclass

from ort_recurrent.compiler.graph.geometry import Sweep
from ort_recurrent.compiler.graph.symbols import Int


@dataclass(frozen=True)
class Kept:
    """An axis that becomes ``axis``: each entry there needs only the same entry of the input."""

    axis: int


@dataclass(frozen=True)
class Merged:
    """An axis that a reshape makes part of ``axis``, after ``earlier`` entries of other axes."""

    axis: int
    earlier: Int


@dataclass(frozen=True)
class Window:
    """A sliding window: entry i along ``axis`` needs ``size`` entries, from i * stride - before.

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
class Running:
    """An axis along which each entry takes in all before it. ``neutral`` changes nothing."""

    axis: int
    neutral: float
    is_exclusive: bool  # if so, an entry does not take in itself


@dataclass(frozen=True)
class Counting:
    """A result whose ``length`` entries along ``axis`` follow from their index alone.

    Each is start + index * step, or else that entry of a constant table.
    """

    axis: int
    length: Int
    start: int = 0
    step: int = 1
    is_table: bool = False


@dataclass(frozen=True)
class Mixed:
    """An axis of which any entry may affect any entry of the outputs."""


MIXED = Mixed()
AxisUse = Kept | Merged | Window | Running | Mixed


def kept_except(rank: int, mixed: Collection[int] = ()) -> list[AxisUse]:
    """Return the uses for an output that has the input's axes, and mixes some of them."""
    return [MIXED if axis in mixed else Kept(axis) for axis in range(rank)]


def kept_without(rank: int, removed: Collection[int]) -> list[AxisUse]:
    """Return the uses for an output that lacks some of the input's axes."""
    left = [axis for axis in range(rank) if axis not in removed]
    return [Kept(left.index(axis)) if axis in left else MIXED for axis in range(rank)]


def broadcast_into(rank: int, output_rank: int) -> list[AxisUse]:
    """Return the uses for an input that is broadcast to the output's rank."""
    return [Kept(axis) if axis >= 0 else MIXED for axis in range(output_rank - rank, output_rank)]
