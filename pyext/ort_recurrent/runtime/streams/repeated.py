"""Runs a session's step for many frames or callers in one call, through a derived session."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime as ort

from ort_recurrent.base.interrupts import reraise_interrupt
from ort_recurrent.base.messages import log_slow, report_bug
from ort_recurrent.runtime.sessions.derived import derived_session
from ort_recurrent.runtime.streams.model import Arrays, StreamModel, overrides
from ort_recurrent.runtime.streams.source import StaysSlow

if TYPE_CHECKING:
    import onnx

_ARRAYS = np.ndarray, np.generic


class RepeatedSteps:
    """The derived sessions that repeat one session's step, each made when first wanted."""

    def __init__(self, session: ort.InferenceSession, axis_name: str) -> None:
        self._session, self.axis_name = session, axis_name
        self._models: dict[tuple[str, ...], StreamModel | None] = {}

    def model(self, varying: Sequence[str], carried: Mapping[str, str]) -> StreamModel | None:
        """Return a model that takes rows of the ``varying`` inputs, or None, having logged why.

        ``carried`` are the state pairs that go from row to row, and must be the same in every call.
        """
        names = tuple(sorted(varying))
        if names not in self._models:
            try:
                self._models[names] = self.derive(names, carried)
            except StaysSlow as reason:
                log_slow(f"the {self.axis_name}", str(reason))
                self._models[names] = None
        return self._models[names]

    def is_slow(self, varying: Sequence[str]) -> bool:
        """Return whether `model` has already returned None for these inputs."""
        return self._models.get(tuple(sorted(varying)), self) is None

    def derive(
        self,
        varying: Sequence[str],
        carried: Mapping[str, str],
        scalars: Sequence[str] | None = None,
    ) -> StreamModel:
        """Return a repeated model, or raise StaysSlow.

        With ``scalars``, the inputs of rank 0, it is repeated by stages and not as one program.
        """

        def repeated(model: onnx.ModelProto) -> onnx.ModelProto:
            from ort_recurrent.compiler.graph.nodes import Declined
            from ort_recurrent.compiler.repetition.by_ports import Repetition, repeated_program
            from ort_recurrent.compiler.repetition.by_stages import repeated_stages

            repetition = Repetition(self.axis_name, varying, carried)
            try:
                if scalars is None:
                    return repeated_program(model, repetition)
                return repeated_stages(model, repetition, scalars)
            except Declined as declined:
                raise StaysSlow(str(declined)) from None

        if overrides(self._session, "run"):
            raise StaysSlow("the session has a run method of its own, which must see every step")
        key = json.dumps([self.axis_name, varying, carried, scalars], sort_keys=True)
        try:
            session = derived_session(self._session, key, repeated)
        except (StaysSlow, MemoryError):
            raise
        except Exception as error:
            reraise_interrupt(error)
            raise StaysSlow(report_bug(error)) from None
        if session is None:
            raise StaysSlow("the session is not a rewritten one from InferenceSession or patch()")
        return StreamModel(session)


class Rows:
    """The inputs of many steps, some of which have a row for each step.

    If the model declares x as [1, 512], then an x of [8, 1, 512] has eight rows, and an x of
    [1, 512] is the same in every step.
    """

    def __init__(self, model: StreamModel, inputs: Mapping[str, Any], axis_name: str) -> None:
        self._axis_name = axis_name
        self.arrays: Arrays = {}
        self.varying: list[str] = []
        for name, value in inputs.items():
            dtype, rank = model.form_of(name)
            is_array = isinstance(value, _ARRAYS)
            array = self.arrays[name] = np.asarray(value, None if is_array else dtype)
            if array.dtype != dtype and array.dtype.kind in "biuf":
                raise ValueError(f"input {name!r} must be {dtype}, but is {array.dtype}")
            extra_axes = array.ndim - rank
            # ORT reports an unknown rank as it does a scalar's.
            if extra_axes == 1 or (extra_axes > 1 and not rank):
                self.varying.append(name)
            elif extra_axes:
                port = model.ports[name]
                raise ValueError(
                    f"input {name!r} has shape {array.shape}, but must have shape {port.shape} or "
                    f"that with a first axis for the {axis_name}"
                )

    def count(self) -> int:
        """Return how many rows there are. Raises ValueError unless the inputs agree on that."""
        if not self.varying:
            raise ValueError(
                f"none of the inputs {list(self.arrays)} has a first axis for the "
                f"{self._axis_name}, beyond the shape that the model declares"
            )
        count = len(self.arrays[self.varying[0]])
        self.check_count(count)
        return count

    def check_count(self, count: int) -> None:
        """Raise ValueError unless each input that has rows has this many."""
        for name in self.varying:
            if len(self.arrays[name]) != count:
                raise ValueError(
                    f"input {name!r} has shape {self.arrays[name].shape}, but there are {count} "
                    f"{self._axis_name}"
                )

    def row(self, index: int) -> Arrays:
        """Return the inputs of one step."""
        return self.arrays | {name: self.arrays[name][index, ...] for name in self.varying}

    def each(self) -> Iterator[Arrays]:
        """Yield the inputs of each step in turn, in one dictionary that is used again."""
        row, varying = dict(self.arrays), [(name, self.arrays[name]) for name in self.varying]
        for index in range(len(varying[0][1])):
            for name, rows in varying:
                row[name] = rows[index, ...]
            yield row

    def blank_row(self) -> Arrays:
        """Return a row of zeros, to stand in where there are no rows."""
        arrays = self.arrays
        return arrays | {n: np.zeros(arrays[n].shape[1:], arrays[n].dtype) for n in self.varying}


def stacked(rows: Sequence[Mapping[str, Any]], may_differ: bool = False) -> Arrays:
    """Join the outputs of single steps along a new first axis."""
    return {name: stack_of(name, [row[name] for row in rows], may_differ) for name in rows[0]}


def stack_of(name: str, values: list[Any], may_differ: bool = False) -> Any:
    """Join the values that single steps gave an output, along a new first axis.

    If their shapes differ, as they ``may_differ``, they stay a list.
    """
    if may_differ and len(set(map(np.shape, values))) > 1:
        return values
    try:
        return np.array(values)
    except ValueError as error:
        reraise_interrupt(error)
        shapes = sorted(set(map(np.shape, values)))
        message = f"output {name!r} cannot be stacked, since it has the shapes {shapes}"
        raise ValueError(message) from None


def emptied(row: Mapping[str, Any]) -> Arrays:
    """Return outputs with no rows, of the shapes and types that stacking this row would give."""
    return {name: np.empty((0, *np.shape(v)), np.asarray(v).dtype) for name, v in row.items()}
