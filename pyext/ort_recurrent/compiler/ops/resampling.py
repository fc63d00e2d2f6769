"""Records of Resize, Upsample and GridSample."""

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from ort_recurrent.compiler.graph.fact import Array, Shape
from ort_recurrent.compiler.graph.geometry import END, with_size
from ort_recurrent.compiler.graph.symbols import Int, exact_quotient, is_size, new_size
from ort_recurrent.compiler.ops import arguments as args
from ort_recurrent.compiler.ops.axes import AxisUse, kept_except
from ort_recurrent.compiler.ops.emitter import Emitter, shape_in
from ort_recurrent.compiler.ops.moving import listed_integers
from ort_recurrent.compiler.ops.record import Op, describes, unknown_sizes
from ort_recurrent.compiler.program.registers import Register

_HALF = Fraction(1, 2)
# Entry i of the result lies at (i + a) / factor - b of the input. These are a and b.
_ALIGNMENTS = {
    "asymmetric": (Fraction(0), Fraction(0)),
    "half_pixel": (_HALF, _HALF),
    "half_pixel_symmetric": (_HALF, _HALF),
    "pytorch_half_pixel": (_HALF, _HALF),
}
_ROUNDINGS: dict[str, Callable[[Fraction], int]] = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda place: math.ceil(place - _HALF),
    "round_prefer_ceil": lambda place: math.floor(place + _HALF),
}
# Each of the entries that one becomes may take instructions of its own.
_MAX_FACTOR = 256
_NEAR_TIE = Fraction(1, 10_000)
# A resize may list the place of each entry of its result.
_MAX_LISTED_PLACES = 1 << 16


