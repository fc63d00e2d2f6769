"""Running a model a frame at a time, with its state kept between calls."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import ArrayLike

from ort_recurrent.bound_step import BoundStep
from ort_recurrent.library import replaces_standard_ops
from ort_recurrent.state_metadata import read_pairs
from ort_recurrent.stream_setup import Arrays, dtype_of, multiple_in, pair_states, zero_states


class Stream:
    """Keeps a session's state between steps. A session may serve many streams, on many threads;
    one stream is for one thread at a time.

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
        self._session, self._batch_axis = session, batch_axis
        self._required = [port.name for port in session.get_inputs()]
        self._ports = {
            p.name: p for p in (*session.get_inputs(), *session.get_overridable_initializers())
        }
        self._output_names = [port.name for port in session.get_outputs()]
        self._recorded = read_pairs(session.get_modelmeta().custom_metadata_map)
        self._quiet = ort.RunOptions()
        self._quiet.log_severity_level = 4
        self._infers_pairs = state is None
        self._pairs = {name: output for output, name in (state or {}).items()}
        for name, output in self._pairs.items():
            if name not in self._ports or output not in self._output_names:
                raise ValueError(
                    f"state= pairs output {output!r} with input {name!r}, but the model's outputs "
                    f"are {self._output_names} and its inputs {self._required}"
                )
        if len(self._pairs) < len(state or {}):
            raise ValueError("state= feeds one input from two outputs")
        self._initial = self._checked(initial or {})
        self._restored: Arrays = {}  # a state that was set before the first step
        self._values: Arrays | None = None
        self._is_fresh = True
        self._last_shapes: dict[str, Any] | None = None
        self._bound: BoundStep | None = None

    def step(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Run one frame or chunk, and return the outputs that are not state.

        If it fails or has no frames, the state stays as it was.
        """
        if self._bound is not None and (outputs := self._bound.try_step(inputs)) is not None:
            self._is_fresh = False
            return outputs
        self._unbind()
        if unknown := [name for name in inputs if name not in self._ports or name in self._pairs]:
            raise ValueError(f"{unknown[0]!r} is state, or is not an input of the model")
        inputs = {k: v.numpy() if isinstance(v, ort.OrtValue) else v for k, v in inputs.items()}
        shapes = {
            name: (np.shape(value), getattr(value, "dtype", None)) for name, value in inputs.items()
        }
        frames = max((n for n in self._required if n in inputs), key=self._freedom, default=None)
        if frames is not None and self._freedom(frames)[0] and 0 in shapes[frames][0]:
            return self._step_without_frames(inputs)
        if self._values is None or (self._is_fresh and shapes != self._last_shapes):
            self._start(inputs)
        assert self._values is not None
        results = self._run({**inputs, **self._values})
        for name, value in self._values.items():
            if np.shape(results[self._pairs[name]]) != value.shape:
                raise ValueError(
                    f"the state {name!r} has shape {value.shape}, but this step makes it "
                    f"{np.shape(results[self._pairs[name]])}; call reset() to change the batch"
                )
        for name, value in self._values.items():
            value[...] = results[self._pairs[name]]
        outputs = self._without_state(results)
        if shapes == self._last_shapes and BoundStep.can_hold(
            self._session, [*inputs.values(), *results.values()]
        ):
            self._bound = BoundStep(self._session, inputs, outputs, self._values, self._pairs)
        self._last_shapes, self._is_fresh = shapes, False
        return outputs

    def reset(self, rows: int | Sequence[int] | ArrayLike | None = None) -> None:
        """Return to the initial state: in all rows, or in those that indices or a mask choose.

        After all rows are reset, the next step may have another batch size.
        """
        if rows is None:
            self._restored, self._is_fresh = {}, True
        values = self._current()
        if rows is None:
            chosen: dict[str, Any] = dict.fromkeys(values, Ellipsis)
        else:
            index = np.asarray(rows) if np.size(rows) else np.zeros(0, int)
            chosen = {
                name: (slice(None),) * self._axis(name, value) + (index,)
                for name, value in values.items()
            }
        for name, value in values.items():
            value[chosen[name]]  # a wrong row fails here, before any state changes
        for name, value in values.items():
            value[chosen[name]] = self._initial[name][chosen[name]] if name in self._initial else 0

    @property
    def state(self) -> Arrays:
        """A copy of the state, by input name. Assign one, to any stream, to restore it."""
        values = self._current() if self._values is not None else self._initial | self._restored
        return {name: value.copy() for name, value in values.items()}

    @state.setter
    def state(self, state: Mapping[str, ArrayLike]) -> None:
        restored = self._checked(state)
        if self._values is None:
            self._restored = restored
            return
        if not restored:
            return self.reset()
        if restored.keys() != self._values.keys():
            raise ValueError(
                f"the state must hold {list(self._values)}, but holds {list(restored)}"
            )
        self._values, self._bound, self._last_shapes, self._is_fresh = restored, None, None, False

    def _checked(self, state: Mapping[str, ArrayLike]) -> Arrays:
        arrays = {}
        for name, value in state.items():
            if name not in self._ports:
                raise ValueError(
                    f"{name!r} is not an input of the model, whose inputs are {self._required}"
                )
            array = arrays[name] = np.array(value, dtype_of(self._ports[name]), order="C")
            declared = self._ports[name].shape
            if declared and (
                len(declared) != array.ndim
                or any(
                    isinstance(d, int) and d != n
                    for d, n in zip(declared, array.shape, strict=True)
                )
            ):
                raise ValueError(
                    f"the state {name!r} must have shape {declared}, but has {array.shape}"
                )
        return arrays

    def _freedom(self, name: str) -> tuple[int, int]:
        """Frames have more free axes than lengths or other values for each row, or more axes."""
        shape = self._ports[name].shape
        return sum(not isinstance(dim, int) for dim in shape), len(shape)

    def _current(self) -> Arrays:
        return (
            self._bound.state
            if self._bound
            else self._restored
            if self._values is None
            else self._values
        )

    def _unbind(self) -> None:
        if self._bound is not None:
            self._values, self._bound, self._last_shapes = self._bound.state, None, None

    def _axis(self, name: str, value: Any) -> int:
        axis = (
            self._batch_axis.get(name)
            if isinstance(self._batch_axis, Mapping)
            else self._batch_axis
        )
        if axis is None and any(map(multiple_in, self._ports[name].shape)):
            raise ValueError(
                f"the state {name!r}, of shape {self._ports[name].shape}, has several rows for "
                "each of the batch. To choose among its own rows, pass batch_axis="
            )
        if axis is None and name in self._recorded:
            axis = self._recorded[name].batch_axis
        free = [i for i, dim in enumerate(self._ports[name].shape) if not isinstance(dim, int)]
        if axis is None and len(free) != 1:
            raise ValueError(
                f"the batch axis of the state {name!r}, of shape {value.shape}, is not clear: "
                f"the candidates are {free or list(range(value.ndim))}. Pass batch_axis="
            )
        if axis is not None and not -value.ndim <= axis < value.ndim:
            raise ValueError(
                f"the state {name!r}, of shape {value.shape}, has no batch axis {axis}"
            )
        return int(free[0] if axis is None else axis % value.ndim)

    def _run(
        self, feeds: Mapping[str, Any], options: ort.RunOptions | None = None
    ) -> dict[str, Any]:
        return dict(
            zip(
                self._output_names,
                self._session.run(self._output_names, dict(feeds), options),
                strict=True,
            )
        )

    def _without_state(self, results: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in results.items() if name not in self._pairs.values()}

    def _start(self, inputs: Mapping[str, Any]) -> None:
        given = self._initial | self._restored
        names = list(
            dict.fromkeys([*self._pairs, *given, *(n for n in self._required if n not in inputs)])
        )
        for name in names:
            if name in inputs:
                raise ValueError(f"{name!r} has an initial state, so a step must not give it")
            if name not in self._pairs and name not in self._recorded and not self._infers_pairs:
                raise ValueError(f"the step lacks input {name!r}, which state= does not name")
        self._values, self._pairs = zero_states(
            self._session,
            names,
            inputs,
            {name: value.copy() for name, value in given.items()},
            lambda feeds: self._run(feeds, self._quiet),
            lambda states, outputs: pair_states(states, outputs, self._pairs, self._recorded),
        )
        self._infers_pairs, self._restored, self._is_fresh = False, {}, not self._restored

    def _step_without_frames(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        def with_frames(count: int) -> dict[str, Any]:
            return {
                name: np.zeros([size or count for size in value.shape], value.dtype)
                if 0 in np.shape(value)
                else value
                for name, value in inputs.items()
            }

        try:
            if self._values is None or self._is_fresh:
                self._start(with_frames(1))
                self._last_shapes = None
            state = self._current()
            # The axes that grow with the frames are empty. A Loop of no steps forgets the others.
            one, two = (
                self._without_state(self._run({**with_frames(n), **state}, self._quiet))
                for n in (1, 2)
            )
        except Exception:
            return {}  # the model takes frames of certain sizes only
        outputs = {}
        # ORT's own GRU aborts the process if it has no steps, and many Reshapes fail.
        if replaces_standard_ops(self._session.get_session_options()):
            with contextlib.suppress(Exception):
                outputs = self._without_state(self._run({**inputs, **state}, self._quiet))
        return outputs | {
            name: np.zeros(
                np.where(np.equal(value.shape, two[name].shape), value.shape, 0), value.dtype
            )
            for name, value in one.items()
            if np.shape(value) != np.shape(two[name])
        }
