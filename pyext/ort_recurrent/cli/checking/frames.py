"""Run a model over many frames, with its state carried along, and compare two such runs."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from ort_recurrent.base.draws import is_drawing
from ort_recurrent.cli.checking.given_inputs import GivenInputs
from ort_recurrent.compiler.graph.model_files import nodes_in
from ort_recurrent.runtime.streams.model import Arrays

Outputs = dict[str, Any]

_MOST_FRAMES = 200
_FEWEST_FRAMES = 4
_ELEMENTS_IN_ALL_FRAMES = 1 << 24
_FRAMES_AT_ONE_AMPLITUDE = 10
_AMPLITUDES = (0.5, 0.05, 1.0, 0.005, 0.2)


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
        amplitude = _AMPLITUDES[index // _FRAMES_AT_ONE_AMPLITUDE % len(_AMPLITUDES)]
        frame = given.frame(index)
        for name, value in first.items():
            if name not in frame and value.dtype.kind == "f":
                noise = rng.normal(0, amplitude, value.shape)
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


def has_values(outputs: Any) -> bool:
    """Return whether there is anything to compare: empty and NaN outputs agree with too much."""
    if isinstance(outputs, dict | list):
        return any(map(has_values, outputs.values() if isinstance(outputs, dict) else outputs))
    array = np.asarray(outputs)
    return bool(np.isfinite(array).any() if array.dtype.kind == "f" else array.size)


def largest_error(actual: Any, expected: Any) -> float:
    """Return the largest difference, relative to its output's largest value if that is above 1.

    It is infinite if shapes or NaNs differ. For labels, it is the share that differ.
    """
    if isinstance(expected, dict):
        actual, expected = [actual.get(key) for key in expected], list(expected.values())
    if isinstance(expected, list):
        pairs = zip(actual, expected, strict=False)
        return (
            max((largest_error(a, e) for a, e in pairs), default=0.0)
            if len(actual) == len(expected)
            else np.inf
        )
    a, e = np.asarray(actual), np.asarray(expected)
    if a.shape != e.shape:
        return np.inf
    if e.dtype.kind != "f":
        return float(np.mean(a != e)) if e.size else 0.0
    finite = np.isfinite(e)
    if (
        not np.array_equal(a[~finite], e[~finite], equal_nan=True)
        or not np.isfinite(a[finite]).all()
    ):
        return np.inf
    a, e = a[finite].astype(np.float64), e[finite].astype(np.float64)
    return float(np.abs(a - e).max(initial=0) / np.abs(e).max(initial=1))


def metadata_in(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def _unseeded(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    drawing = (node for node in nodes_in(model) if is_drawing(node.op_type, node.input))
    return [node for node in drawing if all(each.name != "seed" for each in node.attribute)]


def seeded(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy with a seed on each random node, or the model itself if none lacks one.

    All get the same, since a rewrite may rename and reorder them. A new session then starts its
    draws from the beginning.
    """
    if not _unseeded(model):
        return model
    model = copy.deepcopy(model)
    for node in _unseeded(model):
        seed = 1 if node.op_type == "Dropout" else 1.0
        node.attribute.append(onnx.helper.make_attribute("seed", seed))
    return model
