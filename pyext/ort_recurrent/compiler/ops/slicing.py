"""Records of Slice, Split, Concat and Pad."""

import contextlib

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler.graph.fact import Array, Shape
from ort_recurrent.compiler.graph.geometry import (
    INT32_MAX,
    is_past_any_end,
    joined_shape,
    slice_indices,
    slice_length,
    with_size,
)
from ort_recurrent.compiler.graph.nodes import Declined, op_of, sole_reader
from ort_recurrent.compiler.graph.symbols import Expr, Int, is_size, new_size
from ort_recurrent.compiler.ops import arguments as args
from ort_recurrent.compiler.ops.axes import MIXED, AxisUse, Counting, Window, kept_except
from ort_recurrent.compiler.ops.emitter import Emitter
from ort_recurrent.compiler.ops.moving import Move
from ort_recurrent.compiler.ops.record import (
    MakeConstant,
    Op,
    Shortfall,
    Trait,
    describes,
    unknown_sizes,
)
from ort_recurrent.compiler.program.instructions.moves import PadMode
from ort_recurrent.compiler.program.registers import FLOAT, Register


@describes("Slice", traits=Trait.TAKES_POSITIONS | Trait.INDEX_ARITHMETIC | Trait.CUTS)
class Slice(Move):
    keeps_rank = True
    limits = "constant axes and steps; bounds from constants and sizes, or one entry to squeeze"

    def cuts(self) -> list[tuple[int, Int, Int, int]]:
        return args.slices(self.facts, self.node)

    def shape(self) -> Shape:
        shape = list(self.input_shape())
        for axis, start, end, step in self.cuts():
            shape[axis] = self._count(shape[axis], start, end, step)
        return tuple(shape)

    def _count(self, size: Int, start: Int, end: Int, step: int) -> Int:
        if (length := slice_length(size, start, end, step)) is not None:
            return length
        if start == end:
            return 0
        if step == 1 and end == start + 1 and self.facts.counts_below.get(start) == size:
            return 1  # a loop reads the entry of its step
        window = _cut_as_window(0, start, end, step)
        if window and step == 1 and is_size(left := size + window.before + window.after):
            return left
        is_to_the_end = step == 1 and is_past_any_end(end)
        if is_to_the_end and isinstance(start, int) and start < 0 and is_size(size + start):
            return -start
        return self.facts.size_for(("slice", size, start, end, step))

    def arrange(self, arrays: list[Array], index: int) -> Array:
        (x,) = arrays
        for axis, start, end, step in self.cuts():
            if not isinstance(start, int) or not isinstance(end, int):
                raise self.declined("has bounds that are not constant")
            x = x.take(np.array(slice_indices(x.shape[axis], start, end, step), np.intp), axis)
        return x

    def changes_nothing(self) -> bool:
        return self.keeps_shape() and not self.cuts()

    def data_axes(self) -> list[AxisUse]:
        uses = kept_except(self.input_rank())
        for cut in self.cuts():
            is_fixed = isinstance(self.input_shape()[cut[0]], int)
            uses[cut[0]] = MIXED if is_fixed else _cut_as_window(*cut) or MIXED
        return uses

    def window_axes(self) -> range:
        return range(self.input_rank())

    def window_along(self, index: int, axis: int, shortfall: Shortfall) -> Window | None:
        cut = next((cut for cut in self.cuts() if cut[0] == axis), None)
        if index != 0 or cut is None:
            return None
        # Bounds may be lengths: if y is 2 longer than x, then y[:len(x)] is y[:-2].
        _, start, end, step = cut
        if isinstance(start, Expr) and (dropped := shortfall(-start, 1)) is not None:
            start = dropped
        if isinstance(end, Expr) and (dropped := shortfall(end, 0)) is not None:
            end = -dropped or INT32_MAX
        return _cut_as_window(axis, start, end, step)

    def remove_padding(self, index: int, window: Window, constant: MakeConstant) -> None:
        cuts = [(window.axis, 0, INT32_MAX, window.stride)]
        for axis, start, end, step in self.cuts():
            if axis == window.axis:
                continue
            if not isinstance(start, int) or not isinstance(end, int):
                raise Declined("it also cuts another axis, by bounds that are not constant")
            cuts.append((axis, start, end, step))
        self.set_cuts(cuts, constant)

    def counting(self) -> Counting | None:
        match self.cuts():
            case [(axis, 0, Expr() as length, 1)] if self.fact().load:
                return Counting(axis, length, is_table=True)
        return None

    def set_cuts(self, cuts: list[tuple[int, int, int, int]], constant: MakeConstant) -> None:
        axes, starts, ends, steps = map(list, zip(*cuts, strict=True))
        self.set_integers("starts", starts, constant)
        self.set_integers("ends", ends, constant)
        self.set_integers("axes", axes, constant)
        if len(self.node.inputs) > 1:  # older opsets have no steps
            self.set_integers("steps", steps, constant)

    def cannot_fail(self) -> bool:
        self.cuts()  # declines unless they are valid
        return True

    def lower(self, b: Emitter) -> Register:
        x = b[self.input()]
        try:
            cuts = [
                (axis, _bound(b, start, x), _bound(b, end, x), step)
                for axis, start, end, step in self.cuts()
            ]
        except Declined:
            with contextlib.suppress(Declined):
                return self._picked_by_the_data(b, x)
            cuts = self._computed_cuts(b)
        for axis, start, end, step in cuts:
            x = b.slice(x, axis, start, end, step)
        return x

    def _picked_by_the_data(self, b: Emitter, x: Register) -> Register:
        """Lower x[i : i + 1] as a Gather, if a Squeeze follows. That is how JAX writes x[i]."""
        squeeze = sole_reader(self.node.outputs[0])
        if squeeze is None or op_of(squeeze) != "Squeeze":
            raise self.declined("has bounds that depend on the data")
        listed = self.integers("axes", 3) or range(self.fact(1).size or 0)
        axes = [args.positive_axis(axis, self.input_rank()) for axis in listed]
        for axis, start, end, step in self.cuts():
            if isinstance(start, int) and isinstance(end, int):
                x = b.slice(x, axis, start, end, step)
                continue
            if (end - start, step) != (1, 1) or axis not in args.squeezed_axes(self.facts, squeeze):
                raise self.declined("has bounds that depend on the data")
            index = b.slice(b[self.input(1)], 0, axes.index(axis), axes.index(axis) + 1)
            # x[-1:0] is empty, so that index must fail too.
            index = b.elementwise("Where", b.elementwise("Equal", index, -1), -INT32_MAX, index)
            x = b.gather(x, index, axis)
        return x

    def _computed_cuts(self, b: Emitter) -> list[tuple[int, int | Register, int | Register, int]]:
        """Take the bounds from the model's own arithmetic, which the facts could not follow."""
        starts, ends, count = b.known(self.input(1)), b.known(self.input(2)), self.fact(1).size or 0
        axes = self.integers("axes", 3) or range(count)
        axes = [args.positive_axis(axis, self.input_rank()) for axis in axes]
        steps = self.integers("steps", 4) or [1] * count
        is_valid = self.input_shape(1) == self.input_shape(2) == (len(set(axes)),) == (len(steps),)
        if not is_valid or len(axes) != count or 0 in steps:
            raise self.declined("is not valid")
        return [
            (axis, b.slice(starts, 0, i, i + 1), b.slice(ends, 0, i, i + 1), step)
            for i, (axis, step) in enumerate(zip(axes, steps, strict=True))
        ]


