"""Many callers of one per-frame model, stepped together."""

import contextlib
import itertools
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import onnxruntime as ort
from numpy.typing import ArrayLike

from ort_recurrent.runtime.bound_rows import BoundRows
from ort_recurrent.runtime.bound_step import BoundStep
from ort_recurrent.runtime.repeated import RepeatedSteps, Rows, emptied, stacked
from ort_recurrent.runtime.stream_model import Arrays, StreamModel, copies_of
from ort_recurrent.runtime.stream_setup import first_state, given_pairs, state_names
from ort_recurrent.runtime.timed_steps import checked_frame_count

# A caller's state: by name until its first step, and then a list in the order of the pool's pairs.
_State = Arrays | list[Any]

# A server may have callers of a few kinds, such as at two sample rates.
_MAX_BOUND_FORMS = 4


class StreamPool:
    """Keeps a state for each caller, and steps any of them in one call. Threads may share a pool.

    ``state`` and ``initial`` are as for `Stream`.
    """

    def __init__(
        self,
        session: ort.InferenceSession,
        state: Mapping[str, str] | None = None,
        *,
        initial: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        self._model = StreamModel(session)
        self._repeated = RepeatedSteps(session, "callers")
        self._initial = self._model.checked_state(initial or {})
        # The output that feeds each state input. It is complete once a step has succeeded.
        self._pairs = None if state is None else given_pairs(self._model, state)
        self._start: Arrays | None = None  # a new caller's state, which the first step sizes
        self._states: dict[int, _State] = {}
        self._numbers = itertools.count()  # none is used twice
        self._bound: list[BoundRows] = []  # the newest first
        self._lock = threading.Lock()

    def open(self, state: Mapping[str, ArrayLike] | None = None) -> int:
        """Add a caller, who starts from ``state`` or else afresh, and return its number."""
        given = self._model.checked_state(state or {})
        with self._lock:
            started = self._started(given, "a new caller")
            caller = next(self._numbers)
            self._states[caller] = started
        return caller

    def close(self, caller: int) -> None:
        with self._lock:
            self._check_callers([caller])
            del self._states[caller]

    def reset(self, callers: int | Iterable[int]) -> None:
        """Return the callers to the initial state."""
        chosen = list(callers) if isinstance(callers, Iterable) else [callers]
        with self._lock:
            self._check_callers(chosen)
            for caller in chosen:
                self._states[caller] = self._started({}, f"caller {caller}")

    def state(self, caller: int) -> Arrays:
        """Return a copy of a caller's state, by input name, which `open` or a `Stream` takes."""
        with self._lock:
            self._check_callers([caller])
            return copies_of(self._by_name(self._states[caller]))

    def step(self, callers: Sequence[int], inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Run one frame for each of the callers, and return the outputs that are not state.

        An input with one more axis than the model declares has a row for each caller, as every
        output has. If the step fails, no state changes.
        """
        with self._lock:
            try:
                states = [self._states[caller] for caller in callers]
            except (KeyError, TypeError):
                self._check_callers(callers)
                raise
            if len(states) > 1 and len(set(callers)) < len(states):
                self._check_callers(callers)
            for bound in self._bound:
                outputs = bound.try_step(states, inputs)
                if outputs is not None:
                    return outputs
            return self._plain_step(callers, inputs)

    def __len__(self) -> int:
        return len(self._states)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a StreamPool cannot be pickled or copied; a caller's .state() can be")

    def _check_callers(self, callers: Iterable[Any]) -> None:
        seen = set()
        for caller in callers:
            if not isinstance(caller, int | np.integer) or caller not in self._states:
                raise UnknownCaller(f"caller {caller} is not open in this pool")
            if caller in seen:
                raise ValueError(f"caller {caller} is named twice")
            seen.add(caller)

    def _by_name(self, state: _State) -> Arrays:
        if isinstance(state, list):
            return dict(zip(self._start or {}, state, strict=True))
        return self._initial | state

    def _started(self, given: Arrays, who: str) -> _State:
        return given if self._start is None else _filled(self._start, given, who)

    def _plain_step(self, callers: Sequence[int], inputs: Mapping[str, Any]) -> dict[str, Any]:
        rows = Rows(self._model, self._model.checked_inputs(inputs, self._pairs or {}), "callers")
        rows.check_count(len(callers), "callers")
        first = rows.row(0) if len(callers) else rows.blank_row()
        checked_frame_count(self._model, first)
        start, pairs = self._start_for(callers, first)
        if len(callers) == 0:
            results = self._model.run(first | start)
            return emptied({n: v for n, v in results.items() if n not in pairs.values()})

        named = [self._by_name(self._states[caller]) for caller in callers]
        states = [
            dict(zip(start, _filled(start, state, f"caller {caller}"), strict=True))
            for caller, state in zip(callers, named, strict=True)
        ]
        results = self._run(rows, states, pairs)
        for name, output in pairs.items():
            if results[output].shape[1:] != start[name].shape:
                raise ValueError(
                    f"the state {name!r} has shape {start[name].shape}, but this step makes it "
                    f"{results[output].shape[1:]}"
                )

        self._start, self._pairs = start, pairs
        for row, caller in enumerate(callers):
            self._states[caller] = [
                np.array(results[pairs[name]][row], value.dtype, order="C")
                for name, value in start.items()
            ]
        for caller, state in self._states.items():
            if not isinstance(state, list):
                # A state that does not fit gets its error when its caller steps.
                with contextlib.suppress(ValueError):
                    self._states[caller] = _filled(start, state, "")
        return {name: value for name, value in results.items() if name not in pairs.values()}

    def _start_for(self, callers: Sequence[int], row: Arrays) -> tuple[Arrays, dict[str, str]]:
        """Return a new caller's state, and the pairs in the same order."""
        if self._start is not None and self._pairs is not None:
            state_names(self._model, row, {}, self._pairs)  # refuses a step that lacks an input
            return self._start, self._pairs
        # A state that a caller brought has the sizes that the inputs may not show.
        brought: Arrays = {}
        for caller in callers:
            brought |= self._by_name(self._states[caller])
        given = {name: np.zeros_like(value) for name, value in brought.items()} | self._initial
        names = state_names(self._model, row, given, self._pairs)
        start, pairs = first_state(self._model, names, row, given, self._pairs or {})
        return start, {name: pairs[name] for name in start}

    def _run(self, rows: Rows, states: list[Arrays], pairs: Mapping[str, str]) -> Arrays:
        """Return every output, with a row for each caller."""
        varying = [*rows.varying, *pairs]
        together = self._repeated.model(varying, {}) if varying else None
        results = together.try_run(rows.arrays | stacked(states)) if together else None
        if together is None or results is None:
            # If they failed together, this gives ORT's usual error.
            return stacked([self._model.run(rows.row(i) | s) for i, s in enumerate(states)])
        if BoundStep.can_hold(together, [*rows.arrays.values(), *results.values()]):
            bound = BoundRows(together.session, rows, results, pairs)
            others = [each for each in self._bound if each.form != bound.form]
            self._bound = [bound, *others][:_MAX_BOUND_FORMS]
        return results


class UnknownCaller(KeyError, ValueError):
    """A number that no open caller has."""

    def __str__(self) -> str:
        return str(self.args[0])


def _filled(start: Arrays, given: Arrays, who: str) -> list[Any]:
    """Return new arrays in the order of ``start``, which stands in for what is not given."""
    for name, value in given.items():
        if name not in start:
            raise ValueError(f"{who} has a state {name!r}, but the pool's states are {list(start)}")
        if value.shape != start[name].shape:
            raise ValueError(
                f"the state {name!r} of {who} has shape {value.shape}, but the pool's has "
                f"{start[name].shape}"
            )
    return [given.get(name, value).copy() for name, value in start.items()]
