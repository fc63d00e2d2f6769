"""Records of the ops that read or write entries by index."""

import itertools
import math

import numpy as np

from ort_recurrent.compiler import policy
from ort_recurrent.compiler.graph.fact import INTEGERS, Array, Shape
from ort_recurrent.compiler.graph.geometry import with_size
from ort_recurrent.compiler.graph.nodes import made_by
from ort_recurrent.compiler.graph.symbols import Int, is_size, new_size, product
from ort_recurrent.compiler.ops import arguments as args
from ort_recurrent.compiler.ops.axes import MIXED, AxisUse, Kept, kept_except
from ort_recurrent.compiler.ops.emitter import Emitter
from ort_recurrent.compiler.ops.moving import Move
from ort_recurrent.compiler.ops.record import Op, SameShape, Trait, describes, unknown_sizes
from ort_recurrent.compiler.program.instructions.searches import Scatter
from ort_recurrent.compiler.program.registers import FLOAT, LEVELS, Register

_MAX_CLASSES = 1 << 20
_MAX_LISTED_ENTRIES = 1 << 13  # scattered writes list the source of every entry


@describes("Gather", traits=Trait.TAKES_POSITIONS | Trait.INDEX_ARITHMETIC)
class Gather(Move):
    def shape(self) -> Shape:
        return with_size(self.input_shape(), self.axis(), *self.input_shape(1))

    def valid_indices(self) -> Array | None:
        """Return the indices counted from the front, if they are constant and in range."""
        size, indices = self.input_shape()[self.axis()], self.fact(1).constant
        if indices is None or indices.dtype.kind != "i" or not isinstance(size, int):
            return None
        indices = indices.astype(np.int64)
        in_range = ((-size <= indices) & (indices < size)).all()
        return np.where(indices < 0, indices + size, indices) if in_range else None

    def arrange(self, arrays: list[Array], index: int) -> Array:
        indices = self.valid_indices()
        if indices is None:
            raise self.declined("has indices that are not constant, or are out of range")
        return np.asarray(arrays[0].take(indices, self.axis()), arrays[0].dtype)

    def axes(self, index: int) -> list[AxisUse]:
        axis, count = self.axis(), self.input_rank(1)
        uses = kept_except(len(self.result_shape()))
        if index == 1:
            return uses[axis : axis + count]
        return [*uses[:axis], MIXED, *uses[axis + count :]]

    def cannot_fail(self) -> bool:
        return self.valid_indices() is not None

    def why_slower(self, in_loop: bool) -> str | None:
        table = self.fact()
        is_large = table.dtype in LEVELS and (table.size or 0) > policy.MOST_QUANTIZED_WEIGHTS
        return "reads a large table of 8 bits" if is_large and not in_loop else None

    def lower(self, b: Emitter) -> Register:
        return b.gather(b[self.input()], b[self.input(1)], self.axis())


def _from_the_front(op: Op, indices: Array, sizes: list[int]) -> Array:
    indices = np.where(indices < 0, indices + sizes, indices)
    if (indices < 0).any() or (indices >= sizes).any():
        raise op.declined("has an index out of range")
    return indices


def _as_block(points: Array) -> list[range] | None:
    """Return the entries on each axis, if the points are all those of one block, in order."""
    low, high = points.min(axis=0).tolist(), points.max(axis=0).tolist()
    block = [range(first, last + 1) for first, last in zip(low, high, strict=True)]
    if math.prod(map(len, block)) != len(points):
        return None
    return block if np.array_equal(points, list(itertools.product(*block))) else None


def _spliced(
    b: Emitter, whole: Register, new: Register, axis: int, written: range, size: Int
) -> Register:
    pieces = [new]
    if written.start > 0:
        pieces.insert(0, b.slice(whole, axis, 0, written.start))
    if written.stop != size:
        pieces.append(b.slice(whole, axis, written.stop))
    return b.concat(pieces, axis)


def _overwritten(
    op: Op, b: Emitter, whole: Register, new: Register, axis: int, places: Array, size: int
) -> Register:
    """Return ``whole``, with the entries of ``new`` at those places along the axis."""
    if block := _as_block(places[:, None]):
        return _spliced(b, whole, new, axis, block[0], size)
    if len(np.unique(places)) < len(places) or size > _MAX_LISTED_ENTRIES:
        raise op.declined("writes an entry twice, or scattered entries of a large tensor")
    sources = np.arange(size, dtype=np.int64)
    sources[places] = size + np.arange(len(places))
    return b.gather(b.concat([whole, new], axis), sources, axis)