def _cut_as_window(axis: int, start: Int, end: Int, step: int) -> Window | None:
    """Return a cut that takes a fixed number of entries off each end, whatever the size."""
    if not isinstance(start, int) or not isinstance(end, int):
        return None
    if start < 0 or step < 0 or (end >= 0 and not is_past_any_end(end)):
        return None
    return Window(axis, 1, step, before=-start, after=min(end, 0))


def _bound(b: Emitter, bound: Int, x: Register) -> int | Register:
    return bound if isinstance(bound, int) else b.integer(bound, x)


@describes("Split", traits=Trait.TAKES_POSITIONS)
class Split(Move):
    limits = "parts of fixed sizes"

    def parts(self) -> list[range]:
        return args.split_ranges(self.facts, self.node)[1]

    def shapes(self) -> list[Shape]:
        sizes = unknown_sizes(len(self.node.outputs))
        with contextlib.suppress(Declined):
            sizes = tuple(map(len, self.parts()))
        return [with_size(self.input_shape(), self.axis(), size) for size in sizes]

    def arrange(self, arrays: list[Array], index: int) -> Array:
        return arrays[0].take(np.array(self.parts()[index], np.intp), self.axis())

    def changes_nothing(self) -> bool:
        return self.keeps_shape()

    def data_axes(self) -> list[AxisUse]:
        return kept_except(self.input_rank(), [self.axis()])

    def cannot_fail(self) -> bool:
        return bool(self.parts())

    def lower(self, b: Emitter) -> list[Register]:
        x = b[self.input()]
        return [b.slice(x, self.axis(), part.start, part.stop) for part in self.parts()]


