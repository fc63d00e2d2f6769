"""A stream's step once its shapes repeat: every tensor in a buffer that ORT is bound to."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnxruntime as ort

from ort_recurrent.stream_setup import Arrays


class BoundStep:
    """There are two sets of state. A step reads one and writes the other, so if it fails the first
    is still whole."""

    @staticmethod
    def can_hold(session: ort.InferenceSession, tensors: Iterable[Any]) -> bool:
        """Return whether every tensor is a plain array of numbers, for the CPU."""
        return session.get_providers()[0] == "CPUExecutionProvider" and all(
            isinstance(a, np.ndarray) and a.dtype.kind in "biuf" and a.dtype.isnative and a.size
            for a in tensors
        )

    def __init__(
        self,
        session: ort.InferenceSession,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any],
        state: Arrays,
        pairs: Mapping[str, str],
    ) -> None:
        def buffers(like: Mapping[str, Any]) -> Arrays:
            return {name: np.empty(value.shape, value.dtype) for name, value in like.items()}

        self._run = session.run_with_iobinding
        self._inputs, self._outputs = buffers(inputs), buffers(outputs)
        # Two inputs may be fed from one output, and then share its buffer.
        by_output = {pairs[name]: value for name, value in state.items()}
        sides = by_output, buffers(by_output)
        self._states = [{name: side[pairs[name]] for name in state} for side in sides]
        self._bindings = [session.io_binding(), session.io_binding()]
        self._turn = 0
        for binding, before, after in zip(
            self._bindings, self._states, reversed(sides), strict=True
        ):
            for bind, arrays in (
                (binding.bind_input, self._inputs | before),
                (binding.bind_output, self._outputs | after),
            ):
                for name, array in arrays.items():
                    bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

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
        return {name: buffer.copy() for name, buffer in self._outputs.items()}
