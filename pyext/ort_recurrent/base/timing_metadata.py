"""The metadata in which a streamable model records its stride, its delays and how to flush it."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass

from ort_recurrent.base.interrupts import ignoring, reraise_interrupt

KEY = "ort_recurrent.timing"
# A model with no window over time has only this: what `ModelTiming.inputs` would hold.
TIME_AXES_KEY = "ort_recurrent.time_axes"

# The most frames in a stride, a delay or a flush.
MAX_FRAMES = 1 << 22


@dataclass(frozen=True)
class OutputTiming:
    """An output's axis of time, and by how many frames it lags behind the input."""

    axis: int
    delay: int  # in the output's own frames


@dataclass(frozen=True)
class Flush:
    """How to end a sequence: one more step, with a flag set, brings out the frames held back."""

    flag: str  # the state that is true in that step
    frames: int  # of the inputs
    outputs: list[str]  # all others mean nothing in that step


@dataclass(frozen=True)
class ModelTiming:
    """How the frames of a model's outputs relate to those of its inputs."""

    stride: int  # a chunk's frames are a multiple of this
    inputs: dict[str, int]  # the axis of time, in each input that has one
    outputs: dict[str, OutputTiming]  # likewise
    position: str | None = None  # the state that counts the frames, if the model needs one
    flush: Flush | None = None

    @property
    def is_late(self) -> bool:
        """Whether what a step returns depends on how many frames came before it."""
        return self.position is not None


def write_timing(timing: ModelTiming) -> str:
    """Return the text of the metadata entry that records this timing."""
    return json.dumps(dataclasses.asdict(timing))


def read_timing(metadata: Mapping[str, str]) -> ModelTiming | None:
    """Return the recorded timing, or None if there is none. Raises ValueError if it is damaged."""
    if KEY not in metadata:
        return None
    try:
        fields = json.loads(metadata[KEY])
        fields["outputs"] = {k: OutputTiming(**v) for k, v in fields["outputs"].items()}
        fields["flush"] = None if fields["flush"] is None else Flush(**fields["flush"])
        timing = ModelTiming(**fields)
        _check(timing)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        reraise_interrupt(error)
        raise ValueError(f"the model's metadata entry {KEY} is damaged: {error}") from None
    return timing


def read_time_axes(metadata: Mapping[str, str]) -> dict[str, int] | None:
    """Return the axis of time in each input that has one, or None if the model does not say."""
    if timing := read_timing(metadata):
        return timing.inputs
    with ignoring(AttributeError, KeyError, RecursionError, TypeError, ValueError):
        return {name: int(axis) for name, axis in json.loads(metadata[TIME_AXES_KEY]).items()}
    return None


def _check(timing: ModelTiming) -> None:
    numbers = [timing.stride - 1, *timing.inputs.values()]
    numbers += [n for output in timing.outputs.values() for n in (output.axis, output.delay)]
    names = [timing.position or ""]
    if timing.flush:
        numbers.append(timing.flush.frames - 1)
        names += [timing.flush.flag, *timing.flush.outputs]
    if not all(isinstance(number, int) and 0 <= number <= MAX_FRAMES for number in numbers):
        raise ValueError("a number is out of range")
    if not all(isinstance(name, str) for name in names):
        raise ValueError("a name is not text")
