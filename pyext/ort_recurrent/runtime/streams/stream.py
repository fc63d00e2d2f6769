"""`Stream`, which runs a model a frame at a time, and keeps its state between calls."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np
import onnxruntime as ort
from numpy.typing import ArrayLike

from ort_recurrent._core import take_back
from ort_recurrent.base.interrupts import reraise_interrupt
from ort_recurrent.base.pool_costs import WEIGHTS_FOR_A_LENT_BYTE
from ort_recurrent.runtime.streams import timed_steps
from ort_recurrent.runtime.streams.bound import AT_START, BoundStep
from ort_recurrent.runtime.streams.core import StreamCore, next_state, shapes_of, state_names
from ort_recurrent.runtime.streams.direct import DirectStep
from ort_recurrent.runtime.streams.empty_steps import EmptyStep, empty_axes
from ort_recurrent.runtime.streams.model import Arrays, copies_of, without_state
from ort_recurrent.runtime.streams.repeated import Rows, emptied, stacked
from ort_recurrent.runtime.streams.source import draws

Result = TypeVar("Result")

# Binding costs as much as many steps. So each time that a stream binds for other shapes, it waits
# for four times as many equal steps before it does so again, up to this many.
_MOST_PATIENCE = 64


class _Checkpoint(NamedTuple):
    """A stream's fields, and the turn of its kept buffers. One step leaves their arrays whole."""

    fields: dict[str, Any]
    turn: int | None


