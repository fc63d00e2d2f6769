"""The fast paths of streams and pools: steps in which every tensor is a buffer bound to ORT.

Once shapes repeat, a step allocates and converts nothing, and runs in C++ (pyext/stepper.h).
"""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import onnxruntime as ort

from ort_recurrent._core import BoundRun, PoolRows, RowStepper, Stepper, Transition
from ort_recurrent.runtime.session_options import runs_on_cpu
from ort_recurrent.runtime.sessions.internals import direct_run, kept_on
from ort_recurrent.runtime.streams.model import (
    Arrays,
    StreamModel,
    overrides,
    quiet_run_options,
    without_state,
)
from ort_recurrent.runtime.streams.repeated import Rows
from ort_recurrent.runtime.streams.source import draws

_CACHE_LINE = 64
# A binding holds little, but a pool of many callers may meet every count of them.
_MAX_BINDINGS = 256
# A stream's turn after a reset. It reads the same buffers as turn 0.
AT_START = 2

# Returns a run on the buffers of the inputs with rows, the other inputs, and the outputs.
BindRows = Callable[[Arrays, Arrays, Arrays], BoundRun]


def aligned_buffer(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """Return an empty array that starts at a cache line.

    NumPy aligns to 16 bytes only, and a vector that straddles two lines costs double.
    """
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + _CACHE_LINE, np.uint8)
    start = -room.ctypes.data % _CACHE_LINE
    return room[start : start + size].view(dtype).reshape(shape)


def is_bindable(tensor: Any) -> bool:
    """Return whether ORT can be bound to a value: an array of numbers that is not empty."""
    if not isinstance(tensor, np.ndarray):
        return False
    return tensor.dtype.kind in "biuf" and tensor.dtype.isnative and tensor.size > 0


def bound_call(
    session: ort.InferenceSession, inputs: Mapping[str, Any], outputs: Mapping[str, Any]
) -> Callable[[], None]:
    """Return a call of the session on these arrays, which the caller must keep alive."""
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    for name, array in outputs.items():
        binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    # A run fails if an output outgrows its buffer, and the step then succeeds in the plain way.
    quiet = quiet_run_options()
    if overrides(session, "run_with_iobinding"):  # a subclass must see every run
        return partial(session.run_with_iobinding, binding, quiet)
    return direct_run(session, binding, quiet)


def run_of(call: Callable[[], None]) -> BoundRun:
    """Return a run that always makes this call."""
    return BoundRun(call, [], [], True)


def bind(
    session: ort.InferenceSession, inputs: Mapping[str, Any], outputs: Mapping[str, Any]
) -> BoundRun:
    """Return a `bound_call` as a run, which skips ORT where it can."""
    run = bound_call(session, inputs, outputs)
    options = session.get_session_options()
    is_watched = overrides(session, "run_with_iobinding") or options.enable_profiling
    if is_watched or not kept_on(session).is_one_node:
        return run_of(run)
    has_threads = options.intra_op_num_threads != 1 or not options.use_per_session_threads
    return BoundRun(run, [*inputs.items()], [*outputs.items()], has_threads)


def _buffers_like(arrays: Mapping[str, Any]) -> Arrays:
    return {name: aligned_buffer(array.shape, array.dtype) for name, array in arrays.items()}


def _aligned_copies(arrays: Mapping[str, Any]) -> Arrays:
    copies = _buffers_like(arrays)
    copy_into(copies, arrays)
    return copies


def copy_into(buffers: Arrays, arrays: Mapping[str, Any]) -> None:
    """Fill each buffer from the array of its name."""
    for name, buffer in buffers.items():
        buffer[...] = arrays[name]


