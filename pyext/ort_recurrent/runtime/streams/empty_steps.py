"""Decides whether a step with an empty input has no frames, and what it then returns.

Audio of shape [1, 0] has no frames, and must leave the state as it is. An empty list of hints
beside real audio is an ordinary step. A streamable model records its axes of time, which settles
this. For any other model, we guess from trial runs.

Such a step cannot just be run: ORT's own GRU aborts the process if it has no steps, and many
Reshapes fail. So the trials have one and two entries along the empty axes.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ort_recurrent.base.interrupts import ignoring, reraise_interrupt
from ort_recurrent.runtime.streams.model import Arrays, StreamModel, without_state
from ort_recurrent.runtime.streams.pairs import UnclearState
from ort_recurrent.runtime.streams.source import runs_our_kernels

StateSource = Callable[[Mapping[str, Any]], tuple[Arrays, dict[str, str]]]


def empty_axes(model: StreamModel, inputs: Mapping[str, Any]) -> frozenset[tuple[str, int]]:
    """Return the inputs' empty axes that may be time."""
    found: set[tuple[str, int]] = set()
    for name, value in inputs.items():
        found.update((name, axis) for axis, size in enumerate(np.shape(value)) if size == 0)
    return frozenset(found if model.time_axes is None else found & model.time_axes.items())


class EmptyStep:
    """A step with an empty input, and its trials with one and with two entries."""

    def __init__(
        self, model: StreamModel, inputs: Mapping[str, Any], state_for: StateSource
    ) -> None:
        self._model = model
        self._inputs = inputs
        self.has_trials = True
        try:
            self._state, self._pairs = state_for(self._filled(1))
            self._one = model.run_trial(self._filled(1) | self._state)
            self._two = model.run_trial(self._filled(2) | self._state)
        except UnclearState:
            raise
        except Exception as error:  # ORT's errors have no narrower base
            reraise_interrupt(error)
            self.has_trials = False  # the model takes certain sizes only

    def lacks_frames(self) -> bool:
        """Return whether it is the frames that are empty, and not just a side input."""
        if self._model.time_axes is not None:
            return True
        tensors = [value for value in self._inputs.values() if np.ndim(value)]
        if not any(np.size(value) for value in tensors):
            return True
        if not self.has_trials:
            return self._first_input_is_empty()
        if self._entries_are_steps():
            return True
        return self._first_input_is_empty() and bool(self._growing_outputs())

    def outputs(self) -> dict[str, Any]:
        """Return the outputs for no frames, without any that the model cannot compute."""
        if not self.has_trials:
            return {}
        results = {}
        if runs_our_kernels(self._model.session):
            with ignoring(Exception):
                results = self._model.run_trial({**self._inputs, **self._state})
        # A Loop of no steps forgets the sizes of its outputs' other axes.
        for name in self._growing_outputs():
            one, two = self._one[name], self._two[name]
            shape = np.where(np.equal(one.shape, two.shape), one.shape, 0)
            results[name] = np.zeros(shape, one.dtype)
        return without_state(results, self._pairs)

    def _filled(self, count: int) -> dict[str, Any]:
        """Return the inputs with ``count`` entries along each empty axis that may be time."""
        filled, axes = dict(self._inputs), empty_axes(self._model, self._inputs)
        for name, value in self._inputs.items():
            if not isinstance(value, np.ndarray):
                continue
            shape = [count if (name, axis) in axes else n for axis, n in enumerate(value.shape)]
            if shape != list(value.shape):
                # Zero is the safest index, but as a sample it may leave the state where it is.
                filled[name] = np.full(shape, 0.5 if value.dtype.kind == "f" else 0, value.dtype)
            elif value.dtype.kind == "i" and value.ndim == 1 and not value.any():
                filled[name] = np.full_like(value, count)  # these may be the rows' lengths
        return filled

    def _entries_are_steps(self) -> bool:
        """Return whether two entries take the state where two steps do, as only frames can."""
        once = self._state_in(self._one)
        together = self._state_in(self._two)
        if _are_close(once, together):
            return False
        with ignoring(Exception):
            twice = self._state_in(self._model.run_trial(self._filled(1) | once))
            return _are_close(twice, together)
        return False

    def _state_in(self, results: Mapping[str, Any]) -> Arrays:
        return {name: results[output] for name, output in self._pairs.items()}

    def _growing_outputs(self) -> list[str]:
        arrays = [name for name, value in self._one.items() if isinstance(value, np.ndarray)]
        return [name for name in arrays if self._one[name].shape != self._two[name].shape]

    def _first_input_is_empty(self) -> bool:
        """Return whether the first input is empty, passing over lengths and settings (rank < 2)."""
        values = [self._inputs[name] for name in self._model.ports if name in self._inputs]
        first = max(values, key=lambda value: min(np.ndim(value), 2))
        return np.size(first) == 0


def _are_close(first: Arrays, second: Arrays) -> bool:
    for name, value in first.items():
        if value.shape != second[name].shape:
            return False
        if value.dtype.kind in "biuf" and not np.allclose(value, second[name], 1e-3, 1e-5):
            return False
    return True