class Stream(StreamCore):
    """Keeps a session's state between steps. A session may serve many streams, on many threads;
    one stream is for one thread at a time. A copy shares the session and has its own state.

    ``state`` maps output names to input names. Without it, the state is the inputs that the first
    step leaves out. It starts at zero, or at ``initial``, by input name. ``batch_axis``, for all
    states or by input name, is where `reset` finds their rows.
    """

    def __init__(
        self,
        session: ort.InferenceSession,
        state: Mapping[str, str] | None = None,
        *,
        initial: Mapping[str, ArrayLike] | None = None,
        batch_axis: int | Mapping[str, int] | None = None,
    ) -> None:
        super().__init__(session, state, initial, "frames", WEIGHTS_FOR_A_LENT_BYTE)
        self._batch_axis = batch_axis

        self._values = copies_of(self._initial)  # stale while a bound step holds the state
        self._has_started = False  # until then, the values are only those that the caller gave
        self._is_at_start = True  # if so, the next step may choose another batch size
        self._sized_for: dict[str, Any] | None = None  # the input shapes that sized the state

        self._last_shapes: tuple[dict[str, Any], ...] | None = None  # of inputs and outputs
        self._last_inputs: Arrays = {}  # for `flush`; stale while a bound step holds them
        self._bound: BoundStep | None = None
        # The newest bound step and its shapes. It is kept while steps of other shapes are taken.
        self._kept: tuple[BoundStep, tuple[dict[str, Any], ...]] | None = None
        self._restarts_bound = False  # whether that step fits the state after a reset
        self._patience = 1  # how often shapes must repeat to be bound
        self._direct: DirectStep | None = None
        self._direct_shapes: list[tuple[int, ...]] | None = None
        self._repeats = 0  # of the last step's shapes
        self._has_changed_shape = False  # of its state, in any step
        # What `undo` goes back to: a bound step's turn, a direct step's state, or a checkpoint.
        self._before: int | Arrays | _Checkpoint | None = None
        self._lacks_frames: dict[frozenset[tuple[str, int]], bool] = {}  # by the empty axes

    def step(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Run one frame or chunk, and return the outputs that are not state.

        If it fails, is interrupted or has no frames, the state stays as it was.
        """
        # The fast path is spelled out here and in `run`, as a call would slow every frame.
        if (bound := self._bound) is not None:
            turn = bound.turn
            try:
                if (outputs := bound.steps[turn](inputs)) is not None:
                    self._before, bound.turn = turn, ~turn & 1
                    return outputs
            except BaseException as error:
                self._before, bound.turn = None, turn
                self._check_may_run_again(error)
        elif (direct := self._direct) is not None and not self._is_at_start:
            values = self._values
            try:
                if (outputs := self._try_direct_step(direct, inputs)) is not None:
                    self._before = values
                    return outputs
            except BaseException:
                self._before, self._values = None, values
                take_back(values.values())
                raise
            take_back(values.values())
        return self._or_roll_back(dict(vars(self)), self._unbound_step, inputs)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Run many frames, and return what `step` would for each, stacked on a new first axis.

        An input with one more axis than the model declares has a row for each frame; any other is
        the same in all. If a frame fails, the state stays as it was before the first.
        """
        if (bound := self._bound) is not None:
            turn = bound.turn
            try:
                if (outputs := bound.clips_of_one[turn](inputs)) is not None:
                    self._before, bound.turn = turn, ~turn & 1
                    return outputs
            except BaseException as error:
                self._before, bound.turn = None, turn
                self._check_may_run_again(error)
        self._before = None
        rows = self._rows_of(inputs)
        count = rows.count()
        if count == 0:
            return self._or_roll_back(dict(vars(self)), self._run_no_frames, rows)
        if count > 1 and not self._repeated.is_slow(rows.varying):
            outputs = self._or_roll_back(dict(vars(self)), self._try_frames_together, rows)
            if outputs is not None:
                return outputs
        return self._or_roll_back(self._saved_fields(), self._step_each, rows)

    def undo(self) -> None:
        """Take back the last `step` or `run`, as a transducer does for a blank. It copies nothing.

        Raises ValueError unless that call succeeded, and nothing else has changed the state since.
        """
        before = self._before
        if before is None:
            raise ValueError("there is no step to take back: undo() must follow one, and only once")
        if isinstance(before, int):
            assert self._bound is not None
            self._before, self._bound.turn = None, before
        elif isinstance(before, _Checkpoint):
            self._go_back_to(before)
        else:
            self._before, self._values = None, before
            take_back(before.values())

    def flush(self) -> dict[str, Any]:
        """End the sequence: return the outputs that look-ahead still holds back, and reset."""
        self._unbind()
        outputs, self._before = {}, None
        if not self._is_at_start:
            outputs = timed_steps.flushed(self._model, self._last_inputs, self._values)
        self.reset()
        return outputs

    def reset(self, rows: int | Sequence[int] | ArrayLike | None = None) -> None:
        """Return to the initial state: in all rows, or in those that indices or a mask choose.

        After all rows are reset, the next step may have another batch size.
        """
        self._before = None
        if rows is not None:
            self._reset_rows(np.asarray(rows) if np.size(rows) else np.zeros(0, int))
            return
        if self._restarts_bound and self._kept is not None:
            bound = self._kept[0]
            bound.restart(self._initial)
            self._bound = bound
            return
        self._unbind()
        zeros = {}
        if self._has_started:
            for name, value in self._values.items():
                zeros[name] = np.zeros(self._first_shapes.get(name, value.shape), value.dtype)
        self._values = zeros | copies_of(self._initial)
        self._is_at_start = True

    @property
    def state(self) -> Arrays:
        """A copy of the state, by input name. Assign one, to any stream, to restore it."""
        return copies_of(self._current())

    @state.setter
    def state(self, state: Mapping[str, ArrayLike]) -> None:
        restored = self._model.checked_state(state)
        if not restored:
            self.reset()
            return
        if self._has_started and restored.keys() != self._values.keys():
            raise ValueError(
                f"the state must hold {list(self._values)}, but holds {list(restored)}"
            )
        self._unbind()
        self._before, self._values = None, copies_of(self._initial) | restored
        self._is_at_start = False
        self._sized_for, self._last_inputs, self._restarts_bound = None, {}, False

    def __copy__(self) -> "Stream":
        twin = object.__new__(type(self))
        vars(twin).update(self._saved_fields())
        twin._lacks_frames = dict(self._lacks_frames)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stream":
        return self.__copy__()  # a session cannot be copied, and need not be

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Stream cannot be pickled, as its session cannot; pickle its .state")

    def _or_roll_back(
        self, fields: dict[str, Any], action: Callable[[Any], Result], inputs: Any
    ) -> Result:
        """Return ``action(inputs)``. If that raises anything, put these fields back first."""
        kept, fields["_before"] = fields["_kept"], None
        checkpoint = _Checkpoint(fields, kept and kept[0].turn)
        try:
            result = action(inputs)
            self._before = checkpoint
            return result
        except BaseException:
            self._go_back_to(checkpoint)
            raise

    def _go_back_to(self, checkpoint: _Checkpoint) -> None:
        if kept := checkpoint.fields["_kept"]:
            kept[0].turn = checkpoint.turn
        vars(self).update(checkpoint.fields)

    def _run_no_frames(self, rows: Rows) -> Arrays:
        trial = copy.copy(self)
        trial._model, trial._direct = self._model.for_trials(), None
        return emptied(trial.step(rows.blank_row()))

    def _saved_fields(self) -> dict[str, Any]:
        """Return the fields as if unbound, with arrays of their own: bound steps write in place."""
        fields = dict(vars(self), _values=self.state, _is_at_start=self._starts_afresh())
        if self._bound is not None and self._last_inputs:
            fields["_last_inputs"] = copies_of(self._bound.last_inputs)
        fields["_bound"] = fields["_kept"] = fields["_last_shapes"] = fields["_before"] = None
        return fields

    def _step_each(self, rows: Rows) -> Arrays:
        return stacked([self.step(frame) for frame in rows.each()])

    def _check_may_run_again(self, error: BaseException) -> None:
        """Raise a bound step's error, unless a plain step may give a result or the usual error."""
        reraise_interrupt(error)
        if not isinstance(error, Exception) or draws(self._model.session):
            raise error

    def _try_direct_step(self, direct: DirectStep, inputs: Mapping[str, Any]) -> Arrays | None:
        """Take a step whose shapes vary. Return None if it needs checks, or should be bound."""
        if (shapes := direct.shapes_of(inputs)) is None:
            return None
        self._repeats = self._repeats + 1 if shapes == self._direct_shapes else 0
        self._direct_shapes = shapes
        if self._repeats == self._patience:
            if not self._caches.may_lend(self._values.values()):
                return None
            self._repeats -= 1  # it is due again if the caches are refused
        if self._model.timing is not None:
            timed_steps.checked_frame_count(self._model, inputs)
        if (results := direct.run({**inputs, **self._values})) is None:
            return None
        if direct.has_changed_shape:
            self._direct_shapes = None
        state, outputs = {}, {}  # for a few names, loops are much faster than `dict(zip(...))`
        for index, name in enumerate(direct.states):
            state[name] = results[index]
        for index, name in enumerate(direct.outputs, len(state)):
            outputs[name] = results[index]
        self._values = state
        return outputs

    def _unbound_step(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Take a step that replaces our fields, but changes no array in place."""
        if self._bound is not None:
            self._unbind()
        inputs = self._checked(inputs)
        if timed_steps.checked_frame_count(self._model, inputs) == 0:
            return timed_steps.outputs_without_frames(self._model, inputs, self._state_for)
        if empty_axes(self._model, inputs):
            outputs = self._try_step_without_frames(inputs)
            if outputs is not None:
                return outputs
        return self._plain_step(inputs)

    def _current(self) -> Arrays:
        return self._values if self._bound is None else self._bound.state

    def _unbind(self) -> None:
        self._values = self._current()
        if self._bound is not None and self._last_inputs:
            self._last_inputs = copies_of(self._bound.last_inputs)
        self._is_at_start = self._starts_afresh()
        self._bound = None
        self._last_shapes = None

    def _starts_afresh(self) -> bool:
        return self._is_at_start if self._bound is None else self._bound.turn == AT_START

    def _state_for(self, inputs: Mapping[str, Any]) -> tuple[Arrays, dict[str, str]]:
        """Return the state that a step with these inputs starts from, and its pairs."""
        may_resize = self._starts_afresh() and _shapes_of(inputs) != self._sized_for
        if self._has_started and not may_resize:
            assert self._pairs is not None
            return self._current(), self._pairs
        return self._first_state(inputs, self._given_state())[:2]

    def _given_state(self) -> Arrays:
        return self._initial if self._starts_afresh() else self._values

    def _plain_step(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        state, pairs = self._state_for(inputs)
        results = self._model.run({**inputs, **state})
        is_shared = not self._model.gives_new_state(pairs)
        new_state = next_state(state, results, pairs, is_shared)
        self._note_first_shapes(inputs, state)
        changing = [name for name, old in state.items() if old.shape != new_state[name].shape]
        if changing:
            self._check_change(state, new_state, inputs, "; call reset() to change the batch")
            self._has_changed_shape = True
        outputs = without_state(results, pairs)

        shapes, timing = _shapes_of(inputs), self._model.timing
        if self._direct is None and DirectStep.can_run(self._model, pairs):
            needs_more = timing and (timing.is_late or timing.flush)
            self._direct = (
                None if needs_more else DirectStep(self._model, inputs, pairs, self._caches)
            )
        self._advance(new_state, pairs, shapes)
        if timing and timing.flush:
            self._last_inputs = {name: np.array(value) for name, value in inputs.items()}
        if not changing:
            # Late outputs are shorter at first.
            self._bind_if_worthwhile((shapes, _shapes_of(_arrays_among(results))), inputs, outputs)
            return outputs
        self._last_shapes, self._direct_shapes, self._repeats = None, None, 0
        if self._direct is not None:
            self._direct.allow(changing)
        return outputs

    def _note_first_shapes(self, inputs: Mapping[str, Any], state: Arrays) -> None:
        if self._starts_afresh():
            self._first_shapes = shapes_of({**inputs, **state})

    def _has_first_shapes(self) -> bool:
        """Return whether the state has the shapes that it has after a reset."""
        shapes = shapes_of(self._current()).items()
        return all(self._first_shapes.get(name, shape) == shape for name, shape in shapes)

    def _bind_if_worthwhile(
        self, shapes: tuple[dict[str, Any], ...], inputs: Mapping[str, Any], outputs: Arrays
    ) -> None:
        """After a plain step, go back to the kept buffers if they fit, or bind if shapes repeat."""
        assert self._pairs is not None
        model, state = self._model, self._values
        if self._direct is not None and self._caches.may_lend(state.values()):
            return
        is_due = self._repeats == self._patience or shapes == self._last_shapes
        self._last_shapes = shapes
        if self._direct is not None and not is_due:
            self._direct_shapes, self._repeats = self._direct.shapes_of(inputs), 0
        if self._kept is not None and shapes == self._kept[1]:
            self._kept[0].advance_to(state, self._last_inputs)
        elif is_due and BoundStep.can_hold(
            model, [*inputs.values(), *outputs.values(), *state.values()], outputs
        ):
            if self._kept is not None:
                self._patience = min(4 * self._patience, _MOST_PATIENCE)
            self._kept = BoundStep(model, inputs, outputs, state, self._pairs), shapes
        else:
            return
        self._bound, self._direct_shapes, self._repeats = self._kept[0], None, 0
        fits_start = shapes[0] == self._sized_for and self._has_first_shapes()
        self._restarts_bound = fits_start and not model.is_late

    def _advance(self, state: Arrays, pairs: dict[str, str], shapes: dict[str, Any]) -> None:
        if self._is_at_start:
            self._restarts_bound &= shapes == self._sized_for
            self._sized_for = shapes
        self._values, self._pairs = state, pairs
        self._has_started, self._is_at_start = True, False

    def _try_frames_together(self, rows: Rows) -> dict[str, Any] | None:
        first, timing = rows.row(0), self._model.timing
        if empty_axes(self._model, first) or (timing and (timing.is_late or timing.flush)):
            return None  # such steps are more than a run of the model
        timed_steps.checked_frame_count(self._model, first)
        state, pairs = self._state_for(first)
        if self._direct is not None and self._direct.has_changed_shape:
            return None
        together = self._repeated.model(rows.varying, pairs)
        results = together.try_run(rows.arrays | state) if together else None
        if results is None:
            return None
        outputs, final = without_state(results, pairs), {n: results[pairs[n]] for n in state}
        if any(final[name].shape != value.shape for name, value in state.items()):
            return None  # single steps check that
        self._note_first_shapes(first, state)
        if self._starts_afresh() and _shapes_of(first) != self._sized_for:
            self._unbind()  # the state may have another size
        if self._bound is None:
            self._advance(copies_of(final), pairs, _shapes_of(first))
        else:
            self._bound.advance_to(final)
        return outputs

    def _try_step_without_frames(self, inputs: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return None if the step has frames after all, and only a side input is empty."""
        if not self._has_started:
            state_names(self._model, inputs, self._given_state(), self._pairs)  # refuses bad steps
        axes = empty_axes(self._model, inputs)
        if self._lacks_frames.get(axes) is False:
            return None
        step = EmptyStep(self._model, inputs, self._state_for)
        lacks_frames = self._lacks_frames.get(axes) or step.lacks_frames()
        if step.has_trials:
            self._lacks_frames[axes] = lacks_frames
        return step.outputs() if lacks_frames else None

    def _why_rows_start_together(self) -> str | None:
        if self._model.is_late:
            return "the model's outputs come late"
        if self._has_changed_shape:
            return "the state has changed its shape"
        for name, value in self._current().items():
            # `make_streamable` keeps one count of frames for the whole batch.
            is_one_count = value.dtype == np.int64 and self._model.ports[name].shape == [1]
            if is_one_count and self._model.time_axes:
                return f"the count {name!r} is not kept by row"
        return None

    def _reset_rows(self, rows: np.ndarray[Any, Any]) -> None:
        if why := self._why_rows_start_together():
            raise ValueError(
                f"{why}, so all rows must start together; "
                "reset them all, or give each caller a stream of its own"
            )
        changes = []  # all are worked out first, so that a wrong row changes no state
        for name, value in self._current().items():
            axis = self._model.batch_axis(name, value, self._batch_axis)
            chosen: tuple[Any, ...] = (*[slice(None)] * axis, rows)
            initial = self._initial.get(name, np.zeros((), value.dtype))
            changes.append((value, chosen, np.broadcast_to(initial, value.shape)[chosen]))
        for value, chosen, initial_rows in changes:
            value[chosen] = initial_rows


def _arrays_among(values: Mapping[str, Any]) -> Arrays:
    return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}


def _shapes_of(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: (np.shape(value), getattr(value, "dtype", None)) for name, value in inputs.items()
    }
