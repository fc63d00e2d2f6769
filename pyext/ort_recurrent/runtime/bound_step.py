"""A stream's step once its shapes repeat: every tensor in a buffer that ORT is bound to."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnxruntime as ort

from ort_recurrent.base.providers import runs_on_cpu
from ort_recurrent.runtime.stream_model import Arrays, StreamModel, copies_of


def _buffers_like(arrays: Mapping[str, Any]) -> Arrays:
    return {name: np.empty(value.shape, value.dtype) for name, value in arrays.items()}


def _is_plain(tensor: Any) -> bool:
    if not isinstance(tensor, np.ndarray):
        return False
    return tensor.dtype.kind in "biuf" and tensor.dtype.isnative and tensor.size > 0


class BoundStep:
    """There are two sets of state. A step reads one and writes the other, so if it fails the first
    is still whole."""

    @staticmethod
    def can_hold(model: StreamModel, tensors: Iterable[Any]) -> bool:
        """Return whether every tensor is a plain array of numbers, for the CPU."""
        if model.echoed_inputs:  # ORT never writes a bound output that is also an input
            return False
        return runs_on_cpu(model.session.get_providers()) and all(map(_is_plain, tensors))

    def __init__(
        self,
        session: ort.InferenceSession,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any],
        state: Arrays,
        pairs: Mapping[str, str],
    ) -> None:
        self._run = session.run_with_iobinding
        self._inputs = _buffers_like(inputs)
        self._outputs = _buffers_like(outputs)
        self._states = [copies_of(state), _buffers_like(state)]
        self._turn = 0

        # An output may feed several inputs. ORT writes one, and the others get copies.
        receivers = {output: name for name, output in pairs.items()}
        self._followers = [
            (name, receivers[output]) for name, output in pairs.items() if name != receivers[output]
        ]
        self._bindings = []
        for before, after in (self._states, self._states[::-1]):
            binding = session.io_binding()
            written = {output: after[name] for output, name in receivers.items()}
            for name, array in (self._inputs | before).items():
                binding.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
            for name, array in (self._outputs | written).items():
                binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
            self._bindings.append(binding)

    @property
    def state(self) -> Arrays:
        return self._states[self._turn]

    def try_step(self, inputs: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return None, with the state unchanged, if the step does not fit the buffers or fails."""
        try:
            if len(inputs) != len(self._inputs):
                return None
            for name, buffer in self._inputs.items():
                value = inputs[name]
                if value.shape != buffer.shape or value.dtype != buffer.dtype:
                    return None
                buffer[...] = value
            self._run(self._bindings[self._turn])
        except Exception:
            return None  # an ordinary run will give the result, or ORT's usual error
        self._turn ^= 1
        for follower, receiver in self._followers:
            self.state[follower][...] = self.state[receiver]
        return {name: buffer.copy() for name, buffer in self._outputs.items()}
