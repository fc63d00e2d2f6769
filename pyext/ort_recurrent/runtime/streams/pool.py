"""`StreamPool`, which keeps a state for each of many callers, and steps them in one call."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np
import onnxruntime as ort
from numpy.typing import ArrayLike

from ort_recurrent._core import RowStepper, take_back
from ort_recurrent.base.interrupts import ignoring, reraise_interrupt
from ort_recurrent.base.pool_costs import MOST_BOUND_BYTES, WEIGHTS_FOR_A_POOLS_LENT_BYTE
from ort_recurrent.runtime.locks import process_lock
from ort_recurrent.runtime.streams import timed_steps
from ort_recurrent.runtime.streams.bound import BindRows, BoundRows, BoundStep
from ort_recurrent.runtime.streams.core import StreamCore, next_state, shapes_of, state_names
from ort_recurrent.runtime.streams.direct import DirectStep
from ort_recurrent.runtime.streams.model import Arrays, copies_of, without_state
from ort_recurrent.runtime.streams.one_by_one import DirectRows, EachRowBound
from ort_recurrent.runtime.streams.repeated import Rows, emptied, stacked
from ort_recurrent.runtime.streams.together import Together, Ways

Result = TypeVar("Result")

# A server may have callers of a few kinds, such as at two sample rates.
_MAX_BOUND_FORMS = 4
# Once there are that many, another kind may have to wait for this many equal steps to be bound.
_PATIENCE = 32


class _State(list[Any]):
    """A caller's arrays, in the order of the pool's pairs. It is empty until their sizes are known.

    A step changes it in place, so a caller that is closed or reset meanwhile stays so.
    """

    __slots__ = ("given", "last_inputs")

    def __init__(self, given: Arrays, arrays: Iterable[Any] = ()) -> None:
        super().__init__(arrays)
        self.given = {} if self else given  # what the caller brought
        self.last_inputs: Arrays = {}  # only if a flush needs more of them than their sizes


class _Rollback:
    """Undoes a plain step, as a `RowStepper` does its own."""

    def __init__(self, states: list[_State]) -> None:
        self._before = [(state, list(state), state.last_inputs) for state in states]

    def undo(self) -> None:
        """Give the states back the arrays that they had before the step."""
        for state, arrays, last_inputs in self._before:
            state[:], state.last_inputs = arrays, last_inputs
            take_back(arrays)


class StreamPool(StreamCore):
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
        super().__init__(session, state, initial, "callers", WEIGHTS_FOR_A_POOLS_LENT_BYTE)
        self._start: Arrays | None = None  # a new caller's state, which the first step sizes
        self._changing: set[str] = set()  # the states that a step has been seen to reshape
        self._states: dict[int, _State] = {}
        self._numbers = itertools.count()  # none is used twice
        self._bound: list[BoundRows] = []  # the newest first
        self._last_shapes: dict[str, tuple[int, ...]] = {}  # of a caller in the last plain step
        self._last_frames: Arrays = {}  # likewise, if a flush needs only their sizes
        self._ways = Ways(self._model, self._repeated)
        self._direct: DirectRows | None = None  # for callers that are best run one at a time
        # A finalizer or a signal handler may call the pool on the thread that holds the lock.
        self._lock = process_lock(when_freed=self._forget_steps)
        self._stepping: list[_State] | None = None  # the states in the steps that are under way
        self._newest_step: list[_State] | None = None  # the one that the buffers can undo

    def open(self, state: Mapping[str, ArrayLike] | None = None) -> int:
        """Add a caller, who starts from ``state`` or else afresh, and return its number."""
        given = self._model.checked_state(state or {})
        with self._lock:
            started = self._started(given, "a new caller")
            caller = next(self._numbers)
            self._states[caller] = started
        return caller

    def close(self, caller: int) -> None:
        """Remove a caller and its state."""
        with self._lock:
            self._check_callers([caller])
            self._states.pop(caller, None)

    def reset(self, callers: int | Iterable[int]) -> None:
        """Return the callers to the initial state."""
        chosen = list(callers) if isinstance(callers, Iterable) else [callers]
        with self._lock:
            self._check_callers(chosen)
            for caller in chosen:
                started = self._started({}, f"caller {caller}")
                if caller in self._states:
                    self._states[caller] = started

    def flush(self, callers: Sequence[int]) -> dict[str, Any]:
        """End the callers' sequences: return what look-ahead still holds back, and reset them.

        Each output has a row for each caller, as in `step`. If it fails, no state changes.
        """
        chosen = list(callers) if isinstance(callers, Iterable) else [callers]
        with self._lock:
            self._check_callers(chosen)
            rows = self._with_rows_held(lambda: [self._held_back(self._states[c]) for c in chosen])
            blank = next((timed_steps.without_frames(self._model, r) for r in rows if r), None)
            self.reset(chosen)
        return {} if blank is None else stacked([row or blank for row in rows], may_differ=True)

    def _held_back(self, state: _State) -> Arrays:
        timing, values = self._model.timing, self._by_name(state)
        if not timing or not np.any(values.get(timing.position or "", 0)):
            return {}
        return timed_steps.flushed(self._model, state.last_inputs or self._last_frames, values)

    def state(self, caller: int) -> Arrays:
        """Return a copy of a caller's state, by input name, which `open` or a `Stream` takes."""
        with self._lock:
            self._check_callers([caller])
            return self._with_rows_held(lambda: copies_of(self._by_name(self._states[caller])))

    def _with_rows_held(self, action: Callable[[], Result]) -> Result:
        """Act on states that may lie in the buffers. A signal handler's step then avoids those."""
        outer = self._stepping
        try:
            self._stepping = outer or []
            return action()
        finally:
            self._stepping = outer

    def step(self, callers: Sequence[int], inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Run one frame for each of the callers, and return the outputs that are not state.

        An input with one more axis than the model declares has a row for each caller, as every
        output has. If the step fails or is interrupted, no state changes.
        """
        states: list[_State] = []
        stepper: RowStepper | _Rollback | None = None
        written: list[bool] = []  # empty until `stepper` may have changed a state
        try:
            with self._lock:
                try:
                    states = [self._states[caller] for caller in callers]
                except (KeyError, TypeError) as error:
                    reraise_interrupt(error)
                    self._check_callers(callers)
                    raise
                if len(states) > 1 and len(set(callers)) < len(states):
                    self._check_callers(callers)
                outer = self._stepping
                if outer is not None:
                    _refuse_nested(callers, states, outer)
                try:
                    if outer is None:
                        self._stepping = self._newest_step = states
                        forms = self._bound
                    else:
                        self._stepping, forms = outer + states, []  # the buffers are in use
                    for bound in forms:
                        try:
                            stepper = bound.stepper_for(len(states))
                            if stepper is None:
                                continue
                            if (outputs := stepper.try_step(states, inputs, written)) is not None:
                                return outputs
                        except Exception as error:  # a plain step gives the usual one
                            reraise_interrupt(error)
                    stepper, written = _Rollback(states), [True]
                    if (outputs := self._try_direct_step(states, inputs)) is not None:
                        return outputs
                    return self._plain_step(callers, states, inputs)
                finally:
                    self._stepping = outer
        except BaseException:
            # A signal handler may raise after the states are written, even as the lock is released.
            with self._lock:
                if written and stepper:
                    is_nested = self._stepping is not None
                    self._with_rows_held(functools.partial(self._undo, stepper, states, is_nested))
            raise

    def _undo(self, stepper: RowStepper | _Rollback, states: list[_State], is_nested: bool) -> None:
        if is_nested or self._newest_step is states:
            stepper.undo()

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
        if state:
            return dict(zip(self._start or {}, state, strict=True))
        return self._initial | state.given

    def _started(self, given: Arrays, who: str) -> _State:
        if self._start is None:
            return _State(given)
        arrays = self._filled(self._start, given, who) if given else self._start.values()
        return _State(given, [array.copy() for array in arrays])

    def _filled(self, start: Arrays, given: Arrays, who: str) -> list[Any]:
        """Return arrays in the order of ``start``, which stands in for what is not given."""
        for name, value in given.items():
            if name not in start:
                raise ValueError(
                    f"{who} has a state {name!r}, but the pool's states are {list(start)}"
                )
            if value.shape != start[name].shape and name not in self._changing:
                raise ValueError(
                    f"the state {name!r} of {who} has shape {value.shape}, but the pool's has "
                    f"{start[name].shape}"
                )
        return [given.get(name, value) for name, value in start.items()]

    def _try_direct_step(self, states: list[_State], inputs: Mapping[str, Any]) -> Arrays | None:
        if self._direct is None:
            return None
        try:
            if self._model.timing is not None and states:
                timed_steps.checked_frame_count(self._model, self._rows_of(inputs).row(0))
            if (outputs := self._direct.try_step(states, inputs)) is not None:
                return outputs
        except Exception as error:  # a plain step gives the usual one
            reraise_interrupt(error)
        for state in states:
            take_back(state)
        return None

    def _plain_step(
        self, callers: Sequence[int], states: list[_State], inputs: Mapping[str, Any]
    ) -> dict[str, Any]:
        rows = self._rows_of(inputs)
        rows.check_count(len(callers))
        first = rows.row(0) if len(callers) else rows.blank_row()
        if timed_steps.checked_frame_count(self._model, first) == 0 and callers:
            sized = functools.partial(self._start_for, states)
            return stacked(
                [timed_steps.outputs_without_frames(self._model, first, sized)] * len(callers)
            )
        start, pairs = self._start_for(states, first)
        if len(callers) == 0:
            return emptied(without_state(self._model.run_trial(first | start), pairs))

        arrays = [
            state or self._filled(start, self._by_name(state), f"caller {caller}")
            for caller, state in zip(callers, states, strict=True)
        ]
        new_states, outputs, bound = self._run(rows, arrays, start, pairs)

        is_first = self._start is None
        self._start, self._pairs = start, pairs
        for state, new in zip(states, new_states, strict=True):
            state[:] = new
        if timed_steps.has_side_inputs(self._model, first):
            for index, state in enumerate(states):
                state.last_inputs = copies_of(rows.row(index))
        elif self._model.is_late:
            self._last_frames = copies_of(first)
        # From a copy, as a finalizer may close a caller meanwhile.
        for state in self._states.copy().values() if is_first else ():
            if not state:
                # A state that does not fit gets its error when its caller steps.
                with ignoring(ValueError):
                    state[:] = self._started(state.given, "")
        if bound is not None:
            others = [each for each in self._bound if each.form != bound.form]
            self._bound = [bound, *others][:_MAX_BOUND_FORMS]
        return outputs

    def _start_for(self, states: list[_State], row: Arrays) -> tuple[Arrays, dict[str, str]]:
        """Return a new caller's state, and the pairs in the same order."""
        if self._start is not None and self._pairs is not None:
            state_names(self._model, row, {}, self._pairs)  # refuses a step that lacks an input
            return self._start, self._pairs
        # A state that a caller brought has the sizes that the inputs may not show.
        brought: Arrays = {}
        for state in states:
            brought |= self._by_name(state)
        given = {name: np.zeros_like(value) for name, value in brought.items()} | self._initial
        first = None
        if brought and not all(map(self._model.has_fixed_shape, brought)):
            # But that of a cache that has grown is not where a new caller starts.
            with ignoring(ValueError):
                first = self._first_state(row, self._initial)
        if first is None or not first.changing:
            first = self._first_state(row, given)
        start, pairs = first.values, first.pairs
        self._changing.update(first.changing)
        self._first_shapes = shapes_of(row | start)
        in_order = [name for name in self._model.ports if name in start]
        return {name: start[name] for name in in_order}, {name: pairs[name] for name in in_order}

    def _run(
        self, rows: Rows, states: list[list[Any]], start: Arrays, pairs: Mapping[str, str]
    ) -> tuple[list[list[Any]], Arrays, BoundRows | None]:
        """Return each caller's next state, the outputs, and buffers for more such steps."""
        varying, failed = [*rows.varying, *pairs], list[Together]()
        first = rows.row(0)
        shapes = {name: value.shape for name, value in first.items()}
        # Binding costs as much as many steps, so shapes that keep changing are not bound.
        may_bind = len(self._bound) < _MAX_BOUND_FORMS or shapes == self._last_shapes
        self._last_shapes = shapes
        if self._model.is_late:
            # Each caller is at its own place, so their outputs may differ in length.
            may_go_on = not timed_steps.has_side_inputs(self._model, first)
            return self._run_each(rows, states, start, pairs, may_bind, may_go_on)
        if self._caches.may_lend(states[0]) and DirectStep.can_run(self._model, pairs):
            ran = self._run_each(rows, states, start, pairs, may_bind=False, may_go_on=False)
            self._direct = self._direct_rows(rows, pairs, None, most_callers=0)
            return ran
        own = start
        if self._changing:
            own = dict(zip(start, states[0], strict=True))
            if len({tuple(array.shape for array in state) for state in states}) > 1:
                return self._run_each(rows, states, start, pairs, may_bind=False, may_go_on=True)
        for way in self._ways.for_step(varying, first | own) if varying else ():
            joined = {name: np.array([s[i] for s in states]) for i, name in enumerate(start)}
            if (results := way.try_run(rows, joined, len(states))) is not None:
                following_own = next_state(own, _first_row(results), pairs, copy=False)
                may_bind &= self._keeps_shapes(own, following_own, first)
                following = [np.asarray(results[pairs[n]], start[n].dtype) for n in start]
                new_states = [[a[i, ...].copy() for a in following] for i in range(len(states))]
                bound = self._buffers(way.bind_rows, rows, results, pairs) if may_bind else None
                if may_bind:
                    self._direct = None
                elif self._direct is None:
                    most = self._ways.most_callers_alone(way)
                    self._direct = self._direct_rows(rows, pairs, _PATIENCE, most)
                ran = new_states, without_state(results, pairs), bound
                break
            failed.append(way)
        else:
            # If they failed together, this gives ORT's usual error.
            ran = self._run_each(rows, states, start, pairs, may_bind, may_go_on=not failed)
        for way in failed:
            self._ways.give_up(way)
        return ran

    def _run_each(
        self,
        rows: Rows,
        states: list[list[Any]],
        start: Arrays,
        pairs: Mapping[str, str],
        may_bind: bool,
        may_go_on: bool,
    ) -> tuple[list[list[Any]], Arrays, BoundRows | None]:
        """Run the callers one at a time. If ``may_go_on``, prepare to do so faster next time."""
        model, is_shared = self._model, not self._model.gives_new_state(pairs)
        results = [
            model.run(rows.row(index) | dict(zip(start, state, strict=True)))
            for index, state in enumerate(states)
        ]
        new_states = []
        for state, each in zip(states, results, strict=True):
            following = next_state(start, each, pairs, is_shared)
            self._keeps_shapes(dict(zip(start, state, strict=True)), following, rows.row(0))
            new_states.append(list(following.values()))
        outputs = stacked([without_state(each, pairs) for each in results], model.is_late)
        if not may_go_on:
            return new_states, outputs, None
        may_bind &= not any(isinstance(each, list) for each in outputs.values())
        tensors = [*rows.row(0).values(), *results[0].values()]
        is_small = sum(getattr(each, "nbytes", 0) for each in tensors) <= MOST_BOUND_BYTES
        bound, patience = None, None
        if self._changing:
            patience = _PATIENCE  # the callers' shapes may come to agree
        elif is_small and BoundStep.can_hold(model, tensors, without_state(results[0], pairs)):
            patience = 1 if len(self._bound) < _MAX_BOUND_FORMS else _PATIENCE
            if may_bind:
                each_row = EachRowBound(model.session)
                bound = BoundRows(each_row.bind_rows, rows, stacked(results), pairs)
        self._direct = self._direct_rows(rows, pairs, patience, math.inf)
        return new_states, outputs, bound

    def _keeps_shapes(self, state: Arrays, following: Arrays, inputs: Arrays) -> bool:
        """Return whether a step keeps a caller's shapes. If not, check and note the change."""
        changing = [name for name, old in state.items() if old.shape != following[name].shape]
        if changing:
            self._check_change(state, following, inputs)
            self._changing.update(changing)
        return not changing

    def _direct_rows(
        self, rows: Rows, pairs: Mapping[str, str], patience: int | None, most_callers: float
    ) -> DirectRows | None:
        if not DirectStep.can_run(self._model, pairs):
            return None
        step = DirectStep(self._model, rows.arrays, pairs, self._caches)
        step.allow(self._changing)
        return DirectRows(step, rows, patience, most_callers)

    def _buffers(
        self, bind_rows: BindRows, rows: Rows, results: Arrays, pairs: Mapping[str, str]
    ) -> BoundRows | None:
        """Return buffers for more steps like this one, if it can be bound."""
        outputs = without_state(_first_row(results), pairs)
        if not BoundStep.can_hold(self._model, [*rows.arrays.values(), *results.values()], outputs):
            return None
        return BoundRows(bind_rows, rows, results, pairs)

    def _forget_steps(self) -> None:
        """Drop the steps and buffers of a thread that a fork has left behind."""
        self._stepping, self._bound = None, []


def _first_row(results: Arrays) -> Arrays:
    return {name: rows[0, ...] for name, rows in results.items()}


def _refuse_nested(callers: Sequence[int], states: list[_State], under_way: list[_State]) -> None:
    busy = set(map(id, under_way))
    for caller, state in zip(callers, states, strict=True):
        if id(state) in busy:
            raise RuntimeError(f"caller {caller} cannot step in the middle of its own step")


class UnknownCaller(KeyError, ValueError):
    """A number that no open caller has."""

    def __str__(self) -> str:
        return str(self.args[0])
