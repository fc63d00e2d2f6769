"""Resampling"""

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from ort_recurrent.graph.fact import Shape
from ort_recurrent.graph.symbols import Int, exact_quotient, is_size, new_size
from ort_recurrent.ops import arguments as args
from ort_recurrent.ops.axes import AxisUse, kept_except
from ort_recurrent.ops.emitter import Emitter, shape_in
from ort_recurrent.ops.moving import listed_integers
from ort_recurrent.ops.record import Op, describes, unknown_sizes
from ort_recurrent.program.instructions import Register
from ort_recurrent.program.operations.moves import END, PadMode, with_size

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
# A linear resize may list the place of each entry of its result.
_MAX_LISTED_PLACES = 1 << 16


@describes("Resize", "Upsample")
class Resize(Op):
    keeps_type = True
    limits = (
        "up by whole factors, `nearest` or `linear`; `linear` along a free axis only by a power "
        "of two; `align_corners` only with `linear` along a fixed axis"
    )

    @property
    def is_old(self) -> bool:
        """Before opset 11 there was no roi, and one way to align and to round."""
        return self.name == "Upsample" or self.facts.opset < 11

    def alignment(self) -> str:
        default = "asymmetric" if self.is_old else "half_pixel"
        return str(self.attribute("coordinate_transformation_mode", default))

    def factors(self) -> list[int | None]:
        """Return by how much each axis grows; None unless that is known to be a whole number."""
        shape = self.input_shape()
        axes = self.attribute("axes") or range(len(shape))
        axes = [args.positive_axis(axis, len(shape)) for axis in axes]
        scales = self.facts.constant(self.optional(1 if self.is_old else 2))
        listed = self.attribute("scales", [] if scales is None else scales.reshape(-1).tolist())
        given: list[Int | None] = [int(s) if float(s).is_integer() else None for s in listed]
        if not given and self.attribute("keep_aspect_ratio_policy", "stretch") == "stretch":
            sizes = zip(listed_integers(self, 3), axes, strict=False)
            given = [exact_quotient(s, shape[axis]) if is_size(s) else None for s, axis in sizes]
        if len(given) != len(set(axes)) or self.alignment() == "tf_crop_and_resize":
            raise self.declined("has scales that are not known in advance")
        factors: list[int | None] = [1] * len(shape)
        for axis, factor in zip(axes, given, strict=False):
            factors[axis] = factor if isinstance(factor, int) and factor >= 1 else None
        return factors

    def shape(self) -> Shape:
        pairs = zip(self.input_shape(), self.factors(), strict=True)
        return tuple(new_size() if factor is None else size * factor for size, factor in pairs)

    def rank(self) -> int | None:
        return self.fact().rank

    def data_axes(self) -> list[AxisUse]:
        if self.alignment() not in (*_ALIGNMENTS, "align_corners"):
            return super().data_axes()
        resized = [axis for axis, factor in enumerate(self.factors()) if factor != 1]
        return kept_except(self.input_rank(), resized)

    def lower(self, b: Emitter) -> Register:
        x, mode, alignment = self.floats(b), self.attribute("mode", "nearest"), self.alignment()
        is_known = alignment in _ALIGNMENTS or (alignment, mode) == ("align_corners", "linear")
        if mode not in ("nearest", "linear") or not is_known or self.attribute("antialias"):
            raise self.declined("has a mode that cannot be compiled")
        for axis, factor in enumerate(self.factors()):
            if factor is None or factor > _MAX_FACTOR:
                raise self.declined(f"does not grow by whole factors of up to {_MAX_FACTOR}")
            if factor > 1:
                x = (self._nearest if mode == "nearest" else self._linear)(b, x, axis, factor)
        return x

    def _places(self, factor: int) -> list[Fraction]:
        """Return where the entries that one becomes lie, measured from it: between -1 and 1."""
        inner, outer = _ALIGNMENTS[self.alignment()]
        return [(phase + inner) / factor - outer for phase in range(factor)]

    def _nearest(self, b: Emitter, x: Register, axis: int, factor: int) -> Register:
        rounding = self.attribute("nearest_mode", "floor" if self.is_old else "round_prefer_floor")
        if rounding not in _ROUNDINGS:
            raise self.declined("is not valid")
        shifts = [_ROUNDINGS[rounding](place) for place in self._places(factor)]
        if not any(shifts):
            return b.repeat(x, axis, factor, each_entry=True)
        return _interleaved(b, x, axis, [_shifted(b, x, axis, shift) for shift in shifts])

    def _linear(self, b: Emitter, x: Register, axis: int, factor: int) -> Register:
        # ORT works out places in float32, which is exact only if it divides by a power of two.
        if factor.bit_count() > 1 or self.alignment() not in _ALIGNMENTS:
            return self._linear_at_listed_places(b, x, axis, factor)
        phases = []
        for place in self._places(factor):
            neighbour = _shifted(b, x, axis, -1 if place < 0 else 1)
            share = float(abs(place))
            phases.append(b.elementwise("Add", b.affine(x, 1 - share), b.affine(neighbour, share)))
        return _interleaved(b, x, axis, phases)

    def _linear_at_listed_places(self, b: Emitter, x: Register, axis: int, factor: int) -> Register:
        length = self.input_shape()[axis]
        if not isinstance(length, int) or not 0 < length * factor <= _MAX_LISTED_PLACES:
            raise self.declined("interpolates at places that depend on a free or large size")
        entries = np.arange(length * factor, dtype=np.float32)
        if self.alignment() == "align_corners":
            places = entries * (length - 1) / (length * factor - 1)
        else:
            inner, outer = map(float, _ALIGNMENTS[self.alignment()])
            places = ((entries + inner) / factor - outer).clip(0, length - 1)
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
    padded = b.pad(x, [(axis, 1, 1)], PadMode.EDGE)
    start, end = (0, -2) if shift < 0 else (2, END)
    return b.declare(b.slice(padded, axis, start, end), x.shape)


def _interleaved(b: Emitter, x: Register, axis: int, phases: list[Register]) -> Register:
    """Take one entry from each of the phases in turn. They have the shape of x."""
    shape = shape_in(x)
    stacked = b.concat([b.unsqueeze(phase, [axis + 1]) for phase in phases], axis + 1)
    return b.reshape_to(stacked, with_size(shape, axis, shape[axis] * len(phases)), x)


@describes("GridSample")
class GridSample(Op):
    def shape(self) -> Shape:
        return self.input_shape()[:1] + unknown_sizes(self.input_rank() - 1)
