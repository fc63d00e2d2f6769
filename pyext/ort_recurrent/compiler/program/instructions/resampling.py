"""Operations that read between the entries of a tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import numpy as np

from ort_recurrent.compiler.graph.fact import Shape
from ort_recurrent.compiler.graph.symbols import Int, new_size
from ort_recurrent.compiler.program.registers import Operands, Operation, shape_of

# The executor refuses a larger size, so the cap only keeps float32 finite.
_LARGEST_SIZE = 2.0**62
_LARGEST_FACTOR = 1 << 24


class Interpolation(IntEnum):
    NEAREST = 0
    LINEAR = 1
    CUBIC = 2


class Outside(IntEnum):
    """What lies beyond a picture's edges."""

    ZEROS = 0
    BORDER = 1
    REFLECTION = 2


class Alignment(IntEnum):
    """Where the entries of a result lie in the input, by ONNX's names."""

    ASYMMETRIC = 0
    HALF_PIXEL = 1
    HALF_PIXEL_SYMMETRIC = 2
    PYTORCH_HALF_PIXEL = 3
    ALIGN_CORNERS = 4
    TF_HALF_PIXEL_FOR_NN = 5


class Rounding(IntEnum):
    FLOOR = 0
    CEIL = 1
    ROUND_PREFER_FLOOR = 2
    ROUND_PREFER_CEIL = 3
    CEIL_IF_SHRINKING = 4  # and else floor, as before opset 11


def scaled_size(size: Int, scale: float) -> Int:
    """Return the size that a finite scale above 0 gives an axis, which ORT works out in float32."""
    if scale == 1:
        return size
    if isinstance(size, int):
        return int(np.float32(min(float(np.float32(size)) * scale, _LARGEST_SIZE)))
    times, over = scale.as_integer_ratio()
    # With any other scale, the product may round up to a whole number.
    is_exact = 1 in (times, over) and times * over <= _LARGEST_FACTOR
    return size * times // over if is_exact else new_size()


@dataclass(frozen=True)
class GridSample(Operation):
    """Reads pictures [N, C, H, W] at the places that a grid [N, rows, columns, 2] lists."""

    interpolation: Interpolation
    outside: Outside
    aligns_corners: bool

    @classmethod
    def decode(cls, name: str, integers: Sequence[int], alpha: float, beta: float) -> Self:
        interpolation, outside, aligns_corners = integers
        return cls(Interpolation(interpolation), Outside(outside), bool(aligns_corners))

    def result_shape(self, operands: Operands) -> Shape:
        (batch, channels, _, _), (_, rows, columns, _) = map(shape_of, operands)
        return batch, channels, rows, columns


@dataclass(frozen=True)
class Resize(Operation):
    """Resizes x by a known vector, which has a float scale or an integer size for each axis."""

    interpolation: Interpolation
    alignment: Alignment
    rounding: Rounding

    @classmethod
    def decode(cls, name: str, integers: Sequence[int], alpha: float, beta: float) -> Self:
        interpolation, alignment, rounding = integers
        return cls(Interpolation(interpolation), Alignment(alignment), Rounding(rounding))

    def result_shape(self, operands: Operands) -> Shape:
        x, target = operands
        if target is None or target.constant is None:
            return tuple(new_size() for _ in shape_of(x))
        if target.constant.shape != (len(shape_of(x)),):
            raise ValueError("it needs a scale or a size for each axis")
        listed = target.constant.tolist()
        if target.float_constant is None:
            return tuple(map(int, listed))
        if not all(0 < scale < math.inf for scale in listed):
            raise ValueError("a scale must be finite, and above 0")
        return tuple(map(scaled_size, shape_of(x), listed))
