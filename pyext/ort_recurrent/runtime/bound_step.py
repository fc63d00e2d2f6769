"""A stream's step once its shapes repeat: every tensor in a buffer that ORT is bound to."""

from collections.abc import Iterable, Mapping
from typing import Any

import onnxruntime as ort

from ort_recurrent._core import Stepper
from ort_recurrent.base.providers import runs_on_cpu
from ort_recurrent.runtime.buffers import aligned_buffer, bind, is_bindable
from ort_recurrent.runtime.stream_model import Arrays, StreamModel


def _buffers_like(arrays: Mapping[str, Any]) -> Arrays:
    return {name: aligned_buffer(array.shape, array.dtype) for name, array in arrays.items()}


def _aligned_copies(arrays: Arrays) -> Arrays:
    copies = _buffers_like(arrays)
    for name, array in arrays.items():
        copies[name][...] = array
    return copies


class BoundStep:
    """There are two sets of state. A step reads one and writes the other, so if it fails the first
    is still whole."""

    @staticmethod
    def can_hold(model: StreamModel, tensors: Iterable[Any]) -> bool:
        """Return whether every tensor is a plain array of numbers, for the CPU."""
        if model.echoed_inputs:  # ORT never writes a bound output that is also an input
            return False
        return runs_on_cpu(model.session.get_providers()) and all(map(is_bindable, tensors))

    def __init__(
        self,
        session: ort.InferenceSession,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any],
        state: Arrays,
        pairs: Mapping[str, str],
    ) -> None:
        input_buffers, output_buffers = _buffers_like(inputs), _buffers_like(outputs)
        self.inputs = input_buffers  # those of the last step
        for name, buffer in input_buffers.items():
            buffer[...] = inputs[name]
        self._states = [_aligned_copies(state), _buffers_like(state)]

        # An output may feed several inputs. ORT writes one, and the others get copies.
        receivers = {output: name for name, output in pairs.items()}
        turns = []
        for before, after in (self._states, self._states[::-1]):
            written = {output: after[name] for output, name in receivers.items()}
            run = bind(session, input_buffers | before, output_buffers | written)
            followers = [name for name, output in pairs.items() if name != receivers[output]]
            turns.append((run, [(after[name], written[pairs[name]]) for name in followers]))

        self._stepper = Stepper([*input_buffers.items()], [*output_buffers.items()], turns)
        # These return None, and keep the state, if the step does not fit the buffers or fails.
        self.try_step = self._stepper.try_step
        self.try_clip_of_one = self._stepper.try_clip_of_one

    @property
    def state(self) -> Arrays:
        return self._states[self._stepper.turn]
