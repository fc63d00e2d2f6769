"""Running a model over many frames, with its state carried from each to the next."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from ort_recurrent.cli.given_inputs import GivenInputs
from ort_recurrent.runtime.streams.model import Arrays

Outputs = dict[str, Any]

_MOST_FRAMES = 200
_FEWEST_FRAMES = 4
_ELEMENTS_IN_ALL_FRAMES = 1 << 24
_FRAMES_AT_ONE_LEVEL = 10
_LEVELS = (0.5, 0.05, 1.0, 0.005, 0.2)


def make_frames(
    first: Arrays, outputs: Outputs, pairs: Mapping[str, str], given: GivenInputs
) -> list[Arrays]:
    """Return the inputs of each call. Only the first has the state.

    The user's inputs are taken frame by frame, or repeated. Generated floats are drawn anew, loud
    and quiet in turns, so that the state keeps moving.
    """
    count = given.frame_count or 1
    if pairs and not given.frame_count:
        arrays = [v for v in (*first.values(), *outputs.values()) if isinstance(v, np.ndarray)]
        elements = max(sum(array.size for array in arrays), 1)
        count = min(max(_ELEMENTS_IN_ALL_FRAMES // elements, _FEWEST_FRAMES), _MOST_FRAMES)
    frames, rng = [first], np.random.default_rng(0)
    for index in range(1, count):
        level = _LEVELS[index // _FRAMES_AT_ONE_LEVEL % len(_LEVELS)]
        frame = given.frame(index)
        for name, value in first.items():
            if name not in frame and value.dtype.kind == "f":
                noise = rng.normal(0, level, value.shape)
                frame[name] = np.asarray(noise if (value < 0).any() else abs(noise), value.dtype)
        frames.append({k: v for k, v in (first | frame).items() if k not in pairs})
    return frames


def run_frames(
    session: ort.InferenceSession,
    frames: Sequence[Arrays],
    pairs: Mapping[str, str],
    names: Sequence[str] | None = None,
) -> list[Outputs]:
    """Return each frame's outputs: all, or those in ``names``."""
    names = names or [port.name for port in session.get_outputs()]
    results: list[Outputs] = []
    state: Arrays = {}
    for frame in frames:
        outputs = dict(zip(names, session.run(names, frame | state), strict=True))
        state = {name: outputs[output] for name, output in pairs.items()}
        results.append(outputs)
    return results
