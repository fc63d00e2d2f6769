"""Records of the ops that reshape, transpose or repeat a tensor."""

import contextlib
from typing import Any

import numpy as np

from ort_recurrent.compiler.graph.fact import Array, Shape
from ort_recurrent.compiler.graph.geometry import broadcasts_into, reduced_shape, unsqueezed_shape
from ort_recurrent.compiler.graph.nodes import Declined
from ort_recurrent.compiler.graph.symbols import (
    Expr,
    Int,
    exact_quotient,
    is_size,
    new_size,
    product,
)
from ort_recurrent.compiler.ops import arguments as args
from ort_recurrent.compiler.ops.axes import (
    MIXED,
    AxisUse,
    Kept,
    Merged,
    broadcast_into,
    kept_except,
    kept_without,
)
from ort_recurrent.compiler.ops.emitter import Emitter
from ort_recurrent.compiler.ops.moving import Move, listed_integers, listed_sizes, lists_only_sizes
from ort_recurrent.compiler.ops.record import Op, SameShape, Trait, describes
from ort_recurrent.compiler.program.instructions.resizing import Size, SizesIn
from ort_recurrent.compiler.program.registers import Register


@describes("Identity", traits=Trait.INDEX_ARITHMETIC)
class Identity(Move, SameShape):
    def changes_nothing(self) -> bool:
        return True

    def data_axes(self) -> list[AxisUse]:
        return kept_except(self.input_rank())

    def cannot_fail(self) -> bool:
        return True

    def lower(self, b: Emitter) -> Register:
        return b[self.input()]


@describes("Dropout")
class Dropout(SameShape):
    limits = "not in training"

    def shapes(self) -> list[Shape]:
        return [self.shape()] * 2

    def changes_nothing(self) -> bool:
        return self.optional(2) is None or self.fact(2).scalar is False

    def data_axes(self) -> list[AxisUse]:
        return kept_except(self.input_rank())

    def lower(self, b: Emitter) -> Register:
        if not self.changes_nothing():
            raise self.declined("may be in training")
        return b[self.input()]


class Reshaping(Move):
    """An op that changes only the shape, and keeps the elements in their order."""

    def data_axes(self) -> list[AxisUse]:
        shape = self.input_shape()
        return [self.locate(size, product(shape[:axis])) for axis, size in enumerate(shape)]

    def locate(self, size: Int, earlier: Int) -> AxisUse:
        """Return where an axis goes that has ``earlier`` entries of other axes before it.

        It may have been merged already: it is an axis again once as many entries come before it.
        """
        shape = self.result_shape()
        for axis in reversed(range(len(shape))):
            before = product(shape[:axis])
            if (shape[axis], before) == (size, earlier):
                return Kept(axis)
            is_inside = shape[axis] != size and size in self.facts.roots(shape[axis])
            if is_inside and exact_quotient(earlier, before) is not None:
                return Merged(axis, earlier)
        return MIXED


