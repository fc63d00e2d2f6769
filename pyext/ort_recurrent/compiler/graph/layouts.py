"""Layout strings, such as "TN(DH)": a letter for each axis, with parentheses around merged ones."""

import re
from collections.abc import Mapping, Sequence

from ort_recurrent._core import MAX_LAYOUT_LETTERS
from ort_recurrent.compiler.graph.nodes import Declined
from ort_recurrent.compiler.graph.symbols import Int, product


def axes_of(layout: str) -> list[str]:
    """Return the letters of each axis."""
    return [merged or single for merged, single in re.findall(r"\((\w+)\)|(\w)", layout)]


def layout_of(axes: Sequence[str]) -> str:
    return "".join(axis if len(axis) == 1 else f"({axis})" for axis in axes)


def check_length(layout: str) -> None:
    if len("".join(axes_of(layout))) > MAX_LAYOUT_LETTERS:
        raise Declined("its tensors have too many axes")


def shape_for(layout: str, sizes: Mapping[str, Int]) -> tuple[Int, ...]:
    return tuple(product(sizes.get(letter, 1) for letter in axis) for axis in axes_of(layout))


def sizes_in(layout: str, shape: Sequence[Int] | None) -> dict[str, Int]:
    """Return the size of each axis of an input, or nothing if its shape does not fit."""
    axes = axes_of(layout)
    if shape is None or len(shape) != len(axes):
        return {}
    return dict(zip(axes, shape, strict=True))


def reshaped(layout: str, sizes: Mapping[str, Int], shape: Sequence[Int]) -> str | None:
    """Return the layout that has the same elements in the same order, but in ``shape``.

    With D of 2 and H of 8, "TNDH" reshaped to [T, N, 16] is "TN(DH)".
    """
    letters = [letter for letter in "".join(axes_of(layout)) if letter != "1"]
    large = [letter for letter in letters if sizes[letter] != 1]
    axes = []
    for dim in shape:
        count = next(
            (n for n in range(len(large) + 1) if product(sizes[a] for a in large[:n]) == dim), None
        )
        if count is None:
            return None
        axes.append("".join(large[:count]))
        del large[:count]
    # Of the axes of size one, only N and D may go unnamed.
    for letter in (letter for letter in reversed(letters) if sizes[letter] == 1):
        free = [i for i, axis in enumerate(axes) if not axis]
        if letter in "THI" and axes:
            axes[free[-1] if free else -1] += letter
        elif letter in "THI":
            return None
    axes = [axis or "1" for axis in axes]
    return None if large or len("".join(axes)) > MAX_LAYOUT_LETTERS else layout_of(axes)
