"""Runs one session on many sizes, against sessions that each plan for one size alone."""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime as ort

import ort_recurrent
from helpers import options, serialized
from node_cases import ORT_ERRORS
from ort_recurrent.cli.measuring.plans import read_trace


def session_with(model, threads=1, **entries):
    settings = ort_recurrent.enable(options(threads))
    for name, value in entries.items():
        settings.add_session_config_entry(f"ort_recurrent.{name}", str(value))
    return ort.InferenceSession(serialized(model), settings)


def outcome(session, feeds):
    """Return the outputs, or the message of the failure."""
    try:
        return session.run(None, feeds)
    except ORT_ERRORS as error:
        return str(error)


def _bits(array):
    """Which NaN comes out depends on the order of the operands, and is not promised."""
    if array.dtype.kind == "f":
        array = np.where(np.isnan(array), array.dtype.type(np.nan), array)
    return array.dtype, array.shape, array.tobytes()


def check_like_exact_plans(model, feed_sets, threads=1):
    """Check a rewritten model on the feeds in turn and then backwards. Return the outcomes."""
    model = serialized(model)
    expected = [outcome(session_with(model, trace_exact=1), feeds) for feeds in feed_sets]
    session, order = session_with(model, threads), list(range(len(feed_sets)))
    for index in order + order[::-1]:
        got, want = outcome(session, feed_sets[index]), expected[index]
        where = f"in call {index}, with {described(feed_sets[index])}"
        if isinstance(got, str) or isinstance(want, str):
            messages = [each if isinstance(each, str) else "no failure" for each in (got, want)]
            assert messages[0] == messages[1], f"{messages} {where}"
            continue
        for number, (ours, exact) in enumerate(zip(got, want, strict=True)):
            is_same = _bits(ours) == _bits(exact)
            assert is_same, f"output {number} has other bits {where}"
    return expected


def described(feeds):
    return {
        k: v.tolist() if v.size < 3 and v.dtype.kind == "i" else v.shape for k, v in feeds.items()
    }


def plans_made(model, feed_sets):
    """Return each plan that one session of a rewritten model makes, in order."""
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace")
        session = session_with(model, trace_file=trace)
        for feeds in feed_sets:
            session.run(None, feeds)
        del session  # a node writes its trace when it is destroyed
        return read_trace(trace)


def resized(array, shape):
    """Return an array of that shape, whose values are those of `array` over again."""
    return np.resize(array, shape) if array.size else np.zeros(shape, array.dtype)


def with_free_sizes_drawn(dice, model, feeds, choices):
    """Return the feeds with other sizes on the model's free axes. Equal sizes stay equal."""
    drawn, result = {}, dict(feeds)
    for port in model.graph.input:
        if port.name not in feeds or not port.type.tensor_type.HasField("shape"):
            continue
        sizes = zip(port.type.tensor_type.shape.dim, feeds[port.name].shape, strict=True)
        shape = [
            size
            if dim.dim_value > 0
            else drawn.setdefault(size, size if dice.chance(0.3) else dice.pick(*choices))
            for dim, size in sizes
        ]
        result[port.name] = resized(feeds[port.name], shape)
    return result


def with_any_sizes_drawn(dice, feeds, choices):
    """Return the feeds with one or two of their sizes changed, and maybe some small integers."""
    sizes = sorted({size for array in feeds.values() for size in array.shape})
    drawn = {dice.pick(*sizes): dice.pick(*choices) for _ in range(dice.number(1, 2))}
    result = {}
    for name, array in feeds.items():
        if array.dtype == np.int64 and array.size == 1:
            result[name] = np.asarray(array + dice.pick(0, 0, 0, 1, -1, 2))
        else:
            result[name] = resized(array, [drawn.get(size, size) for size in array.shape])
    return result