@describes("Reshape", traits=Trait.TAKES_POSITIONS | Trait.INDEX_ARITHMETIC)
class Reshape(Reshaping):
    limits = "a shape that follows from constants and sizes"

    def shape(self) -> Shape:
        source, target = self.fact().shape, listed_integers(self, 1)
        for axis, size in enumerate(target):
            if size == 0 and not self.attribute("allowzero", 0):
                target[axis] = source[axis] if source and axis < len(source) else None
        free = [axis for axis, size in enumerate(target) if not is_size(size)]
        if source is not None and len(free) == 1:
            others = product(size for axis, size in enumerate(target) if axis not in free)
            target[free[0]] = exact_quotient(product(source), others)
        return tuple(size if is_size(size) else new_size() for size in target)

    def changes_nothing(self) -> bool:
        return self.keeps_shape()

    def cannot_fail(self) -> bool:
        before, after = self.input_shape(), self.result_shape()
        if product(before) != product(after):
            return False
        free = [axis for axis, size in enumerate(after) if isinstance(size, Expr)]
        target = self.fact(1).elements
        if not free or target is None:
            return not free
        # A free size may be zero, which makes a -1 beside it ambiguous, and means "as before".
        if -1 in list(target):
            return [target[axis] for axis in free] == [-1]
        return all(before[axis : axis + 1] == after[axis : axis + 1] for axis in free)

    def lower(self, b: Emitter) -> Register:
        x, shape = b[self.input()], self.result_shape()
        if self._may_copy_another_size():
            sizes = [size if isinstance(size, int) else -1 for size in listed_integers(self, 1)]
            if sizes.count(-1) == 1 and 0 not in sizes:
                return b.reshape(x, sizes)  # whatever stands there, the others determine it
            with contextlib.suppress(Declined):
                return self._by_its_own_list(b, x)
        with contextlib.suppress(Declined):
            return b.reshape_to(x, shape)
        with contextlib.suppress(Declined):
            return self._by_its_own_list(b, x)
        return b.reshape(x, self._sizes_with_a_gap(b, x))

    def _may_copy_another_size(self) -> bool:
        """Return whether an empty batch would make a size 0, which means "as in the input"."""
        target, source = self.fact(1).symbolic, self.fact().shape
        if target is None or source is None or self.attribute("allowzero", 0):
            return False
        pairs = zip(target.flat, source, strict=False)
        return any(isinstance(size, Expr) and size != own for size, own in pairs)

    def _by_its_own_list(self, b: Emitter, x: Register) -> Register:
        target = b.known(self.input(1))
        return b.reshape(x, [SizesIn(target, zero_copies=not self.attribute("allowzero", 0))])

    def _sizes_with_a_gap(self, b: Emitter, x: Register) -> list[Size]:
        """Return the result's sizes, with -1 for the one that is not known in advance."""
        sizes: list[Size] = []
        for size in self.result_shape():
            try:
                sizes += b.sizes([size], x)
            except Declined:
                if -1 in sizes:
                    raise self.declined("has a shape that is not known in advance") from None
                sizes.append(-1)
        return sizes


@describes("Flatten")
class Flatten(Reshaping):
    def shape(self) -> Shape:
        shape, axis = self.input_shape(), self.attribute("axis", 1)
        return product(shape[:axis]), product(shape[axis:])

    def rank(self) -> int:
        return 2

    def cannot_fail(self) -> bool:
        return bool(abs(self.attribute("axis", 1)) <= self.input_rank())

    def lower(self, b: Emitter) -> Register:
        return b.reshape_to(b[self.input()], self.result_shape())


@describes("Squeeze", traits=Trait.INDEX_ARITHMETIC)
class Squeeze(Reshaping):
    def removed(self) -> list[int]:
        return args.squeezed_axes(self.facts, self.node)

    def shape(self) -> Shape:
        shape, removed = self.input_shape(), self.removed()
        if any(isinstance(shape[axis], int) and shape[axis] != 1 for axis in removed):
            raise self.declined("is not valid")
        return reduced_shape(shape, removed)

    def data_axes(self) -> list[AxisUse]:
        return kept_without(self.input_rank(), self.removed())

    def cannot_fail(self) -> bool:
        return all(self.input_shape()[axis] == 1 for axis in self.removed())

    def lower(self, b: Emitter) -> Register:
        return b.squeeze(b[self.input()], self.removed())


@describes("Unsqueeze", traits=Trait.INDEX_ARITHMETIC)
class Unsqueeze(Reshaping):
    def added(self) -> list[int]:
        axes = self.integers("axes", 1) or []
        return sorted(args.positive_axis(axis, self.input_rank() + len(axes)) for axis in axes)

    def shape(self) -> Shape:
        return unsqueezed_shape(self.input_shape(), self.added())

    def data_axes(self) -> list[AxisUse]:
        added = self.added()
        return [Kept(axis) for axis in range(len(self.result_shape())) if axis not in added]

    def cannot_fail(self) -> bool:
        return len(set(self.added())) == len(self.added())

    def lower(self, b: Emitter) -> Register:
        return b.unsqueeze(b[self.input()], self.added())


@describes("Transpose")
class Transpose(Move):
    def order(self) -> list[int]:
        return args.permutation(self.facts, self.node)

    def shape(self) -> Shape:
        shape = self.fact().shape
        return tuple(
            shape[axis] if shape else self.facts.size_for((self.input(), axis))
            for axis in self.order()
        )

    def arrange(self, arrays: list[Array], index: int) -> Array:
        return arrays[0].transpose(self.order())

    def data_axes(self) -> list[AxisUse]:
        order = self.order()
        return [Kept(order.index(axis)) for axis in range(len(order))]

    def cannot_fail(self) -> bool:
        return True

    def lower(self, b: Emitter) -> Register:
        return b.transpose(b[self.input()], self.order())


