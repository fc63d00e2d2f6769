"""Records of Resize, Upsample and GridSample."""

import math
from enum import IntEnum
from typing import TypeVar

import numpy as np

from ort_recurrent.compiler.graph.fact import Shape
from ort_recurrent.compiler.graph.symbols import Int, exact_quotient
from ort_recurrent.compiler.ops import arguments as args
from ort_recurrent.compiler.ops.axes import MIXED, AxisUse, Kept, kept_except
from ort_recurrent.compiler.ops.emitter import Emitter
from ort_recurrent.compiler.ops.moving import listed_sizes
from ort_recurrent.compiler.ops.record import Op, describes
from ort_recurrent.compiler.program.instructions import resampling
from ort_recurrent.compiler.program.instructions.resampling import (
    Alignment,
    Interpolation,
    Outside,
    Rounding,
    scaled_size,
)
from ort_recurrent.compiler.program.registers import Register

_HALF_PIXELS = Alignment.HALF_PIXEL, Alignment.HALF_PIXEL_SYMMETRIC, Alignment.PYTORCH_HALF_PIXEL
_TO_NEAREST = Rounding.ROUND_PREFER_FLOOR, Rounding.ROUND_PREFER_CEIL
_DOWN = Rounding.FLOOR, Rounding.CEIL_IF_SHRINKING
# With a larger factor, ORT's float32 soon puts an entry of the result on the wrong side of a tie.
_MOST_REPEATS = 256
_Choice = TypeVar("_Choice", bound=IntEnum)


def _chosen(op: Op, name: str, default: _Choice, *allowed: _Choice) -> _Choice:
    """Return the choice that an attribute names. With no ``allowed``, it may be any of its kind."""
    given = op.attribute(name, default.name.lower())
    for choice in allowed or type(default):
        if given == choice.name.lower():
            return choice
    raise op.declined(f"has the {name} {given!r}, which cannot be compiled")


