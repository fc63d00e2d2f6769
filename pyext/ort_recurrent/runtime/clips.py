"""The work of `Stream.run`: many frames of one stream in one call."""

from collections.abc import Mapping
from typing import Any

from ort_recurrent.runtime.repeated import RepeatedSteps, Rows
from ort_recurrent.runtime.stream_model import Arrays, StreamModel


def frames_of(model: StreamModel, inputs: Mapping[str, Any]) -> tuple[Rows, int]:
    """Return the clip's rows, and how many frames there are."""
    rows = Rows(model, inputs, "frames")
    if not rows.varying:
        raise ValueError(
            f"none of the inputs {list(inputs)} has a first axis for the frames, beyond the "
            "shape that the model declares"
        )
    count = len(rows.arrays[rows.varying[0]])
    rows.check_count(count, "frames")
    return rows, count


def try_together(
    repeated: RepeatedSteps, rows: Rows, state: Arrays, pairs: Mapping[str, str]
) -> tuple[Arrays, Arrays] | None:
    """Return the outputs and the final state, or None if the frames must be stepped one by one."""
    model = repeated.model(rows.varying, pairs)
    results = model.try_run(rows.arrays | state) if model else None
    if results is None:
        return None
    final = {name: results[pairs[name]] for name in state}
    if any(final[name].shape != value.shape for name, value in state.items()):
        return None
    return {name: value for name, value in results.items() if name not in pairs.values()}, final
