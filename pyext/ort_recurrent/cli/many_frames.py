"""`bench --streams` and `--frames`: calls that each run many frames."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnxruntime as ort

from ort_recurrent.base.state_metadata import for_user
from ort_recurrent.runtime.streams.model import Arrays
from ort_recurrent.runtime.streams.pool import StreamPool
from ort_recurrent.runtime.streams.stream import Stream

Call = Callable[[], Arrays]


def _rows(frames: Sequence[Arrays], state: Arrays, count: int) -> Arrays:
    """Return the inputs that are not state, with a first axis of ``count`` of the frames."""
    chosen = list(itertools.islice(itertools.cycle(frames), count))
    names = [name for name in frames[0] if name not in state]
    return {name: np.stack([frame[name] for frame in chosen]) for name in names}


def pool_call(
    session: ort.InferenceSession, frames: Sequence[Arrays], pairs: Mapping[str, str], count: int
) -> Call:
    state = {name: frames[0][name] for name in pairs}
    pool = StreamPool(session, for_user(pairs), initial=state)
    callers, inputs = [pool.open() for _ in range(count)], _rows(frames, state, count)
    return lambda: pool.step(callers, inputs)


def clip_call(
    session: ort.InferenceSession, frames: Sequence[Arrays], pairs: Mapping[str, str], count: int
) -> Call:
    state = {name: frames[0][name] for name in pairs}
    stream, inputs = Stream(session, for_user(pairs), initial=state), _rows(frames, state, count)
    return lambda: stream.run(inputs)
