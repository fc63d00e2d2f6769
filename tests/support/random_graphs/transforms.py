"""Puts a model through each transform, and runs the result in the way that it is meant for.

A runner takes a clip and stock's outputs for each of its feeds. It returns what it got and what it
should have got, as two lists of outputs by name.
"""

import json

import numpy as np

import ort_recurrent
from random_graphs.oracle import run_by_name, stepped
from streamed_layers import streamed


def transformed(case, model):
    transform = getattr(ort_recurrent, case.transform)
    if case.transform.startswith("over_"):
        return transform(model, case.state, shared=case.shared)
    return transform(model)


def _stacked(rows, shared=()):
    return {k: v if k in shared else np.stack([row[k] for row in rows]) for k, v in rows[0].items()}


def _run_steps(case, session, clip, expected):
    return stepped(session, case, clip), expected


def _run_frames(case, session, clip, expected):
    actual = run_by_name(session, _stacked(clip, case.shared) | case.initial)
    return [actual], [_stacked(expected) | {name: expected[-1][name] for name in case.state}]


def _run_streams(case, session, clip, expected):
    """Each stream is at another frame of the clip."""
    states = [{name: step[output] for output, name in case.state.items()} for step in expected]
    rows = [feeds | state for feeds, state in zip(clip, [case.initial, *states], strict=False)]
    return [run_by_name(session, _stacked(rows, case.shared))], [_stacked(expected)]


def _run_chunks(case, session, clip, expected):
    (feeds,), (whole,) = clip, expected
    metadata = session.get_modelmeta().custom_metadata_map
    stride = json.loads(metadata.get("ort_recurrent.timing", "{}")).get("stride", 1)
    timing = {
        "inputs": {name: axis for name, axis in case.time_axes.items() if name in feeds},
        "outputs": {name: {"axis": a} for name, a in case.time_axes.items() if name in whole},
    }
    name, axis = next(iter(timing["inputs"].items()))
    length = feeds[name].shape[axis]
    rng, stream = np.random.default_rng(length + whole["y0"].size), ort_recurrent.Stream(session)
    actual = []
    for count in rng.integers(0, 3), rng.integers(3, 9):
        cuts = [0, *np.sort(rng.integers(0, length // stride + 1, count)) * stride, length]
        actual.append(streamed(stream, timing, feeds | case.initial, cuts))
    return actual, [whole] * len(actual)


RUNNERS = {
    "rewrite": _run_steps,
    "over_frames": _run_frames,
    "over_streams": _run_streams,
    "make_streamable": _run_chunks,
}