def _buffers_in_one_block(arrays: Arrays) -> tuple[Any, Arrays]:
    """Return a block of bytes, and a buffer in it for each array, so that one call fills all."""
    sizes = [-(-array.nbytes // _CACHE_LINE) * _CACHE_LINE for array in arrays.values()]
    block, buffers, start = aligned_buffer((sum(sizes),), np.dtype(np.uint8)), {}, 0
    for (name, array), size in zip(arrays.items(), sizes, strict=True):
        buffers[name] = block[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        start += size
    return block, buffers


def _shapes_follow_inputs(model: StreamModel, outputs: Mapping[str, Any]) -> bool:
    """Return whether the model declares each size of these outputs as a number or an input's."""
    named = {dim for port in model.ports.values() for dim in port.shape if dim}
    ports = [port for port in model.session.get_outputs() if port.name in outputs]
    if any(not port.shape and outputs[port.name].ndim for port in ports):
        return False  # ORT reports an unknown rank as it does a scalar's
    return all(isinstance(dim, int) or dim in named for port in ports for dim in port.shape)


def _receivers(after: Arrays, pairs: Mapping[str, str]) -> tuple[Arrays, list[tuple[Any, Any]]]:
    """Return the buffers of the next state that a run writes, by output, and copies for the rest.

    An output may feed several inputs. Each copy is the buffer to write, then the one to read.
    """
    receivers = {output: name for name, output in pairs.items()}
    written = {output: after[name] for output, name in receivers.items()}
    followers = [name for name, output in pairs.items() if name != receivers[output]]
    return written, [(after[name], written[pairs[name]]) for name in followers]


class BoundStep:
    """Buffers for a stream's inputs, its outputs, and two sets of its state.

    A step reads the set that `turn` names, and writes the other. It takes effect only when the
    caller sets `turn` to `~turn & 1`, so one that fails or is interrupted leaves the state whole.
    """

    @staticmethod
    def can_hold(model: StreamModel, tensors: Iterable[Any], outputs: Mapping[str, Any]) -> bool:
        """Return whether a step with these tensors can be bound. ``outputs`` are not state."""
        if model.echoed_inputs:  # ORT never writes a bound output that is also an input
            return False
        if overrides(model.session, "run"):
            return False
        if not runs_on_cpu(model.session.get_providers()) or not all(map(is_bindable, tensors)):
            return False
        # A step whose output does not fit its buffer runs again, which would take further draws.
        return _shapes_follow_inputs(model, outputs) or not draws(model.session)

    def __init__(
        self,
        model: StreamModel,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any],
        state: Arrays,
        pairs: Mapping[str, str],
    ) -> None:
        self.turn = 0
        self._first_block, first_state = _buffers_in_one_block(state)
        self._start_block: Any = None  # that block at the start, unless it is all zeros
        self._states = [first_state, _buffers_like(state)]
        copy_into(first_state, state)
        output_buffers, first = _buffers_like(outputs), _aligned_copies(inputs)
        # `flush` needs the last good step's inputs, which a failed step must not overwrite.
        is_flushed = model.timing is not None and model.timing.flush is not None
        self._inputs = [first, _aligned_copies(inputs) if is_flushed else first]

        steppers = []
        for turn, given in enumerate(self._inputs):
            written, copies = _receivers(self._states[turn ^ 1], pairs)
            run = bind(model.session, given | self._states[turn], output_buffers | written)
            transition = Transition(run, copies)
            steppers.append(Stepper([*given.items()], [*output_buffers.items()], transition))
        steppers.append(steppers[0])  # for AT_START
        # By turn. They return None if the step does not fit the buffers.
        self.steps = [stepper.try_step for stepper in steppers]
        self.clips_of_one = [stepper.try_clip_of_one for stepper in steppers]

    @property
    def state(self) -> Arrays:
        """The buffers that hold the present state."""
        return self._states[self.turn & 1]

    @property
    def last_inputs(self) -> Arrays:
        """The inputs of the last step that succeeded, if the model can be flushed."""
        return self._inputs[~self.turn & 1]

    def advance_to(self, state: Arrays, inputs: Arrays | None = None) -> None:
        """Take a state that was computed elsewhere, as if by a step on these inputs."""
        if inputs:
            copy_into(self._inputs[self.turn & 1], inputs)
        copy_into(self._states[~self.turn & 1], state)
        self.turn = ~self.turn & 1

    def restart(self, initial: Arrays) -> None:
        """Make the state zero but for ``initial``, which must be the same in every call."""
        if not initial:
            self._first_block.fill(0)
        else:
            if self._start_block is None:
                block, start = _buffers_in_one_block(self._states[0])
                block.fill(0)
                copy_into({name: start[name] for name in initial}, initial)
                self._start_block = block
            self._first_block[...] = self._start_block
        self.turn = AT_START


class BoundRows:
    """A pool's buffers for up to a power of two of callers, and a binding for each count."""

    def __init__(
        self,
        bind_rows: BindRows,
        rows: Rows,
        results: Mapping[str, Any],
        pairs: Mapping[str, str],
    ) -> None:
        """``results`` are the outputs, with the states, of a step on ``rows``."""
        count = len(next(iter(results.values())))
        self._capacity = 1 << (count - 1).bit_length()
        self._bind_rows, self._pairs = bind_rows, pairs
        self._varying = {name: self._rows_like(rows.arrays[name]) for name in rows.varying}
        self._shared = {
            name: aligned_buffer(array.shape, array.dtype)
            for name, array in rows.arrays.items()
            if name not in rows.varying
        }
        self._outputs = {
            name: self._rows_like(array) for name, array in without_state(results, pairs).items()
        }
        self._sides = [
            {name: self._rows_like(results[output]) for name, output in pairs.items()}
            for _ in range(2)
        ]
        self._rows = PoolRows([self._views_of(side) for side in self._sides])
        self._steppers: dict[int, RowStepper] = {}
        # What the buffers are for, apart from the number of callers.
        self.form = [
            {name: array.shape[1:] for name, array in {**self._varying, **results}.items()},
            {name: buffer.shape for name, buffer in self._shared.items()},
        ]

    def stepper_for(self, count: int) -> RowStepper | None:
        """Return the stepper for this many callers, or None if the buffers are too small."""
        stepper = self._steppers.get(count)
        if stepper is None and 0 < count <= self._capacity:
            if len(self._steppers) == _MAX_BINDINGS:
                del self._steppers[next(iter(self._steppers))]
            stepper = self._steppers[count] = self._stepper(count)
        return stepper

    def _rows_like(self, array: Any) -> Any:
        return aligned_buffer((self._capacity, *array.shape[1:]), array.dtype)

    def _views_of(self, states: Arrays) -> list[list[Any]]:
        return [[buffer[row, ...] for buffer in states.values()] for row in range(self._capacity)]

    def _stepper(self, count: int) -> RowStepper:
        def first_rows(buffers: Arrays) -> Arrays:
            return {name: buffer[:count] for name, buffer in buffers.items()}

        varying, outputs = first_rows(self._varying), first_rows(self._outputs)
        transitions = []
        for before, after in self._sides, self._sides[::-1]:
            written, copies = _receivers(first_rows(after), self._pairs)
            run = self._bind_rows(varying | first_rows(before), self._shared, outputs | written)
            transitions.append(Transition(run, copies))
        inputs = varying | self._shared
        return RowStepper([*inputs.items()], [*outputs.items()], self._rows, transitions)
