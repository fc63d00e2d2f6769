"""The fast paths of a pool whose callers cannot share a run."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import onnxruntime as ort

from ort_recurrent._core import BoundRun
from ort_recurrent.runtime.streams.bound import bound_call, run_of
from ort_recurrent.runtime.streams.direct import DirectStep
from ort_recurrent.runtime.streams.model import Arrays
from ort_recurrent.runtime.streams.repeated import Rows, stack_of


class EachRowBound:
    """Binds the session to each row of a set of buffers, once for all counts of callers."""

    def __init__(self, session: ort.InferenceSession) -> None:
        self._session = session
        self._calls: dict[tuple[int, ...], list[Callable[[], None]]] = {}  # by the addresses

    def bind_rows(self, varying: Arrays, shared: Arrays, outputs: Arrays) -> BoundRun:
        """Return a run of each row in turn."""
        count = len(next(iter(outputs.values())))
        calls = self._calls.setdefault(tuple(rows.ctypes.data for rows in outputs.values()), [])
        for index in range(len(calls), count):
            given, results = ({n: a[index, ...] for n, a in e.items()} for e in (varying, outputs))
            calls.append(bound_call(self._session, given | shared, results))
        return run_of(calls[0] if count == 1 else partial(_call_each, calls[:count]))


def _call_each(calls: list[Callable[[], None]]) -> None:
    for call in calls:
        call()


class DirectRows:
    """Steps each caller on its own arrays, for states that are large or inputs whose shapes vary.

    It takes inputs of the ranks of ``rows``. After ``patience`` repeats of the shapes, it hands
    one step back, to be bound; if that is None, never. None of that holds while the first caller's
    caches may stay in place.
    """

    def __init__(
        self, step: DirectStep, rows: Rows, patience: int | None, most_callers: float
    ) -> None:
        self._step, self._varying, self._most_callers = step, rows.varying, most_callers
        self._ranks = {name: array.ndim for name, array in rows.arrays.items()}
        self._patience, self._repeats = patience, 0
        self._shapes: list[tuple[int, ...]] | None = None

    def try_step(self, states: list[Any], inputs: Mapping[str, Any]) -> Arrays | None:
        """Step the callers, giving each list of states new arrays, and return the outputs.

        Return None, with the lists unchanged, if the step needs the checks of a plain one. See
        `DirectStep.run` for what their arrays then need.
        """
        step, count = self._step, len(states)
        if (shapes := step.shapes_of(inputs)) is None or not all(states):
            return None
        if not count or not (step.caches.may_lend(states[0]) or self._is_patient(count, shapes)):
            return None
        for name, rank in self._ranks.items():
            if inputs[name].ndim != rank or (name in self._varying and len(inputs[name]) != count):
                return None
        # Plain loops, since each comprehension or `zip` costs a tenth of a small model's step.
        feeds, all_results = {**inputs}, []
        for row, state in enumerate(states):
            for name in self._varying:
                feeds[name] = inputs[name][row, ...]
            for index, name in enumerate(step.states):
                feeds[name] = state[index]
            if (results := step.run(feeds)) is None:
                return None
            all_results.append(results)
        outputs, first = {}, len(step.states)
        for index, name in enumerate(step.outputs, first):
            if count == 1 and type(only := all_results[0][index]) is np.ndarray:
                outputs[name] = only[None]
            else:
                outputs[name] = stack_of(name, [each[index] for each in all_results], step.is_late)
        for row, state in enumerate(states):
            state[:] = all_results[row][:first]
        return outputs

    def _is_patient(self, count: int, shapes: list[tuple[int, ...]]) -> bool:
        if count > self._most_callers:
            return False
        self._repeats = self._repeats + 1 if shapes == self._shapes else 0
        self._shapes = shapes
        if self._repeats != self._patience:
            return True
        self._repeats = 0
        return False
