"""A generated network, the sizes at which it is measured, and its inputs for a size."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from from_tests import Dice

Size = dict[str, int]  # a value for each free size
# An axis is a number, the name of a free size, or a part of one such as "height/4".
Axes = Sequence[int | str]

# A network gets new sizes until they add up to this work, and between these numbers of them.
WORK_AT_NEW_SIZES, FEWEST_NEW_SIZES, MOST_NEW_SIZES = 4e9, 12, 200
MOST_WORK = 8e8  # multiply-adds in a call, which stock ORT does in about 20 ms
DRAWS = 120


@dataclass(frozen=True)
class FreeSize:
    """The plausible values of a free size."""

    least: int
    most: int
    step: int = 1  # every value is a multiple of this
    multiplies_work: bool = True
    is_mostly_least: bool = False

    def draw(self, dice: Dice) -> int:
        """Return a value. Each doubling is as likely as the next."""
        if self.is_mostly_least and dice.chance(0.7):
            return self.least
        low, high = math.log(self.least // self.step), math.log(self.most // self.step + 1)
        return max(self.least, int(math.exp(dice.rng.uniform(low, high))) * self.step)


@dataclass(frozen=True)
class Input:
    """An input of a network. It holds floats, unless one of the last two fields is set."""

    name: str
    axes: Axes
    ids_below: int | None = None
    holds_size: str | None = None

    @property
    def is_integer(self) -> bool:
        return bool(self.ids_below or self.holds_size)

    def array(self, size: Size, rng: np.random.Generator) -> np.ndarray:
        shape = [_extent(axis, size) for axis in self.axes]
        if self.holds_size:
            return np.full(shape, size[self.holds_size], np.int64)
        if self.ids_below:
            return rng.integers(self.ids_below, size=shape)
        return rng.standard_normal(shape, np.float32)


def _extent(axis: int | str, size: Size) -> int:
    if isinstance(axis, int):
        return axis
    name, _, divisor = axis.partition("/")
    return size[name] // int(divisor or 1)


@dataclass(frozen=True)
class Network:
    """A model with random weights. No two of its sizes are the same."""

    seed: int
    family: str
    description: str
    model: onnx.ModelProto
    inputs: Sequence[Input]
    fixed_sizes: Sequence[Size]  # a small one, the usual one and a large one
    new_sizes: Sequence[Size]

    @property
    def usual_size(self) -> Size:
        return self.fixed_sizes[1]

    def feeds(self, size: Size) -> dict[str, np.ndarray]:
        rng = np.random.default_rng([self.seed, *size.values()])
        return {each.name: each.array(size, rng) for each in self.inputs}


def size_text(size: Size) -> str:
    return " ".join(f"{name}={value}" for name, value in size.items())


def draw_sizes(
    dice: Dice, free: Mapping[str, FreeSize], work: float
) -> tuple[list[Size], list[Size]] | None:
    """Return the fixed sizes and the new ones, or None if too few sizes are quick enough.

    ``work`` is that of a call in which each free size is 1.
    """

    def work_at(size: Size) -> float:
        return work * math.prod(size[name] for name, each in free.items() if each.multiplies_work)

    sizes: list[Size] = []

    def add_sizes(draws: int, is_enough: Callable[[], bool]) -> bool:
        for _ in range(draws):
            size = {name: each.draw(dice) for name, each in free.items()}
            if work_at(size) <= MOST_WORK and size not in sizes:
                sizes.append(size)
            if is_enough():
                return True
        return False

    if not add_sizes(DRAWS, lambda: len(sizes) == FEWEST_NEW_SIZES + 3):
        return None
    ordered = sorted(sizes, key=lambda size: math.prod(size.values()))
    fixed = [ordered[0], ordered[len(ordered) // 2], ordered[-1]]
    add_sizes(
        5 * MOST_NEW_SIZES,
        lambda: len(sizes) == MOST_NEW_SIZES + 3 or sum(map(work_at, sizes)) > WORK_AT_NEW_SIZES,
    )
    return fixed, [size for size in sizes if size not in fixed]