def expanded(op: Op, b: Emitter, x: Register, index: int) -> Register:
    """Broadcast x with the shape that an input lists."""
    if lists_only_sizes(op.fact(index)):
        with contextlib.suppress(Declined):
            return b.expand(x, b.sizes(listed_integers(op, index), x))
    return b.expand(x, [SizesIn(b.known(op.input(index)))])


@describes("Expand", traits=Trait.TAKES_POSITIONS)
class Expand(Move):
    limits = Reshape.limits

    def shape(self) -> Shape:
        return self.facts.broadcast(self.input_shape(), listed_sizes(self, 1))

    def arrange(self, arrays: list[Array], index: int) -> Array:
        shape: Any = self.result_shape()
        return np.broadcast_to(arrays[0], shape)

    def changes_nothing(self) -> bool:
        return self.keeps_shape()

    def data_axes(self) -> list[AxisUse]:
        return broadcast_into(self.input_rank(), len(self.result_shape()))

    def cannot_fail(self) -> bool:
        shapes = self.input_shape(), listed_sizes(self, 1)
        fits = all(broadcasts_into(shape, self.result_shape()) for shape in shapes)
        return fits and lists_only_sizes(self.fact(1))

    def lower(self, b: Emitter) -> Register:
        return expanded(self, b, b[self.input()], 1)


@describes("Tile", traits=Trait.TAKES_POSITIONS)
class Tile(Op):
    keeps_rank = True
    keeps_type = True
    folds = True
    limits = "counts that follow from constants and sizes"

    def repeats(self) -> Shape:
        repeats = listed_sizes(self, 1)
        if len(repeats) != self.input_rank():
            raise self.declined("is not valid")
        return repeats

    def shape(self) -> Shape:
        return tuple(a * b for a, b in zip(self.input_shape(), self.repeats(), strict=True))

    def fill(self) -> Any:
        return self.fact().cheap_fill

    def data_axes(self) -> list[AxisUse]:
        repeated = [axis for axis, count in enumerate(self.repeats()) if count != 1]
        return kept_except(self.input_rank(), repeated)

    def cannot_fail(self) -> bool:
        return self.has_fixed_work()

    def lower(self, b: Emitter) -> Register:
        x = b[self.input()]
        for axis, count in enumerate(self.repeats()):
            if count != 1:
                x = b.repeat(x, axis, count, each_entry=False)
        return x


class Blocks(Op):
    """An op that moves square blocks of an image between its channels and its spatial axes."""

    keeps_type = True

    def sizes(self) -> tuple[Int, Int, Int, Int, int]:
        """Return N, C, H, W and the side of a block."""
        shape, side = self.input_shape(), self.attribute("blocksize")
        if len(shape) != 4 or side < 1 or self.attribute("mode", "DCR") not in ("DCR", "CRD"):
            raise self.declined("is not valid")
        return shape[0], shape[1], shape[2], shape[3], side

    def has_channels_first(self) -> bool:
        return bool(self.attribute("mode") == "CRD")

    def rank(self) -> int:
        return 4

    def data_axes(self) -> list[AxisUse]:
        return kept_except(4, (1, 2, 3))


@describes("DepthToSpace")
class DepthToSpace(Blocks):
    def shape(self) -> Shape:
        n, c, h, w, side = self.sizes()
        return n, c // (side * side), h * side, w * side

    def lower(self, b: Emitter) -> Register:
        x, (n, c, h, w, side) = b[self.input()], self.sizes()
        c //= side * side
        if self.has_channels_first():
            blocks = b.transpose(b.reshape_to(x, (n, c, side, side, h, w)), (0, 1, 4, 2, 5, 3))
        else:
            blocks = b.transpose(b.reshape_to(x, (n, side, side, c, h, w)), (0, 3, 4, 1, 5, 2))
        return b.reshape_to(blocks, self.result_shape())


@describes("SpaceToDepth")
class SpaceToDepth(Blocks):
    def shape(self) -> Shape:
        n, c, h, w, side = self.sizes()
        return n, c * side * side, h // side, w // side

    def lower(self, b: Emitter) -> Register:
        x, (n, c, h, w, side) = b[self.input()], self.sizes()
        blocks = b.reshape_to(x, (n, c, h // side, side, w // side, side))
        order = (0, 1, 3, 5, 2, 4) if self.has_channels_first() else (0, 3, 5, 1, 2, 4)
        return b.reshape_to(b.transpose(blocks, order), self.result_shape())