@describes("Resize", "Upsample")
class Resize(Op):
    keeps_rank = True
    keeps_type = True
    limits = (
        "`nearest` or `linear`, by constant `scales` or to `sizes` that follow from constants and "
        "sizes; no `antialias`, `tf_crop_and_resize` or `keep_aspect_ratio_policy`"
    )

    @property
    def is_old(self) -> bool:
        """Whether it has the form before opset 11: no roi, and one way to align and to round."""
        return self.name == "Upsample" or self.facts.opset < 11

    def alignment(self) -> Alignment:
        default = Alignment.ASYMMETRIC if self.is_old else Alignment.HALF_PIXEL
        return _chosen(self, "coordinate_transformation_mode", default)

    def listed_axes(self) -> list[int]:
        """Return the axes that its scales or sizes are for."""
        rank = self.input_rank()
        axes = [args.positive_axis(axis, rank) for axis in self.attribute("axes") or range(rank)]
        if len(set(axes)) < len(axes):
            raise self.declined("is not valid")
        return axes

    def scales(self) -> list[float] | None:
        """Return the scale of every axis, or None if it has sizes instead."""
        given = self.optional(1 if self.is_old else 2)
        constant = self.facts.constant(given)
        if given is not None and constant is None:
            raise self.declined("has scales that are not known in advance")
        listed = self.attribute("scales", [] if constant is None else constant.reshape(-1).tolist())
        if not listed:
            return None
        axes = self.listed_axes()
        if len(listed) != len(axes) or not all(0 < scale < math.inf for scale in listed):
            raise self.declined("is not valid")
        by_axis = dict(zip(axes, map(float, listed), strict=True))
        return [by_axis.get(axis, 1.0) for axis in range(self.input_rank())]

    def shape(self) -> Shape:
        self.alignment()  # a crop has other sizes
        if scales := self.scales():
            return tuple(map(scaled_size, self.input_shape(), scales))
        if self.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
            raise self.declined("keeps the aspect ratio, which cannot be compiled")
        axes, sizes = self.listed_axes(), listed_sizes(self, 3)
        if len(sizes) != len(axes):
            raise self.declined("is not valid")
        by_axis = dict(zip(axes, sizes, strict=True))
        return tuple(by_axis.get(axis, size) for axis, size in enumerate(self.input_shape()))

    def whole_factors(self) -> list[int | None]:
        """Return by what factor each axis grows, or None if that is not a fixed, whole number."""
        factors: list[Int | None]
        if scales := self.scales():
            factors = [int(scale) if scale.is_integer() else None for scale in scales]
        else:
            factors = list(map(exact_quotient, self.shape(), self.input_shape()))
        return [each if isinstance(each, int) and each >= 1 else None for each in factors]

    def data_axes(self) -> list[AxisUse]:
        if self.alignment() == Alignment.TF_HALF_PIXEL_FOR_NN:
            return super().data_axes()
        resized = [axis for axis, factor in enumerate(self.whole_factors()) if factor != 1]
        return kept_except(self.input_rank(), resized)

    def lower(self, b: Emitter) -> Register:
        x, operation, factors = self.floats(b), self._operation(), self.whole_factors()
        repeats = [factor for factor in factors if factor and factor <= _MOST_REPEATS]
        if _only_repeats(operation) and repeats == factors:
            for axis, count in enumerate(repeats):
                x = b.repeat(x, axis, count, each_entry=True) if count > 1 else x
            return x
        scales = self.scales()
        return b.apply(operation, x, np.array(scales, np.float32) if scales else self._sizes(b, x))

    def _operation(self) -> resampling.Resize:
        for name in ("antialias", "exclude_outside"):
            if self.attribute(name):
                raise self.declined(f"has {name}, which cannot be compiled")
        nearest, alignment = Interpolation.NEAREST, self.alignment()
        if _chosen(self, "mode", nearest, nearest, Interpolation.LINEAR) != nearest:
            if alignment == Alignment.TF_HALF_PIXEL_FOR_NN:  # it shifts even axes of scale 1
                raise self.declined("has tf_half_pixel_for_nn, which is compiled only for nearest")
            return resampling.Resize(Interpolation.LINEAR, alignment, Rounding.FLOOR)
        rounding = Rounding.CEIL_IF_SHRINKING
        if not self.is_old:
            allowed = Rounding.FLOOR, Rounding.CEIL, *_TO_NEAREST
            rounding = _chosen(self, "nearest_mode", Rounding.ROUND_PREFER_FLOOR, *allowed)
        return resampling.Resize(nearest, alignment, rounding)

    def _sizes(self, b: Emitter, x: Register) -> Register:
        """Return a known vector with the new size of every axis."""
        listed, axes, rank = b.known(self.input(3)), self.listed_axes(), self.input_rank()
        if axes == list(range(rank)):
            return listed
        places = [rank + axes.index(a) if a in axes else a for a in range(rank)]
        return b.gather(b.concat([b.shape(x), listed], 0), np.array(places, np.int64), 0)


def _only_repeats(resize: resampling.Resize) -> bool:
    """Return whether a whole factor makes that many copies of each entry."""
    if resize.interpolation != Interpolation.NEAREST:
        return False
    if resize.alignment == Alignment.ASYMMETRIC:
        return resize.rounding in _DOWN
    return resize.alignment in _HALF_PIXELS and resize.rounding in _TO_NEAREST


@describes("GridSample")
class GridSample(Op):
    keeps_rank = True
    keeps_type = True
    limits = "pictures of rank 4"

    def shape(self) -> Shape:
        pictures, grid = self.input_shape(), self.input_shape(1)
        if len(pictures) != len(grid) or len(grid) < 3:
            raise self.declined("is not valid")
        return pictures[:2] + grid[1:-1]

    def axes(self, index: int) -> list[AxisUse]:
        rank = len(self.shape())
        if index == 0:
            return kept_except(rank, range(2, rank))
        return [Kept(0), *map(Kept, range(2, rank)), MIXED]

    def lower(self, b: Emitter) -> Register:
        if len(self.shape()) != 4:
            raise self.declined("is compiled only for pictures of rank 4")
        prefix = "bi" if self.facts.opset < 20 else ""
        modes = {
            "nearest": Interpolation.NEAREST,
            f"{prefix}linear": Interpolation.LINEAR,
            f"{prefix}cubic": Interpolation.CUBIC,
        }
        mode = self.attribute("mode", f"{prefix}linear")
        if mode not in modes:
            raise self.declined(f"has the mode {mode!r}, which its opset lacks")
        outside = _chosen(self, "padding_mode", Outside.ZEROS)
        sample = resampling.GridSample(modes[mode], outside, bool(self.attribute("align_corners")))
        return b.apply(sample, self.floats(b), self.floats(b, 1))
