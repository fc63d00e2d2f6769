"""Reads the user's inputs from an .npz file."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnxruntime as ort

from ort_recurrent.base.interrupts import reraise_interrupt
from ort_recurrent.runtime.streams.model import Arrays, dtype_of


@dataclass(frozen=True)
class GivenInputs:
    single: Arrays = field(default_factory=dict)  # the same in every frame
    stacked: Arrays = field(default_factory=dict)  # a value for each frame, along axis 0
    frame_count: int | None = None

    def frame(self, index: int) -> Arrays:
        return self.single | {name: stack[index, ...] for name, stack in self.stacked.items()}


def _read(path: Path, ports: Mapping[str, ort.NodeArg]) -> Arrays:
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError(f"{str(path)!r} is not an .npz file, or is truncated")
    given = {}
    with np.load(path) as arrays:
        for name in arrays:
            holds = f"{str(path)!r} holds {name!r}"
            if name not in ports:
                raise ValueError(f"{holds}, but the model's inputs are {list(ports)}")
            try:
                array = np.asarray(arrays[name])
                given[name] = array.astype(dtype_of(ports[name]), order="C", casting="same_kind")
            except (TypeError, ValueError, zipfile.BadZipFile) as error:
                reraise_interrupt(error)
                raise ValueError(f"{holds}, which is no {ports[name].type}: {error}") from None
    return given


def read_inputs(path: Path, ports: Mapping[str, ort.NodeArg]) -> GivenInputs:
    """Read an .npz file. An array with one more axis than its input holds consecutive frames."""
    arrays = _read(path, ports)
    stacked = {
        name: array for name, array in arrays.items() if array.ndim == len(ports[name].shape) + 1
    }
    # ORT shows an input of unknown rank as a scalar, so only the others give a count of frames.
    counts = {len(array) for name, array in stacked.items() if ports[name].shape}
    if not counts:
        return GivenInputs(arrays)
    if len(counts) > 1 or 0 in counts:
        raise ValueError(
            f"the arrays of frames in {str(path)!r} must have one length above 0, "
            f"but have {sorted(counts)}"
        )
    (count,) = counts
    stacked = {name: array for name, array in stacked.items() if len(array) == count}
    single = {name: array for name, array in arrays.items() if name not in stacked}
    return GivenInputs(single, stacked, count)
