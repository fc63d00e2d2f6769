"""What stock ORT answers, where it runs and agrees with itself."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from helpers import options
from node_cases import ORT_ERRORS

LEVELS = ort.GraphOptimizationLevel


def stock_at(model, level, save_to=""):
    settings = options()
    settings.graph_optimization_level = level
    settings.optimized_model_filepath = save_to
    return ort.InferenceSession(model.SerializeToString(), settings)


def saved_by_ort(model):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "saved.onnx")
        stock_at(model, LEVELS.ORT_ENABLE_EXTENDED, str(path))
        return onnx.load(path)


def run_by_name(session, feeds):
    names = [port.name for port in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def stepped(session, case, clip):
    """Return the outputs of each feed, with the state carried by hand."""
    state, steps = case.initial, []
    for feeds in clip:
        steps.append(run_by_name(session, feeds | state))
        state = {name: steps[-1][output] for output, name in case.state.items()}
    return steps


def difference(actual, expected, tolerance):
    """Describe the first difference between two lists of outputs by name, or return None."""
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if ours.keys() != theirs.keys():
            return f"the outputs are {list(ours)}, not {list(theirs)}"
        for name, want in theirs.items():
            got, where = ours[name], f"{name} of run {number}"
            if got.size == want.size == 0:
                where = f"the empty {where}"
            if (got.dtype, got.shape) != (want.dtype, want.shape):
                return (
                    f"{where} is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
                )
            if np.array_equal(got, want):
                continue
            wrong = got != want
            if want.dtype.kind == "f":
                wide = got.astype(np.float64), want.astype(np.float64)
                wrong = ~np.isclose(*wide, tolerance, tolerance, equal_nan=True)
            if wrong.any():
                count = f"{wrong.sum()} of {wrong.size} differ"
                return f"{where} has {got[wrong][0]} for {want[wrong][0]} ({count})"
    return None


def with_sizes_forgotten(ours, theirs):
    """Return our outputs, without the sizes that stock forgets after a Loop of no steps.

    It gives 0 for each size of a step's result that it could not infer, or no such axes at all."""

    def forgets(got, want):
        if 0 not in want.shape:
            return False
        known = want.shape.index(0) + 1  # the steps, and any axis of frames before them
        if got.shape[:known] != want.shape[:known]:
            return False
        sizes = zip(got.shape, want.shape, strict=False)
        return want.ndim == known or (got.ndim == want.ndim and all(b in (0, a) for a, b in sizes))

    return {
        name: got.reshape(theirs[name].shape) if forgets(got, theirs.get(name, got)) else got
        for name, got in ours.items()
    }


def answers(case, models):
    """Return (clip, outputs) for the clips on which all the models agree, optimised or not.

    The first model is the original, and any other is that as ORT saved it."""
    sessions = [stock_at(model, LEVELS.ORT_DISABLE_ALL) for model in models]
    sessions.append(stock_at(models[-1], LEVELS.ORT_ENABLE_ALL))
    agreed = []
    for clip in case.clips:
        try:
            *others, expected = (stepped(session, case, clip) for session in sessions)
        except ORT_ERRORS:
            continue
        if not any(difference(other, expected, case.tolerance / 4) for other in others):
            agreed.append((clip, expected))
    return agreed
