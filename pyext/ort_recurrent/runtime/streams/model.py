"""A session as a stream sees it: its inputs and outputs, and what they say of the state."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import ArrayLike, NDArray

from ort_recurrent.base import state_metadata
from ort_recurrent.base.interrupts import ignoring, reraise_interrupt
from ort_recurrent.base.probe_options import FATAL_ONLY
from ort_recurrent.base.timing_metadata import read_time_axes, read_timing
from ort_recurrent.runtime.sessions.internals import copy_with_core, core_of
from ort_recurrent.runtime.streams.source import core_for_trials, metadata_of

Arrays = dict[str, NDArray[Any]]

_ORTS_OWN_METHODS = {
    name: getattr(ort.InferenceSession, name) for name in ("run", "run_with_iobinding")
}


def overrides(session: ort.InferenceSession, method: str) -> bool:
    """Return whether the session's `run` or `run_with_iobinding` is not ORT's own."""
    return getattr(getattr(session, method), "__func__", None) is not _ORTS_OWN_METHODS[method]


def quiet_run_options() -> ort.RunOptions:
    """Return options with which ORT does not log a failure."""
    options = ort.RunOptions()
    options.log_severity_level = FATAL_ONLY
    return options


def copies_of(arrays: Arrays) -> Arrays:
    """Return a copy of each array."""
    return {name: value.copy() for name, value in arrays.items()}


def without_state(results: Mapping[str, Any], pairs: Mapping[str, str]) -> dict[str, Any]:
    """Return the results that go to the caller: those that feed no state."""
    return {name: value for name, value in results.items() if name not in pairs.values()}


def input_ports(session: ort.InferenceSession) -> dict[str, ort.NodeArg]:
    """Return the session's inputs by name, with the initializers that a run may override."""
    ports = (*session.get_inputs(), *session.get_overridable_initializers())
    return {port.name: port for port in ports}


def dtype_of(port: ort.NodeArg) -> np.dtype[Any]:
    """Return a port's NumPy type. Raises ValueError if there is none, as for a sequence."""
    name = port.type.removeprefix("tensor(").removesuffix(")")
    try:
        return np.dtype({"float": "float32", "string": "object"}.get(name, name))
    except TypeError as error:
        reraise_interrupt(error)
        raise ValueError(f"{port.name!r} is of type {port.type}, which NumPy cannot hold") from None


def multiple_in(dim: object) -> tuple[int, str] | None:
    """Split an axis's name into a factor and a name: "2*batch" gives (2, "batch")."""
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
    """A session's ports and metadata, and the ways to run it with results by name."""

    def __init__(self, session: ort.InferenceSession) -> None:
        self.session = session
        self.required = [port.name for port in session.get_inputs()]
        self.ports = input_ports(session)
        self.optional = frozenset(self.ports.keys() - self.required)
        self.output_names = [port.name for port in session.get_outputs()]
        self.echoed_inputs = [name for name in self.output_names if name in self.ports]
        self._forms: dict[str, tuple[np.dtype[Any], int]] = {}
        metadata = metadata_of(session)
        self.has_record = state_metadata.KEY in metadata
        self.recorded = state_metadata.read_pairs(metadata)
        self.timing = read_timing(metadata)
        self.is_late = self.timing is not None and self.timing.is_late
        axes = read_time_axes(metadata)
        self.time_axes = axes if axes and axes.keys() <= self.ports.keys() else None

    def form_of(self, name: str) -> tuple[np.dtype[Any], int]:
        """Return an input's type and declared rank, which ORT is slow to tell."""
        if name not in self._forms:
            self._forms[name] = dtype_of(self.ports[name]), len(self.ports[name].shape)
        return self._forms[name]

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Run the session, and return every output by name."""
        return self._by_name(self.session.run(self.output_names, dict(feeds)))

    def has_fixed_shape(self, name: str) -> bool:
        return all(isinstance(dim, int) for dim in self.ports[name].shape)

    def takes(self, name: str, shape: tuple[int, ...]) -> bool:
        """Return whether an input may have this shape."""
        return _fits(shape, self.ports[name].shape)

    def gives_new_state(self, pairs: Mapping[str, str]) -> bool:
        """Return whether a run gives each state an array that nothing else holds."""
        return len(set(pairs.values())) == len(pairs) and not overrides(self.session, "run")

    def run_trial(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Run the model only to learn from it. It logs no failure, and the session is unchanged."""
        core = core_for_trials(self.session)
        arguments = self.output_names, dict(feeds), quiet_run_options()
        try:
            return self._by_name(core.run(*arguments))
        except Exception as error:  # ORT's errors have no narrower base
            reraise_interrupt(error)
            if not overrides(self.session, "run"):
                raise
        # The subclass may be needed to convert the inputs. What it keeps goes to a copy.
        stand_in = copy_with_core(self.session, core)
        if core is not core_of(self.session):
            vars(stand_in).pop("run", None)  # a wrapper on the instance would take its draws
        return self._by_name(stand_in.run(*arguments))

    def try_run(self, feeds: Mapping[str, Any]) -> dict[str, Any] | None:
        """Run many steps at once, or return None if it fails: single steps then give the cause."""
        with ignoring(Exception):  # ORT's errors have no narrower base
            values = self.session.run(self.output_names, dict(feeds), quiet_run_options())
            return self._by_name(values)
        return None

    def for_trials(self) -> "StreamModel":
        """Return the same model, with every run a trial."""
        twin = copy.copy(self)
        vars(twin)["run"] = self.run_trial
        return twin

    def given_pairs(self, state: Mapping[str, str] | None) -> dict[str, str] | None:
        """Check the caller's ``state=``, and return the output for each input that it names."""
        if state is None:
            return None
        return state_metadata.from_user(state, self.ports, self.output_names, "state=")

    def _by_name(self, values: list[Any]) -> dict[str, Any]:
        results = dict(zip(self.output_names, values, strict=True))
        for name in self.echoed_inputs:
            if isinstance(results[name], np.ndarray):
                results[name] = results[name].copy()  # it may share the input's memory
        return results

    def checked_state(self, state: Mapping[str, ArrayLike]) -> Arrays:
        """Check a state that the caller gave, and return it as new arrays of the inputs' types."""
        arrays = {}
        for name, value in state.items():
            if name not in self.ports:
                raise ValueError(
                    f"{name!r} is not an input of the model, whose inputs are {self.required}"
                )
            port = self.ports[name]
            array = np.array(value, dtype_of(port), order="C")
            if not self.takes(name, array.shape):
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