@describes("Concat", traits=Trait.INDEX_ARITHMETIC | Trait.PADS)
class Concat(Move):
    """A join. ORT does not check an empty piece, so one that may be empty proves no size."""

    def data(self) -> list[ir.Value]:
        return self.inputs

    def pieces(self) -> list[ir.Value]:
        """Return the inputs that are not known to be empty, or else all."""
        pieces = [v for v in self.inputs if 0 not in args.shape_of(self.facts, v)] or self.inputs
        if any(self.facts(piece).rank != self.input_rank() for piece in pieces):
            raise self.declined("joins tensors of different ranks")
        return pieces

    def shape(self) -> Shape:
        shapes, axis = [args.shape_of(self.facts, piece) for piece in self.pieces()], self.axis()
        trusted = [shape for shape in shapes if is_size(shape[axis] - 1)]
        return joined_shape(shapes, axis, trusted)

    def rank(self) -> int | None:
        axis = self.attribute("axis", 1)
        for shape in (self.facts(value).shape for value in self.inputs):
            if shape and -len(shape) <= axis < len(shape) and is_size(shape[axis] - 1):
                return len(shape)
        return None

    def arrange(self, arrays: list[Array], index: int) -> Array:
        pieces, axis = [array for array in arrays if array.size] or arrays[:1], self.axis()
        if len({(a.shape[:axis], a.shape[axis + 1 :], a.dtype) for a in pieces}) > 1:
            raise self.declined("is not valid")
        return np.concatenate(pieces, axis)

    def changes_nothing(self) -> bool:
        return len(self.inputs) == 1

    def axes(self, index: int) -> list[AxisUse]:
        return kept_except(self.input_rank(index), [self.axis()])

    def window_along(self, index: int, axis: int, shortfall: Shortfall) -> Window | None:
        """Return a window that pads, if the other pieces all hold one constant."""
        if self.axis() != axis or self.padding_value(index) is None:
            return None
        sizes = [args.shape_of(self.facts, piece)[axis] for piece in self.inputs]
        before, after = sum(sizes[:index]), sum(sizes[index + 1 :])
        if not isinstance(before, int) or not isinstance(after, int):
            return None
        return Window(axis, 1, before=before, after=after)

    def padding_value(self, index: int) -> float | None:
        fills = {self.facts(piece).uniform for i, piece in enumerate(self.inputs) if i != index}
        fill = fills.pop() if len(fills) == 1 else None
        return fill if isinstance(fill, int | float) else None

    def remove_padding(self, index: int, window: Window, constant: MakeConstant) -> None:
        self.node.replace_input_with(0, self.input(index))
        self.node.resize_inputs(1)

    def cannot_fail(self) -> bool:
        shapes, axis = [args.shape_of(self.facts, value) for value in self.inputs], self.axis()
        return len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) == 1

    def lower(self, b: Emitter) -> Register:
        return b.concat([b[piece] for piece in self.pieces()], self.axis())


