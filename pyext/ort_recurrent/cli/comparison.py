"""Comparing the outputs of two runs."""

from typing import Any

import numpy as np


def has_values(outputs: Any) -> bool:
    """Return whether there is anything to compare: empty and NaN outputs agree with too much."""
    if isinstance(outputs, dict | list):
        return any(map(has_values, outputs.values() if isinstance(outputs, dict) else outputs))
    array = np.asarray(outputs)
    return bool(np.isfinite(array).any() if array.dtype.kind == "f" else array.size)


def largest_error(actual: Any, expected: Any) -> float:
    """Return the largest difference, relative to its output's largest value if that is above 1.

    It is infinite if shapes or NaNs differ. For labels, it is the share that differ.
    """
    if isinstance(expected, dict):
        actual, expected = [actual.get(key) for key in expected], list(expected.values())
    if isinstance(expected, list):
        pairs = zip(actual, expected, strict=False)
        return (
            max((largest_error(a, e) for a, e in pairs), default=0.0)
            if len(actual) == len(expected)
            else np.inf
        )
    a, e = np.asarray(actual), np.asarray(expected)
    if a.shape != e.shape:
        return np.inf
    if e.dtype.kind != "f":
        return float(np.mean(a != e)) if e.size else 0.0
    finite = np.isfinite(e)
    if (
        not np.array_equal(a[~finite], e[~finite], equal_nan=True)
        or not np.isfinite(a[finite]).all()
    ):
        return np.inf
    a, e = a[finite].astype(np.float64), e[finite].astype(np.float64)
    return float(np.abs(a - e).max(initial=0) / np.abs(e).max(initial=1))
