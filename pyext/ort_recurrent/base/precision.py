"""The weight types, and the conversion of a matrix of weights to a smaller one."""

from collections.abc import Collection
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

WeightType = Literal["float32", "float16", "bfloat16", "int16", "int8"]
WEIGHT_TYPES: tuple[WeightType, ...] = get_args(WeightType)
# These hold quantised values (levels), and have a scale for each output.
INTEGER_TYPES = ("int16", "int8")

# The levels that an output's largest weight may be mapped to.
_TOP_LEVELS = (127, 127.5, 128, 126.5, 126)
# No sum of int16 products overflows if each block of an output's levels has a Euclidean length of
# 65,535 at most. Rounding adds less than the margin.
_INT16_BLOCK = 512
_INT16_LENGTH = 65535 - 16


class PrecisionError(ValueError):
    """The weights cannot be stored as the caller asked."""


def check_weight_type(weights: object) -> None:
    """Raise ValueError unless ``weights`` is None or names a weight type."""
    if weights is not None and weights not in WEIGHT_TYPES:
        raise ValueError(f"weights must be one of {', '.join(WEIGHT_TYPES)}, but is {weights!r}")


def kept_names(keep_float: Collection[str]) -> tuple[str, ...]:
    """Return ``keep_float`` as a sorted tuple. A string alone is one name."""
    return (keep_float,) if isinstance(keep_float, str) else tuple(sorted(keep_float))


def shrink(
    matrix: NDArray[Any], weights: WeightType, name: str
) -> tuple[NDArray[Any], NDArray[np.float32] | None]:
    """Return ``matrix``, of shape [..., outputs, inputs], as ``weights``, with any scales.

    Raises PrecisionError, with ``name``, if a value does not fit.
    """
    values = matrix.astype(np.float32, copy=False)
    if weights == "float32":
        return values, None
    if weights in INTEGER_TYPES:
        if not np.isfinite(values).all():
            raise PrecisionError(f"{name} holds a NaN or an infinity, which {weights} cannot")
        return _to_int8(values, name) if weights == "int8" else _to_int16(values)
    import ml_dtypes  # slow to import, and a start from the cache does not need it

    with np.errstate(over="ignore"):
        small = values.astype(getattr(ml_dtypes, weights, weights))
    overflow = np.isfinite(values) & ~np.isfinite(small)
    if overflow.any():
        raise PrecisionError(
            f"{name} holds {values[overflow][0]:g}, which is outside {weights}'s range"
        )
    return small, None


def _to_int16(values: NDArray[np.float32]) -> tuple[NDArray[np.int16], NDArray[np.float32]]:
    scales = np.abs(values).max(axis=-1, initial=0) / np.float32(32767)
    for start in range(0, values.shape[-1], _INT16_BLOCK):
        squares = np.square(values[..., start : start + _INT16_BLOCK], dtype=np.float64).sum(-1)
        scales = np.maximum(scales, (np.sqrt(squares) / _INT16_LENGTH).astype(np.float32))
    # A subnormal scale would be too coarse to keep the bound.
    scales = np.maximum(scales, np.finfo(np.float32).tiny)
    return np.rint(values / scales[..., np.newaxis]).astype(np.int16), scales


def _to_int8(
    values: NDArray[np.float32], name: str
) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    from ort_recurrent._core import MAX_INT8_DEPTH  # a start from the cache does not need it

    if values.shape[-1] > MAX_INT8_DEPTH:
        raise PrecisionError(f"{name} has {values.shape[-1]} inputs; int8 allows {MAX_INT8_DEPTH}")
    peaks = np.abs(values).max(axis=-1, initial=0, keepdims=True)

    def levels_for(scales: NDArray[np.float32]) -> NDArray[np.float32]:
        return np.rint(values / np.where(scales > 0, scales, np.float32(1))).clip(-127, 127)

    # Slightly different scales round differently; each output takes the one that errs least.
    candidates = np.stack([peaks / np.float32(top) for top in _TOP_LEVELS])
    errors = [
        np.square(levels_for(s) * s - values, dtype=np.float64).sum(-1, keepdims=True)
        for s in candidates
    ]
    scales = np.take_along_axis(candidates, np.argmin(errors, axis=0)[np.newaxis], 0)[0]
    return levels_for(scales).astype(np.int8), scales[..., 0]