@describes("Pad", traits=Trait.PADS)
class Pad(Op):
    keeps_rank = True
    keeps_type = True
    folds = True
    limits = "constant amounts, in any mode"

    def borders(self) -> list[tuple[int, Int, Int]]:
        """Return each axis that changes, with the amounts before and after it."""
        pads = args.symbolic_list(self.facts, self.node, "pads", 1) or []
        given = self.integers("axes", 3) or range(self.input_rank())
        axes = [args.positive_axis(axis, self.input_rank()) for axis in given]
        if not len(pads) == 2 * len(axes) == 2 * len(set(axes)):
            raise self.declined("is not valid")
        borders = zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True)
        return [(axis, before, after) for axis, before, after in borders if before or after]

    def fixed_borders(self) -> list[tuple[int, int, int]]:
        fixed = []
        for axis, before, after in self.borders():
            if not isinstance(before, int) or not isinstance(after, int):
                raise self.declined("has pads that are not constant")
            fixed.append((axis, before, after))
        return fixed

    def shape(self) -> Shape:
        shape = list(self.input_shape())
        for axis, before, after in self.borders():
            size = shape[axis] + before + after
            shape[axis] = size if is_size(size) else new_size()
        return tuple(shape)

    def changes_nothing(self) -> bool:
        return not self.borders()

    def data_axes(self) -> list[AxisUse]:
        borders = self.fixed_borders()
        uses = kept_except(self.input_rank(), [axis for axis, _, _ in borders])
        if self.attribute("mode", "constant") in ("constant", "edge"):
            for axis, before, after in borders:
                uses[axis] = Window(axis, 1, before=before, after=after)
        return uses

    def window_axes(self) -> range:
        return range(self.input_rank())

    def padding_value(self, index: int) -> float | None:
        if self.attribute("mode") == "edge":
            return None
        fill = self.attribute("value", 0.0) if self.optional(2) is None else self.fact(2).scalar
        if not isinstance(fill, int | float):
            raise Declined("it pads with a value that is not constant")
        return fill

    def remove_padding(self, index: int, window: Window, constant: MakeConstant) -> None:
        rank = self.input_rank()
        pads = [0] * 2 * rank
        for axis, before, after in self.fixed_borders():
            if axis != window.axis:
                pads[axis], pads[rank + axis] = before, after
        self.node.resize_inputs(min(len(self.node.inputs), 3))  # without `axes`
        self.set_integers("pads", pads, constant)

    def cannot_fail(self) -> bool:
        return self.has_fixed_work()

    def lower(self, b: Emitter) -> Register:
        x, name = b[self.input()], self.attribute("mode", "constant")
        mode = next((mode for mode in PadMode if mode.name.lower() == name), None)
        if mode is None:
            raise self.declined("has an unknown mode")
        fill = None
        if mode == PadMode.CONSTANT and self.optional(2) is not None:
            fill = b[self.input(2)]
        elif mode == PadMode.CONSTANT and x.type == FLOAT and self.attribute("value"):
            fill = b.constant(self.attribute("value"))
        borders = self.fixed_borders()
        if mode == PadMode.CONSTANT and any(before * after < 0 for _, before, after in borders):
            # A cut may reach through the data into what is added at the other end.
            x = b.pad(x, [(axis, max(i, 0), max(j, 0)) for axis, i, j in borders], mode, fill)
            return b.pad(x, [(axis, min(i, 0), min(j, 0)) for axis, i, j in borders])
        return b.pad(x, borders, mode, fill)
