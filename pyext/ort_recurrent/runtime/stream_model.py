"""A session as a stream sees it: its inputs and outputs, and what they say of the state."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import ArrayLike, NDArray

from ort_recurrent.base import state_metadata
from ort_recurrent.base.timing_metadata import read_timing

Arrays = dict[str, NDArray[Any]]

_FATAL_ONLY = 4  # one of ORT's log levels


def copies_of(arrays: Arrays) -> Arrays:
    return {name: value.copy() for name, value in arrays.items()}


def dtype_of(port: ort.NodeArg) -> np.dtype[Any]:
    name = port.type.removeprefix("tensor(").removesuffix(")")
    try:
        return np.dtype({"float": "float32", "string": "object"}.get(name, name))
    except TypeError:
        raise ValueError(f"{port.name!r} is of type {port.type}, which NumPy cannot hold") from None


def multiple_in(dim: object) -> tuple[int, str] | None:
    """Return (2, "batch") for an axis named "2*batch"."""
    found = re.fullmatch(r"([1-9][0-9]{0,5})\*(.+)", dim) if isinstance(dim, str) else None
    return (int(found[1]), found[2]) if found else None


def _fits(shape: tuple[int, ...], declared: list[Any]) -> bool:
    if not declared:  # ORT reports an unknown rank as it does a scalar's
        return True
    if len(declared) != len(shape):
        return False
    sizes = zip(declared, shape, strict=True)
    return all(dim == size for dim, size in sizes if isinstance(dim, int))


class StreamModel:
    def __init__(self, session: ort.InferenceSession) -> None:
        self.session = session
        self.required = [port.name for port in session.get_inputs()]
        self.ports = {
            port.name: port
            for port in (*session.get_inputs(), *session.get_overridable_initializers())
        }
        self.output_names = [port.name for port in session.get_outputs()]
        self.echoed_inputs = [name for name in self.output_names if name in self.ports]
        metadata = session._sess.model_meta.custom_metadata_map
        self.has_record = state_metadata.KEY in metadata
        self.recorded = state_metadata.read_pairs(metadata)
        self.timing = read_timing(metadata)

    def run(
        self, feeds: Mapping[str, Any], options: ort.RunOptions | None = None
    ) -> dict[str, Any]:
        values = self.session.run(self.output_names, dict(feeds), options)
        results = dict(zip(self.output_names, values, strict=True))
        for name in self.echoed_inputs:
            if isinstance(results[name], np.ndarray):
                results[name] = results[name].copy()  # it may share the input's memory
        return results

    def run_trial(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Like `run`, but ORT does not log a failure."""
        quiet = ort.RunOptions()
        quiet.log_severity_level = _FATAL_ONLY
        return self.run(feeds, quiet)

    def try_run(self, feeds: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return None if the run fails, for a caller who has another way to the cause."""
        try:
            return self.run_trial(feeds)
        except Exception:  # ORT's errors have no narrower base
            return None

    def checked_inputs(self, inputs: Mapping[str, Any], state: Collection[str]) -> dict[str, Any]:
        checked = {}
        for name, value in inputs.items():
            if name not in self.ports or name in state:
                raise ValueError(f"{name!r} is state, or is not an input of the model")
            checked[name] = value.numpy() if isinstance(value, ort.OrtValue) else value
        return checked

    def checked_state(self, state: Mapping[str, ArrayLike]) -> Arrays:
        """Return new arrays of the inputs' types."""
        arrays = {}
        for name, value in state.items():
            if name not in self.ports:
                raise ValueError(
                    f"{name!r} is not an input of the model, whose inputs are {self.required}"
                )
            port = self.ports[name]
            array = np.array(value, dtype_of(port), order="C")
            if not _fits(array.shape, port.shape):
                raise ValueError(
                    f"the state {name!r} must have shape {port.shape}, but has {array.shape}"
                )
            arrays[name] = array
        return arrays

    def batch_axis(
        self, name: str, value: NDArray[Any], chosen: int | Mapping[str, int] | None
    ) -> int:
        """Return the axis of a state's rows. ``chosen`` is what the caller said."""
        axis = chosen.get(name) if isinstance(chosen, Mapping) else chosen
        if axis is None:
            axis = self._own_batch_axis(name, value)
        if not -value.ndim <= axis < value.ndim:
            raise ValueError(
                f"the state {name!r}, of shape {value.shape}, has no batch axis {axis}"
            )
        return axis % value.ndim

    def _own_batch_axis(self, name: str, value: NDArray[Any]) -> int:
        declared = self.ports[name].shape
        if any(multiple_in(dim) for dim in declared):
            raise ValueError(
                f"the state {name!r}, of shape {declared}, has several rows for each of the "
                "batch. To choose among its own rows, pass batch_axis="
            )
        recorded = self.recorded.get(name)
        if recorded is not None and recorded.batch_axis is not None:
            return recorded.batch_axis
        free = [axis for axis, dim in enumerate(declared) if not isinstance(dim, int)]
        if len(free) != 1:
            raise ValueError(
                f"the batch axis of the state {name!r}, of shape {value.shape}, is not clear: "
                f"the candidates are {free or list(range(value.ndim))}. Pass batch_axis="
            )
        return free[0]
