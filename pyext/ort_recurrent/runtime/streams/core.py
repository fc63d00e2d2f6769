"""What `Stream` and `StreamPool` share: the first state, and the parts of a plain step.

A *plain step* checks its inputs, calls the session's `run`, and splits the results into the next
state and the caller's outputs. Once shapes repeat, the fast paths of `bound` take over, and
whatever does not fit their buffers comes back to a plain step.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import ArrayLike

from ort_recurrent.runtime.streams.caches import LentCaches
from ort_recurrent.runtime.streams.first_state import FirstState, first_state, sizes_of_free_axes
from ort_recurrent.runtime.streams.model import (
    Arrays,
    StreamModel,
    copies_of,
)
from ort_recurrent.runtime.streams.repeated import RepeatedSteps, Rows


class StreamCore:
    """A session, its state pairs and its initial state. Subclasses hold the present state."""

    def __init__(
        self,
        session: ort.InferenceSession,
        state: Mapping[str, str] | None,
        initial: Mapping[str, ArrayLike] | None,
        rows_are: str,
        weights_for_a_lent_byte: int,
    ) -> None:
        self._model = StreamModel(session)
        self._repeated = RepeatedSteps(session, rows_are)
        self._caches = LentCaches(self._model, weights_for_a_lent_byte)
        self._initial = self._model.checked_state(initial or {})
        # The output that feeds each state input. It is complete once a step has succeeded.
        self._pairs = self._model.given_pairs(state)
        self._first_shapes: dict[str, tuple[int, ...]] = {}  # of a first step's inputs and state

    def _checked(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Return a step's inputs, with any OrtValue as an array. None of them may be state."""
        checked = {}
        for name, value in inputs.items():
            if name not in self._model.ports or name in (self._pairs or {}):
                raise ValueError(f"{name!r} is state, or is not an input of the model")
            checked[name] = value.numpy() if isinstance(value, ort.OrtValue) else value
        return checked

    def _rows_of(self, inputs: Mapping[str, Any]) -> Rows:
        """Return the checked inputs of many frames or callers."""
        return Rows(self._model, self._checked(inputs), self._repeated.axis_name)

    def _first_state(self, inputs: Mapping[str, Any], given: Arrays) -> FirstState:
        """Return the state that a first step starts from, which is zero unless ``given``."""
        names = state_names(self._model, inputs, given, self._pairs)
        return first_state(self._model, names, inputs, copies_of(given), self._pairs or {})

    def _check_change(
        self, state: Arrays, following: Arrays, inputs: Mapping[str, Any], advice: str = ""
    ) -> None:
        """Raise ValueError if a step's state could not go into the next, or is another batch's.

        A state of one row broadcasts to a larger batch, whose rows would all go on from it.
        """
        new_sizes = {
            size
            for name, shape in self._first_shapes.items()
            if name in inputs
            for first, size in zip(shape, np.shape(inputs[name]), strict=False)
            if first == 1 != size
        }
        for name, old in state.items():
            new = following[name].shape
            sizes = zip(self._first_shapes.get(name, ()), old.shape, new, strict=False)
            is_another_batch = any(
                first == before == 1 and after in new_sizes for first, before, after in sizes
            )
            if name not in self._first_shapes and old.size > 1:  # it was restored
                seen = sizes_of_free_axes(self._model, inputs)
                axes = zip(self._model.ports[name].shape, old.shape, new, strict=False)
                is_another_batch = any(
                    before == 1 != after and after in seen.get(dim, ())
                    for dim, before, after in axes
                )
            if is_another_batch or (new != old.shape and not self._model.takes(name, new)):
                raise ValueError(
                    f"the state {name!r} has shape {old.shape}, but this step makes it {new}"
                    + (advice if is_another_batch else "")
                )


def next_state(
    state: Arrays, results: Mapping[str, Any], pairs: Mapping[str, str], copy: bool
) -> Arrays:
    """Return the state in a step's results."""
    convert = np.array if copy else np.asarray
    return {
        name: convert(results[pairs[name]], old.dtype, order="C") for name, old in state.items()
    }


def shapes_of(arrays: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: np.shape(value) for name, value in arrays.items()}


def state_names(
    model: StreamModel, inputs: Collection[str], given: Arrays, pairs: Mapping[str, str] | None
) -> list[str]:
    """Return the inputs that must be state, if a step has only ``inputs``."""
    left_out = [name for name in model.required if name not in inputs]
    names = list(dict.fromkeys([*(pairs or {}), *given, *left_out]))
    # `make_streamable` gives no state to a model whose windows do not overlap.
    needs_no_state = model.timing is not None and not model.recorded
    if not names and pairs is None and not needs_no_state:
        raise ValueError(
            "the step gives every input, so there is no state to keep. Leave out the inputs that "
            "are state, give the model some with make_streamable, or pass state={} to keep none"
        )
    for name in names:
        if name in inputs:
            raise ValueError(f"{name!r} has an initial state, so a step must not give it")
        if pairs is None or name in pairs:
            continue
        # A caller who names some state need not repeat what the model records.
        if not pairs or name not in model.recorded:
            raise ValueError(f"the step lacks input {name!r}, which is not state")
    return names
