"""A pool's step once its shapes are known: every tensor in a buffer that ORT is bound to."""

from collections.abc import Mapping
from typing import Any

import onnxruntime as ort

from ort_recurrent._core import RowStepper
from ort_recurrent.runtime.buffers import Buffers, aligned_buffer, bind
from ort_recurrent.runtime.repeated import Rows

# A binding holds little, but a pool of many callers may meet every count of them.
_MAX_BINDINGS = 256


class BoundRows:
    """Buffers for up to `capacity` callers, and a binding for each count of them."""

    def __init__(
        self,
        session: ort.InferenceSession,
        rows: Rows,
        results: Mapping[str, Any],
        pairs: Mapping[str, str],
    ) -> None:
        """``results`` are the outputs, with the states, of a step of the session on ``rows``."""
        count = len(next(iter(results.values())))
        self._capacity = 1 << (count - 1).bit_length()
        self._session, self._pairs = session, pairs
        self._varying = {name: self._rows_like(rows.arrays[name]) for name in rows.varying}
        self._shared = {
            name: aligned_buffer(array.shape, array.dtype)
            for name, array in rows.arrays.items()
            if name not in rows.varying
        }
        self._states = {name: self._rows_like(results[output]) for name, output in pairs.items()}
        self._results = {name: self._rows_like(array) for name, array in results.items()}
        self._steppers: dict[int, RowStepper] = {}
        # What the buffers are for, apart from the number of callers.
        self.form = [
            {name: buffer.shape[1:] for name, buffer in (self._varying | self._results).items()},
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

    def _stepper(self, count: int) -> RowStepper:
        def first_rows(buffers: Buffers) -> Buffers:
            return {name: buffer[:count] for name, buffer in buffers.items()}

        inputs = first_rows(self._varying) | self._shared
        states, results = first_rows(self._states), first_rows(self._results)
        return RowStepper(
            list(inputs.items()),
            [each for each in results.items() if each[0] not in self._pairs.values()],
            bind(self._session, inputs | states, results),
            [(states[name], results[output]) for name, output in self._pairs.items()],
        )
