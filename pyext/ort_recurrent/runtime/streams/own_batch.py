"""Steps a pool's callers in one run of its session, as the entries of the model's own batch."""

import math
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np

from ort_recurrent._core import BoundRun
from ort_recurrent.runtime.streams.bound import aligned_buffer, bind, bound_call, run_of
from ort_recurrent.runtime.streams.model import Arrays, StreamModel
from ort_recurrent.runtime.streams.repeated import Rows


class OwnBatch:
    """Joins the callers' tensors along the axes that were proved to be a batch, and splits them.

    ``inputs`` and ``outputs`` are those axes. Any other tensor is the same for all callers.
    """

    def __init__(
        self, model: StreamModel, inputs: Mapping[str, int], outputs: Mapping[str, int]
    ) -> None:
        self._model, self._inputs, self._outputs = model, inputs, outputs
        self._scratch: dict[tuple[str, int], Any] = {}  # shared by the bindings of all counts

    def fits(self, row: Arrays) -> bool:
        """Return whether one caller's inputs agree on their batch, and so do not broadcast."""
        if any(name not in row or row[name].ndim <= axis for name, axis in self._inputs.items()):
            return False
        return len({row[name].shape[axis] for name, axis in self._inputs.items()}) == 1

    def try_run(self, rows: Rows, states: Arrays, count: int) -> Arrays | None:
        """Return every output with a row for each caller, or None if the run fails."""
        return self.try_joined(rows.arrays | states, {*rows.varying, *states}, count)

    def try_joined(self, inputs: Arrays, varying: Collection[str], count: int) -> Arrays | None:
        """Do as `try_run` does, on inputs of which ``varying`` have a row for each caller."""
        feeds = dict(inputs)
        for name, axis in self._inputs.items():
            spread = _beside_batch(feeds[name], axis, None if name in varying else count)
            feeds[name] = spread.reshape(_merged(spread.shape, axis))
        if (results := self._model.try_run(feeds)) is None:
            return None
        for name, value in results.items():
            if name in self._outputs:
                shape, at = value.shape, self._outputs[name]
                value = value.reshape(*shape[:at], count, shape[at] // count, *shape[at + 1 :])
                results[name] = np.ascontiguousarray(
                    value.transpose(at, *range(at), *range(at + 1, value.ndim))
                )
            else:
                results[name] = np.repeat(np.asarray(value)[None], count, 0)
        return results

    def bind_rows(self, varying: Arrays, shared: Arrays, outputs: Arrays) -> BoundRun:
        """Return a run on these buffers. One whose batch comes first is bound without a copy."""
        count = len(next(iter(outputs.values())))
        before: list[tuple[Any, Any]] = []  # each is the array to write, then the one to read
        after: list[tuple[Any, Any]] = []
        feeds, results = varying | shared, {}
        for name, axis in self._inputs.items():
            spread = _beside_batch(feeds[name], axis, None if name in varying else count)
            joined = spread if spread.flags.c_contiguous else self._scratch_like(name, spread)
            before += [] if joined is spread else [(joined, spread)]
            feeds[name] = joined.reshape(_merged(joined.shape, axis))
        for name, rows in outputs.items():
            if name not in self._outputs:
                results[name] = self._scratch_like(name, rows[0, ...])
                after.append((rows, results[name]))
                continue
            spread = _beside_batch(rows, self._outputs[name], None)
            joined = spread if spread.flags.c_contiguous else self._scratch_like(name, spread)
            after += [] if joined is spread else [(spread, joined)]
            results[name] = joined.reshape(_merged(joined.shape, self._outputs[name]))
        if not before and not after:
            return bind(self._model.session, feeds, results)
        call = bound_call(self._model.session, feeds, results)
        return run_of(partial(_run_between_copies, before, call, after))

    def _scratch_like(self, name: str, array: Any) -> Any:
        key = name, 1 << (array.size - 1).bit_length()
        if key not in self._scratch:
            self._scratch[key] = aligned_buffer(key[1:], array.dtype)
        return self._scratch[key][: array.size].reshape(array.shape)


def _run_between_copies(
    before: list[tuple[Any, Any]], call: Any, after: list[tuple[Any, Any]]
) -> None:
    for target, source in before:
        target[...] = source
    call()
    for target, source in after:
        target[...] = source


def _beside_batch(array: Any, axis: int, copies: int | None) -> Any:
    """Return a view with the callers just before the batch. A shared array gets ``copies``."""
    rows = array if copies is None else np.broadcast_to(array, (copies, *array.shape))
    return rows.transpose(*range(1, axis + 1), 0, *range(axis + 1, rows.ndim))  # `moveaxis` is slow


def _merged(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return (*shape[:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :])