@describes("ScatterND", traits=Trait.TAKES_POSITIONS | Trait.PASSES_ON)
class ScatterND(SameShape):
    """A write at listed indices, which is how exporters write `cache[:, :, a:b] = new`."""

    keeps_type = True
    folds = True
    limits = (
        "no `reduction`, and no constant index twice; in a loop, indices that are not constant "
        "must name one entry of a small or narrow buffer"
    )

    def points(self) -> tuple[Array, list[int]]:
        """Return the entries that are written, and the sizes of the axes that they lie in."""
        indices, shape = self.fact(1).constant, self.input_shape()
        not_fixed = self.declined("does not write fixed entries")
        if indices is None or not indices.size or self.attribute("reduction", "none") != "none":
            raise not_fixed
        if not indices.ndim or indices.shape[-1] > len(shape):
            raise self.declined("is not valid")
        points = indices.reshape(-1, indices.shape[-1])
        sizes = [size for size in shape[: points.shape[1]] if isinstance(size, int)]
        if len(sizes) < points.shape[1]:
            raise not_fixed
        return _from_the_front(self, points, sizes), sizes

    def lower(self, b: Emitter) -> Register:
        if not self.fact(1).load:
            return self._write_entry(b) if b.takes_steps else self._write_anywhere(b)
        shape, (points, sizes), updates = self.input_shape(), self.points(), b[self.input(2)]
        entry, listed = shape[len(sizes) :], self.input_shape(1)[:-1]
        given = self.input_shape(2)
        if given[: len(listed)] != listed or len(given) != len(listed) + len(entry):
            raise self.declined("is not valid")
        data, block = b[self.input()], _as_block(points)
        if block is None:
            places, count = np.ravel_multi_index(tuple(points.T), sizes), math.prod(sizes)
            flat = b.reshape_to(data, (count, *entry))
            new = b.reshape_to(updates, (len(places), *entry), data)
            return b.reshape_to(_overwritten(self, b, flat, new, 0, places, count), shape, data)
        new = b.reshape_to(updates, (*map(len, block), *entry), data)

        def patched(whole: Register, axis: int) -> Register:
            if axis == len(block):
                return new
            written = block[axis]
            if len(written) == shape[axis]:
                return patched(whole, axis + 1)
            inner = patched(b.slice(whole, axis, written.start, written.stop), axis + 1)
            return _spliced(b, whole, inner, axis, written, shape[axis])

        return patched(data, 0)

    def why_slower(self, in_loop: bool) -> str | None:
        if not in_loop or self.fact(1).load:
            return None
        entry_size = product(self.input_shape()[self._index_depth() :])
        is_cheap = policy.is_cheap_to_copy(self.fact(), entry_size)
        return None if is_cheap else "copies a buffer that may be large in each step"

    def _index_depth(self) -> int:
        """Return how many axes the index of the one entry that is written covers."""
        rank, listed, depth = self.input_rank(), self.input_shape(1)[:-1], self.fact(1).size
        if not depth or set(listed) - {1} or self.attribute("reduction", "none") != "none":
            raise self.declined("is not known to write one entry, or one fixed block")
        if depth > rank or self.input_rank(2) != len(listed) + rank - depth:
            raise self.declined("is not valid")
        return depth

    def _write_anywhere(self, b: Emitter) -> Register:
        if self.attribute("reduction", "none") != "none":
            raise self.declined("has a reduction")
        depth = self.input_shape(1)[-1:]
        if not depth or not isinstance(depth[0], int) or depth[0] < 1:
            raise self.declined("has indices of an unknown depth")
        return b.apply(Scatter(), *(b[value] for value in self.inputs))

    def _write_entry(self, b: Emitter) -> Register:
        """Lower `y[i] = new`, or `y[i, j] = new`, for indices that depend on the data."""
        shape, depth = self.input_shape(), self._index_depth()
        data, point = b[self.input()], b.reshape(b[self.input(1)], [depth])

        def written(whole: Register, axis: int) -> Register:
            index = b.gather(point, axis, 0)
            if axis + 1 == depth:
                new = b.reshape_to(b[self.input(2)], shape[depth:], data)
            else:
                new = written(b.gather(whole, index, 0), axis + 1)
            return b.put(whole, index, new, 0)

        return written(data, 0)


@describes("ReverseSequence", "Scatter")
class Rearrangement(SameShape):
    keeps_type = True


@describes("ScatterElements", traits=Trait.PASSES_ON)
class ScatterElements(Rearrangement):
    """A write along one axis, which is how PyTorch's newer exporter writes `cache[:, i] = new`."""

    limits = "constant and distinct indices of whole entries of a fixed axis; no `reduction`"

    def lower(self, b: Emitter) -> Register:
        shape, axis, indices = self.input_shape(), self.axis(), self.fact(1).constant
        size = shape[axis]
        not_fixed = self.declined("does not write fixed and whole entries")
        if indices is None or not indices.size or indices.ndim != len(shape):
            raise not_fixed
        if not isinstance(size, int) or self.attribute("reduction", "none") != "none":
            raise not_fixed
        count = indices.shape[axis]
        lines = np.moveaxis(indices, axis, -1).reshape(-1, count)
        fits = self.input_shape(2) == indices.shape == with_size(shape, axis, count)
        if not fits or (lines != lines[0]).any():
            raise not_fixed
        places = _from_the_front(self, lines[0], [size])
        return _overwritten(self, b, b[self.input()], b[self.input(2)], axis, places, size)


