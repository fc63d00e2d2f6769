"""Steps of a model that `make_streamable` gave a stride or a look-ahead.

With a stride of 2, a chunk of 3 frames is refused, and a chunk of none gives empty outputs. With a
look-ahead, the last outputs are held back until `flush` takes one more step, on zeros.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ort_recurrent.runtime.streams.empty_steps import StateSource
from ort_recurrent.runtime.streams.first_state import size_by_name, sizes_of_free_axes
from ort_recurrent.runtime.streams.model import Arrays, StreamModel, dtype_of


def checked_frame_count(model: StreamModel, inputs: Mapping[str, Any]) -> int | None:
    """Return the frames in a step, or None if unknown. Raises ValueError unless whole strides."""
    if model.timing is None:
        return None
    counts: dict[str, int] = {}
    for name, axis in model.timing.inputs.items():
        if name not in inputs or np.ndim(inputs[name]) <= axis:
            return None  # running it gives the error
        counts[name] = np.shape(inputs[name])[axis]
    if len(set(counts.values())) != 1:
        raise ValueError(f"the inputs must have the same number of frames, but have {counts}")
    name, count = counts.popitem()
    if count % model.timing.stride:
        raise ValueError(
            f"a chunk must be a multiple of the model's stride of {model.timing.stride} frames, "
            f"but {name!r} has {count}"
        )
    return count


def outputs_without_frames(
    model: StreamModel, inputs: Mapping[str, Any], state_for: StateSource
) -> dict[str, Any]:
    """Return the outputs that hold frames, empty. A trial of one stride gives their other sizes."""
    assert model.timing is not None
    filled = _with_zero_frames(model, inputs, model.timing.stride)
    results = model.run_trial(filled | state_for(filled)[0])
    return without_frames(model, {name: results[name] for name in model.timing.outputs})


def flushed(model: StreamModel, last_inputs: Arrays, state: Arrays) -> dict[str, Any]:
    """Take the last step, and return the outputs that were held back.

    Inputs other than frames stay as the step before gave them.
    """
    flush = model.timing and model.timing.flush
    if not flush:
        return {}
    inputs = last_inputs or _inputs_for_restored(model, state)
    feeds = _with_zero_frames(model, inputs, flush.frames) | state
    results = model.run(feeds | {flush.flag: np.ones(1, bool)})
    return {name: results[name] for name in flush.outputs}


def has_side_inputs(model: StreamModel, inputs: Collection[str]) -> bool:
    """Return whether a flush would need more of a step than the sizes of its frames."""
    timing = model.timing
    return bool(timing and timing.flush and any(name not in timing.inputs for name in inputs))


def without_frames(model: StreamModel, outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the outputs, with those that hold frames emptied."""
    timed = model.timing.outputs if model.timing else {}
    return {
        n: value.take([], timed[n].axis) if n in timed else value for n, value in outputs.items()
    }


def _with_zero_frames(model: StreamModel, inputs: Mapping[str, Any], count: int) -> dict[str, Any]:
    assert model.timing is not None
    filled = dict(inputs)
    for name, axis in model.timing.inputs.items():
        shape = list(np.shape(inputs[name]))
        shape[axis] = count
        filled[name] = np.zeros(shape, dtype_of(model.ports[name]))
    return filled


def _inputs_for_restored(model: StreamModel, state: Arrays) -> Arrays:
    """Return empty inputs sized by the state, for when no step has followed its assignment."""
    assert model.timing is not None
    seen, inputs = sizes_of_free_axes(model, state), {}
    for name in model.required:
        if name in state:
            continue
        port, axis = model.ports[name], model.timing.inputs.get(name)
        sizes = [0 if i == axis else size_by_name(dim, seen) for i, dim in enumerate(port.shape)]
        shape = [size for size in sizes if size is not None]
        if axis is None or shape != sizes:
            raise ValueError(
                f"flush() needs the input {name!r} of a step, and there has been none since the "
                "state was assigned"
            )
        inputs[name] = np.zeros(shape, dtype_of(port))
    return inputs
