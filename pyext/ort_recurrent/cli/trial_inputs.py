"""Inputs to try a model on, from a file or generated, and comparing what comes out."""

import contextlib
import re
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from ort_recurrent.stream_setup import Arrays, dtype_of

HINT = "supply inputs with --inputs FILE.npz, or size the free axes with --dim NAME=SIZE"

_USUALLY_ONE = re.compile(r"batch|channel|^[nb]$", re.IGNORECASE)
_MAX_GENERATED_ELEMENTS = 1 << 27


def _read(path: Path, ports: Mapping[str, ort.NodeArg]) -> Arrays:
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError(f"{str(path)!r} is not an .npz file, or is truncated")
    given = {}
    with np.load(path) as arrays:
        for name in arrays:
            holds = f"{str(path)!r} holds {name!r}"
            if name not in ports:
                raise ValueError(f"{holds}, but the model's inputs are {list(ports)}")
            try:
                array = np.asarray(arrays[name])
                given[name] = array.astype(dtype_of(ports[name]), order="C", casting="same_kind")
            except (TypeError, ValueError, zipfile.BadZipFile) as error:
                raise ValueError(f"{holds}, which is no {ports[name].type}: {error}") from None
    return given


def _names(port: ort.NodeArg, axis: int) -> list[str]:
    return [
        f"{port.name}:{axis}",
        *([port.shape[axis]] if isinstance(port.shape[axis], str) else []),
    ]


def _generate(
    port: ort.NodeArg, dims: Mapping[str, int], free: Callable[[int, str], int], seed: int
) -> Any:
    shape = [
        dim
        if isinstance(dim, int)
        else next((dims[n] for n in _names(port, axis) if n in dims), free(axis, dim or ""))
        for axis, dim in enumerate(port.shape)
    ]
    if np.prod(shape, dtype=float) > _MAX_GENERATED_ELEMENTS:
        raise ValueError(f"input {port.name!r}, of shape {shape}, is too large to generate")
    dtype, rng = dtype_of(port), np.random.default_rng(seed)
    if dtype.kind in "iu":
        return np.ones(shape, dtype)  # valid as an index and as a length
    return np.asarray(
        {"f": rng.normal(0, 0.5, shape), "b": rng.random(shape) < 0.8}.get(
            dtype.kind, np.full(shape, "a")
        ),
        dtype,
    )


def _attempts(
    session: ort.InferenceSession, given: Arrays, dims: Mapping[str, int]
) -> Iterator[Arrays]:
    # Free axes are usually batch and time, in either order; a waveform must be long.
    for free in (
        lambda axis, name: 1 if _USUALLY_ONE.search(name) else 16,
        lambda axis, name: 1 if _USUALLY_ONE.search(name) else 16000,
        lambda axis, name: 1,
    ):
        missing = [port for port in session.get_inputs() if port.name not in given]
        yield given | {
            port.name: _generate(port, dims, free, seed) for seed, port in enumerate(missing)
        }


def _with_full_lengths(
    session: ort.InferenceSession, feeds: Arrays, outputs: list[Any], given: Collection[str]
) -> tuple[Arrays, list[Any]]:
    """A generated length of 1 would try one step only. So each integer that could be a length takes
    the largest size of another input's axis that the model accepts."""
    sizes = {size for value in feeds.values() if value.ndim > 1 for size in value.shape} - {0, 1}
    for name, value in feeds.items():
        if (
            name in given
            or value.dtype.kind not in "iu"
            or value.size > max(value.shape[:1] or [1])
        ):
            continue
        for size in sorted(sizes, reverse=True):
            with contextlib.suppress(Exception):
                longer = feeds | {name: np.full_like(value, size)}
                feeds, outputs = longer, session.run(None, longer)
                break
    return feeds, outputs


def working_inputs(
    session: ort.InferenceSession, path: Path | None, dims: Sequence[tuple[str, int]]
) -> tuple[Arrays, list[Any]]:
    """Return inputs that the session runs on, and its outputs."""
    ports = {
        port.name: port for port in (*session.get_inputs(), *session.get_overridable_initializers())
    }
    given = _read(path, ports) if path else {}
    free = [
        name
        for port in ports.values()
        for axis, dim in enumerate(port.shape)
        if not isinstance(dim, int)
        for name in _names(port, axis)
    ]
    for name, _ in dims:
        if name not in free:
            raise ValueError(f"--dim names {name!r}, but the free axes are {sorted(set(free))}")
    sizes = {
        dim: size
        for k, v in given.items()
        for dim, size in zip(ports[k].shape, v.shape, strict=False)
        if isinstance(dim, str)
    }
    failures = []
    try:
        for feeds in _attempts(session, given, sizes | dict(dims)):
            try:
                outputs = session.run(None, feeds)
            except Exception as error:
                failures.append(error)
            else:
                return _with_full_lengths(session, feeds, outputs, given)
    except ValueError as error:
        failures.append(error)
    raise ValueError(f"could not run the model to check it; {HINT}. The cause: {failures[0]}")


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