@describes("Trilu")
class Trilu(SameShape):
    folds = True
    limits = "integers and booleans too; a constant `k`"

    def cannot_fail(self) -> bool:
        return self.has_fixed_work()

    def lower(self, b: Emitter) -> Register:
        x, shape = b[self.input()], self.input_shape()
        diagonal = 0 if self.optional(1) is None else self.fact(1).scalar
        if not isinstance(diagonal, int) or len(shape) < 2:
            raise self.declined("needs matrices, and a constant diagonal")
        rows, columns = (b.range(0, b.squeeze(b.integer(n, x), [0]), 1) for n in shape[-2:])
        offsets = b.elementwise("Sub", columns, b.unsqueeze(rows, [1]))
        comparison = "GreaterOrEqual" if self.attribute("upper", 1) else "LessOrEqual"
        is_kept = b.elementwise(comparison, offsets, diagonal)
        return b.elementwise("Where", is_kept, x, np.zeros((), x.type.numpy()))


@describes("GatherElements")
class GatherElements(Op):
    def shape(self) -> Shape:
        return self.input_shape(1)

    def lower(self, b: Emitter) -> Register:
        return b.gather_elements(b[self.input()], b[self.input(1)], self.axis())


@describes("GatherND")
class GatherND(Op):
    def shape(self) -> Shape:
        indices = self.input_shape(1)
        if not indices or not isinstance(indices[-1], int):
            raise self.declined("has indices of an unknown depth")
        return indices[:-1] + self.input_shape()[self.attribute("batch_dims", 0) + indices[-1] :]


@describes("NonZero")
class NonZero(Op):
    def shape(self) -> Shape:
        return unknown_sizes(2)


@describes("OneHot")
class OneHot(Op):
    limits = "integer indices and a constant depth"

    def new_axis(self) -> int:
        return args.positive_axis(self.attribute("axis", -1), self.input_rank() + 1)

    def shape(self) -> Shape:
        shape, depth, axis = self.input_shape(), self.fact(1).scalar, self.new_axis()
        return *shape[:axis], depth if is_size(depth) else new_size(), *shape[axis:]

    def data_axes(self) -> list[AxisUse]:
        return [Kept(axis) for axis in range(self.input_rank() + 1) if axis != self.new_axis()]

    def lower(self, b: Emitter) -> Register:
        axis, depth = self.new_axis(), self.fact(1).scalar
        if self.fact().dtype not in INTEGERS or not isinstance(depth, int | float):
            raise self.declined("needs integer indices and a constant depth")
        if not 1 <= depth <= _MAX_CLASSES or self.input_shape(2) != (2,):
            raise self.declined(f"needs a depth from 1 to {_MAX_CLASSES}, and two values")
        indices, values = b[self.input()], b[self.input(2)]
        if not made_by(self.input(), "ArgMax", "ArgMin"):
            wrapped = b.elementwise("Add", indices, int(depth))
            indices = b.elementwise("Where", b.elementwise("Less", indices, 0), wrapped, indices)
        classes = b.unsqueeze(b.range(0, int(depth), 1), range(1, self.input_rank() + 1 - axis))
        is_hot = b.elementwise("Equal", b.unsqueeze(indices, [axis]), classes)
        if values.constant is not None and values.constant.tolist() == [0, 1]:
            return b.cast(is_hot, values.type)
        return b.elementwise("Where", is_hot, b.gather(values, 1, 0), b.gather(values, 0, 0))


@describes("TopK")
class TopK(Op):
    limits = "in a loop, with k = 1"

    def shapes(self) -> list[Shape]:
        count = self.attribute("k") if self.optional(1) is None else self.fact(1).scalar
        size = count if is_size(count) else new_size()
        return [with_size(self.input_shape(), self.axis(-1), size)] * 2

    def data_axes(self) -> list[AxisUse]:
        return kept_except(self.input_rank(), [self.axis(-1)])

    def lower(self, b: Emitter) -> list[Register]:
        if not b.takes_steps:
            raise self.declined("is outside the set of ops that can be compiled, but in a loop")
        x, axis = b[self.input()], self.axis(-1)
        if self.result_shape()[axis] != 1:
            raise self.declined("takes more than the best")
        search = "ArgMax" if self.attribute("largest", 1) else "ArgMin"
        if x.type == FLOAT:
            # Unlike ArgMax, TopK ranks a NaN above infinity.
            is_nan = b.elementwise("IsNaN", x)
            best = b.search(search, b.elementwise("Where", is_nan, math.inf, x), axis)
            by_nan = b.search(search, is_nan, axis)
            deciding = by_nan if search == "ArgMax" else best
            best = b.elementwise("Where", b.gather_elements(is_nan, deciding, axis), by_nan, best)
        else:
            best = b.search(search, x, axis)
        return [b.gather_elements(x, best, axis), best]
