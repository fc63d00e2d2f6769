"""The sizes that slices, windows, padding, joins and broadcasting give, as numbers or symbols.

The records of ONNX ops and the instructions of programs both take their shapes from here.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from enum import IntEnum
from typing import NamedTuple, TypeVar

from ort_recurrent.compiler.graph.fact import Shape
from ort_recurrent.compiler.graph.nodes import Declined
from ort_recurrent.compiler.graph.symbols import Int, new_size

END = 2**63 - 1  # as a slice's end: past the last element; -END is before the first
INT32_MAX = 2**31 - 1
_Size = TypeVar("_Size", int, Int)


def with_size(shape: Shape, axis: int, *sizes: Int) -> Shape:
    """Return the shape with ``sizes`` in the place of one axis."""
    if not 0 <= axis < len(shape):
        raise IndexError(axis)
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def reduced_shape(shape: Shape, axes: Collection[int], keepdims: bool = False) -> Shape:
    """Return the shape without some axes, or with ones in their place."""
    if keepdims:
        return tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def unsqueezed_shape(shape: Shape, axes: Collection[int]) -> Shape:
    """Return the shape with ones added, at ``axes`` of the result."""
    for axis in sorted(axes):
        shape = (*shape[:axis], 1, *shape[axis:])
    return shape


# Slices


def is_past_any_end(bound: Int) -> bool:
    """Return whether a bound means "to the end", which exporters write as INT32_MAX or more."""
    return isinstance(bound, int) and bound >= INT32_MAX


def slice_indices(size: int, start: int, end: int, step: int) -> range:
    """Return the indices that ONNX's Slice takes from an axis."""
    start = max(start, -size)  # going backwards, Python would take nothing instead
    return range(size)[start:end:step]


def is_reversal(size: Int, start: Int, end: Int, step: int) -> bool:
    """Return whether a slice takes the whole axis backwards."""
    beyond = size + 1 if isinstance(size, int) else INT32_MAX
    from_the_back = start in (-1, size - 1) or (isinstance(start, int) and start >= beyond - 1)
    return step == -1 and from_the_back and isinstance(end, int) and end <= -beyond


def slice_length(size: Int, start: Int, end: Int, step: int) -> Int | None:
    """Return how many entries a slice takes, if all are numbers or it only reverses the axis."""
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        return len(slice_indices(size, start, end, step))
    return size if is_reversal(size, start, end, step) else None


# Windows and padding


class Padding(IntEnum):
    EXPLICIT = 0
    SAME_UPPER = 1
    SAME_LOWER = 2

    def split(self, total: int) -> tuple[int, int]:
        """Return the padding before and after. Only SAME_UPPER puts an odd entry after."""
        before = total // 2 if self == Padding.SAME_UPPER else total - total // 2
        return before, total - before


class Sweep(NamedTuple):
    """How a kernel moves along one axis."""

    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    def reach(self, size: _Size) -> _Size:
        """Return how many entries a kernel spans, from its first tap to its last."""
        return (size - 1) * self.dilation + 1

    def room(self, length: Int, size: Int) -> Int:
        """Return how far a kernel can move in the padded axis: below 0 if it does not fit."""
        return length + self.before + self.after - self.reach(size)

    def positions(self, length: Int, size: Int, padding: Padding = Padding.EXPLICIT) -> Int:
        """Return the length of a convolution's result."""
        if padding != Padding.EXPLICIT:
            return (length + self.stride - 1) // self.stride
        return self.room(length, size) // self.stride + 1

    def transposed_length(self, length: Int, size: Int) -> Int:
        """Return the length of a transposed convolution's result, from which the padding is cut."""
        return (length - 1) * self.stride + self.reach(size) - self.before - self.after

    def made_explicit(self, length: Int, size: int, padding: Padding) -> "Sweep | None":
        """Return the sweep with SAME padding as numbers, or None if they depend on the length."""
        if padding == Padding.EXPLICIT:
            return self
        last_start = (self.positions(length, size, padding) - 1) * self.stride
        total = last_start + self.reach(size) - length
        if not isinstance(total, int) or total < 0:
            return None
        return Sweep(self.stride, self.dilation, *padding.split(total))


# Joins and broadcasting


def joined_shape(shapes: Sequence[Shape], axis: int, trusted: Sequence[Shape]) -> Shape:
    """Return the shape of a Concat.

    An empty piece need not agree with the rest, so the other axes come from the ``trusted`` ones.
    """
    common: list[Int] = []
    for sizes in zip(*(trusted or shapes), strict=True):
        if trusted or len(set(sizes)) == 1:
            common.append(next((size for size in sizes if isinstance(size, int)), sizes[0]))
        else:
            common.append(new_size())
    return with_size(tuple(common), axis, sum(shape[axis] for shape in shapes))


def broadcast(
    *shapes: Shape, merge: Callable[[frozenset[Int]], Int] = lambda _: new_size()
) -> Shape:
    """Return the shape that all broadcast to.

    Where different symbols meet, any of them may be 1, so ``merge`` makes a symbol for the result.
    """
    result: list[Int] = []
    for column in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        sizes = frozenset(column) - {1}
        numbers = {size for size in sizes if isinstance(size, int)}
        if len(numbers) > 1:
            raise Declined("shapes do not broadcast")
        if numbers or len(sizes) <= 1:
            result.append(next(iter(numbers or sizes), 1))
        else:
            result.append(merge(sizes))
    return tuple(reversed(result))


def broadcasts_into(shape: Shape | None, whole: Shape | None) -> bool:
    """Return whether broadcasting the two is sure to give ``whole``."""
    if shape is None or whole is None or len(shape) > len(whole):
        return False
    return all(size in (1, other) for size, other in zip(shape[::-1], whole[::-1], strict=False))
