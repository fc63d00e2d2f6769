"""What GridSample and Resize mean, for the reference interpreter. Only places are float32."""

import itertools

import numpy as np

from ort_recurrent.compiler.program.instructions.resampling import Interpolation, Outside


def _cubic(distance):
    near = 1.25 * distance**3 - 2.25 * distance**2 + 1
    return np.where(distance <= 1, near, -0.75 * (distance - 1) * (distance - 2) ** 2)


def _grid_taps(op, coordinates, size):
    """Yield the indices and weights along one axis, and whether each tap counts."""
    shifted, low = np.float32(coordinates) + 1, 0 if op.aligns_corners else -0.5
    places = shifted / 2 * (size - 1) if op.aligns_corners else (shifted * size - 1) / 2
    places = np.where(abs(places) <= 2.0**62, places, low).astype(np.float64)
    below = np.floor(places)
    taps = {
        Interpolation.NEAREST: [(np.rint(places), np.ones_like(places))],
        Interpolation.LINEAR: [(below + i, 1 - abs(below + i - places)) for i in (0, 1)],
        Interpolation.CUBIC: [(below + i, _cubic(abs(below + i - places))) for i in range(-1, 3)],
    }
    for entries, weights in taps[op.interpolation]:
        span = size - 1 - 2 * low
        if op.outside == Outside.REFLECTION and span:
            entries = low + span - abs((entries - low) % (2 * span) - span)
        indices = entries.clip(0, size - 1).astype(np.int64)
        yield indices, weights, (indices == entries) | (op.outside != Outside.ZEROS)


def grid_sample(op, x, grid):
    batch, total = np.arange(len(x)).reshape(-1, 1, 1), 0
    downs, acrosses = (_grid_taps(op, grid[..., 3 - axis], x.shape[axis]) for axis in (2, 3))
    for (row, down, has_row), (column, across, has_column) in itertools.product(downs, acrosses):
        values = np.where((has_row & has_column)[..., None], x[batch, :, row, column], 0)
        total = total + values * (down * across)[..., None]
    return total.transpose(0, 3, 1, 2)


def _places(op, old, new, scale):
    entries = np.arange(new, dtype=np.float32)
    centred = (entries + 0.5) / scale - 0.5
    return {
        "ASYMMETRIC": entries / scale,
        "HALF_PIXEL": centred,
        "HALF_PIXEL_SYMMETRIC": centred + old / 2 * (1 - new / (scale * old)),
        "PYTORCH_HALF_PIXEL": centred * (new > 1),
        "ALIGN_CORNERS": entries * (old - 1) / max(new - 1, 1),
        "TF_HALF_PIXEL_FOR_NN": (entries + 0.5) / scale,
    }[op.alignment.name].astype(np.float64)


def _resize_axis(op, x, axis, new, scale):
    last = x.shape[axis] - 1
    places = _places(op, last + 1, new, scale).clip(0, last)
    if op.interpolation == Interpolation.NEAREST:
        nearest = {
            "FLOOR": np.floor(places),
            "CEIL": np.ceil(places),
            "ROUND_PREFER_FLOOR": np.ceil(places - 0.5 - 1e-6),
            "ROUND_PREFER_CEIL": np.floor(places + 0.5 + 1e-6),
            "CEIL_IF_SHRINKING": np.ceil(places) if scale < 1 else np.floor(places),
        }[op.rounding.name]
        return x.take(nearest.astype(np.int64), axis)
    below = places.astype(np.int64)
    share = np.where(below == last, 0.5, places - below).reshape(-1, *[1] * (x.ndim - axis - 1))
    return x.take(below, axis) * (1 - share) + x.take(np.minimum(below + 1, last), axis) * share


def resize(op, x, target):
    sizes = np.float32(x.shape)
    has_sizes = target.dtype == np.int64
    scales = np.float32(target) / sizes if has_sizes else np.float32(target)
    shape = tuple((target if has_sizes else (scales * sizes).astype(np.int64)).tolist())
    if shape == x.shape or 0 in shape:
        return np.resize(x, shape)
    for axis in np.flatnonzero(scales != 1):
        x = _resize_axis(op, x, axis, shape[axis], scales[axis])
    return x
