"""A stream's step once its shapes repeat: every tensor in a buffer that ORT is bound to."""

from collections.abc import Iterable, Mapping
from typing import Any

from ort_recurrent._core import Stepper
from ort_recurrent.base.providers import runs_on_cpu
from ort_recurrent.runtime.buffers import aligned_buffer, bind, is_bindable
from ort_recurrent.runtime.stream_model import Arrays, StreamModel, overrides
from ort_recurrent.runtime.stream_source import draws


def _buffers_like(arrays: Mapping[str, Any]) -> Arrays:
    return {name: aligned_buffer(array.shape, array.dtype) for name, array in arrays.items()}


def _aligned_copies(arrays: Mapping[str, Any]) -> Arrays:
    copies = _buffers_like(arrays)
    for name, array in arrays.items():
        copies[name][...] = array
    return copies


def _shapes_follow_inputs(model: StreamModel, outputs: Mapping[str, Any]) -> bool:
    """Return whether the model declares each size of these outputs as a number or an input's."""
    named = {dim for port in model.ports.values() for dim in port.shape if dim}
    ports = [port for port in model.session.get_outputs() if port.name in outputs]
    if any(not port.shape and outputs[port.name].ndim for port in ports):
        return False  # ORT reports an unknown rank as it does a scalar's
    return all(isinstance(dim, int) or dim in named for port in ports for dim in port.shape)


class BoundStep:
    """Buffers for a stream's inputs, its outputs, and two sets of its state.

    A step reads the set that `turn` names, and writes the other. It takes effect only when the
    caller changes `turn`, so one that fails or is interrupted leaves the state whole.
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
        self._states = [_aligned_copies(state), _buffers_like(state)]
        output_buffers, first = _buffers_like(outputs), _aligned_copies(inputs)
        # `flush` needs the last good step's inputs, which a failed step must not overwrite.
        is_flushed = model.timing is not None and model.timing.flush is not None
        self._inputs = [first, _aligned_copies(inputs) if is_flushed else first]

        # An output may feed several inputs. ORT writes one, and the others get copies.
        receivers = {output: name for name, output in pairs.items()}
        followers = [name for name, output in pairs.items() if name != receivers[output]]
        steppers = []
        for turn, given in enumerate(self._inputs):
            before, after = self._states[turn], self._states[turn ^ 1]
            written = {output: after[name] for output, name in receivers.items()}
            run = bind(model.session, given | before, output_buffers | written)
            copies = [(after[name], written[pairs[name]]) for name in followers]
            steppers.append(Stepper([*given.items()], [*output_buffers.items()], run, copies))
        # By turn. They return None if the step does not fit the buffers.
        self.steps = [stepper.try_step for stepper in steppers]
        self.clips_of_one = [stepper.try_clip_of_one for stepper in steppers]

    @property
    def state(self) -> Arrays:
        return self._states[self.turn]

    @property
    def last_inputs(self) -> Arrays:
        return self._inputs[self.turn ^ 1]

    def advance_to(self, state: Arrays) -> None:
        for name, buffer in self._states[self.turn ^ 1].items():
            buffer[...] = state[name]
        self.turn ^= 1