@describes("Resize", "Upsample")
class Resize(Op):
    keeps_rank = True
    keeps_type = True
    limits = (
        "`nearest` or `linear`, up by whole factors or from one fixed size to another in `sizes`; "
        "`linear` along a free axis only by a power of two; `align_corners` only with `linear` "
        "along a fixed axis"
    )

    @property
    def is_old(self) -> bool:
        """Whether it has the form before opset 11: no roi, and one way to align and to round."""
        return self.name == "Upsample" or self.facts.opset < 11

    def alignment(self) -> str:
        default = "asymmetric" if self.is_old else "half_pixel"
        return str(self.attribute("coordinate_transformation_mode", default))

    def targets(self) -> list[tuple[int | None, Int | None]]:
        """Return each axis's factor, if it is whole, and its new size, if that is known."""
        shape = self.input_shape()
        axes = self.attribute("axes") or range(len(shape))
        axes = [args.positive_axis(axis, len(shape)) for axis in axes]
        scales = self.facts.constant(self.optional(1 if self.is_old else 2))
        listed = self.attribute("scales", [] if scales is None else scales.reshape(-1).tolist())
        sizes: list[Int | None] = [None] * len(listed)
        given: list[Int | None] = [int(s) if float(s).is_integer() else None for s in listed]
        if not given and self.attribute("keep_aspect_ratio_policy", "stretch") == "stretch":
            sizes = [size if is_size(size) else None for size in listed_integers(self, 3)]
            pairs = zip(sizes, axes, strict=False)
            given = [None if s is None else exact_quotient(s, shape[axis]) for s, axis in pairs]
        is_valid = len(given) == len(sizes) == len(axes) == len(set(axes))
        if not is_valid or self.alignment() == "tf_crop_and_resize":
            raise self.declined("has scales that are not known in advance")
        targets: list[tuple[int | None, Int | None]] = [(1, size) for size in shape]
        for axis, factor, size in zip(axes, given, sizes, strict=True):
            if isinstance(factor, int) and factor >= 1:
                targets[axis] = factor, shape[axis] * factor
            else:
                targets[axis] = None, size
        return targets

    def shape(self) -> Shape:
        return tuple(new_size() if size is None else size for _, size in self.targets())

    def data_axes(self) -> list[AxisUse]:
        if self.alignment() not in (*_ALIGNMENTS, "align_corners"):
            return super().data_axes()
        resized = [axis for axis, (factor, _) in enumerate(self.targets()) if factor != 1]
        return kept_except(self.input_rank(), resized)

    def lower(self, b: Emitter) -> Register:
        x, mode, alignment = self.floats(b), self.attribute("mode", "nearest"), self.alignment()
        is_known = alignment in _ALIGNMENTS or (alignment, mode) == ("align_corners", "linear")
        if mode not in ("nearest", "linear") or not is_known or self.attribute("antialias"):
            raise self.declined("has a mode that cannot be compiled")
        for axis, (factor, size) in enumerate(self.targets()):
            if factor is None or factor > _MAX_FACTOR:
                resize = self._nearest_by_list if mode == "nearest" else self._linear_by_list
                x = resize(b, x, axis, size)
            elif factor > 1:
                x = (self._nearest if mode == "nearest" else self._linear)(b, x, axis, factor)
        return x

    def _places(self, factor: int) -> list[Fraction]:
        """Return where the entries that one becomes lie, measured from it: between -1 and 1."""
        inner, outer = _ALIGNMENTS[self.alignment()]
        return [(phase + inner) / factor - outer for phase in range(factor)]

    def _rounding(self) -> Callable[[Fraction], int]:
        rounding = self.attribute("nearest_mode", "floor" if self.is_old else "round_prefer_floor")
        if rounding not in _ROUNDINGS:
            raise self.declined("is not valid")
        return _ROUNDINGS[rounding]

    def _nearest(self, b: Emitter, x: Register, axis: int, factor: int) -> Register:
        shifts = list(map(self._rounding(), self._places(factor)))
        if not any(shifts):
            return b.repeat(x, axis, factor, each_entry=True)
        return _interleaved(b, x, axis, [_shifted(b, x, axis, shift) for shift in shifts])

    def _linear(self, b: Emitter, x: Register, axis: int, factor: int) -> Register:
        # ORT works out places in float32, which is exact only if it divides by a power of two.
        if factor.bit_count() > 1 or self.alignment() not in _ALIGNMENTS:
            return self._linear_by_list(b, x, axis, self.input_shape()[axis] * factor)
        phases = []
        for place in self._places(factor):
            neighbour = _shifted(b, x, axis, -1 if place < 0 else 1)
            share = float(abs(place))
            phases.append(b.elementwise("Add", b.affine(x, 1 - share), b.affine(neighbour, share)))
        return _interleaved(b, x, axis, phases)

    def _listed_places(self, axis: int, size: Int | None) -> tuple[Array, int]:
        """Return where each entry of the result lies, as ORT's float32 has it, and the length."""
        length = self.input_shape()[axis]
        if not isinstance(length, int) or not isinstance(size, int):
            raise self.declined("samples at places that depend on a free size, or on a scale")
        if not length or not 1 < size <= _MAX_LISTED_PLACES:
            raise self.declined("samples at too few places, or too many")
        entries = np.arange(size, dtype=np.float32)
        if self.alignment() == "align_corners":
            return entries * (length - 1) / (size - 1), length
        if self.alignment() == "half_pixel_symmetric" and size % length:
            raise self.declined("has a mode that cannot be compiled")
        inner, outer = map(float, _ALIGNMENTS[self.alignment()])
        scale = np.float32(size) / np.float32(length)
        return ((entries + inner) / scale - outer).clip(0, length - 1), length

    def _nearest_by_list(self, b: Emitter, x: Register, axis: int, size: Int | None) -> Register:
        places, length = self._listed_places(axis, size)
        inner, outer = _ALIGNMENTS[self.alignment()]
        rounded, indices = self._rounding(), []
        for entry, place in enumerate(map(Fraction, places.tolist())):
            exact = min(max((entry + inner) * length / len(places) - outer, 0), length - 1)
            # Releases of ORT differ in how they treat a near tie.
            if place != exact and rounded(place - _NEAR_TIE) != rounded(place + _NEAR_TIE):
                raise self.declined("has an entry that depends on a rounding error")
            indices.append(rounded(place))
        return b.gather(x, np.array(indices, np.int64), axis)

    def _linear_by_list(self, b: Emitter, x: Register, axis: int, size: Int | None) -> Register:
        places, length = self._listed_places(axis, size)
        below = np.floor(places)
        shares = (places - below).reshape(-1, *[1] * (self.input_rank() - axis - 1))
        indices = below.astype(np.int64)
        first = b.gather(x, indices, axis)
        second = b.gather(x, np.minimum(indices + 1, length - 1), axis)
        terms = b.elementwise("Mul", first, 1 - shares), b.elementwise("Mul", second, shares)
        return b.elementwise("Add", *terms)


def _shifted(b: Emitter, x: Register, axis: int, shift: int) -> Register:
    """Return each entry's neighbour at -1, 0 or 1. At the edge, that is the entry itself."""
    if shift == 0:
        return x
    # A Pad of the edges would fail on an empty axis, which ORT resizes.
    parts = [(0, 1), (0, -1)] if shift < 0 else [(1, END), (-1, END)]
    return b.declare(b.concat([b.slice(x, axis, *part) for part in parts], axis), x.shape)


def _interleaved(b: Emitter, x: Register, axis: int, phases: list[Register]) -> Register:
    """Take one entry from each of the phases in turn. They have the shape of x."""
    shape = shape_in(x)
    stacked = b.concat([b.unsqueeze(phase, [axis + 1]) for phase in phases], axis + 1)
    return b.reshape_to(stacked, with_size(shape, axis, shape[axis] * len(phases)), x)


@describes("GridSample")
class GridSample(Op):
    def shape(self) -> Shape:
        return self.input_shape()[:1] + unknown_sizes(self.input_rank() - 1)
