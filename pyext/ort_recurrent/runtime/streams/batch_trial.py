"""Tries a proved batch on a session, for when the proof read a file that may have been replaced."""

from collections.abc import Collection
from typing import Any

import numpy as np

from ort_recurrent.base.interrupts import ignoring
from ort_recurrent.runtime.streams.model import Arrays, StreamModel
from ort_recurrent.runtime.streams.own_batch import OwnBatch
from ort_recurrent.runtime.streams.repeated import stacked
from ort_recurrent.runtime.streams.source import StaysSlow, draws

_CALLERS = 3
_TOLERANCE = 1e-4  # of an output's largest value


def check_batch(model: StreamModel, batch: OwnBatch, varying: Collection[str], row: Arrays) -> None:
    """Raise StaysSlow unless made-up callers like ``row`` get together what they get alone."""
    if draws(model.session) or not any(row[name].dtype.kind == "f" for name in varying):
        raise StaysSlow("no trial can show that the model's file is still the session's")
    # Real callers would not do: they start from equal states, and may all be silent.
    rng = np.random.default_rng(0)
    callers = [
        {name: _made_up(row[name], rng, index + 1) for name in varying} for index in range(_CALLERS)
    ]
    with ignoring(Exception):  # ORT's errors have no narrower base
        alone = stacked([model.run_trial(row | caller) for caller in callers])
        together = batch.try_joined(row | stacked(callers), varying, _CALLERS)
        if together is not None and all(_agree(together[name], alone[name]) for name in alone):
            return
    raise StaysSlow("in a trial, the model's batch did not give what callers get alone")


def _made_up(like: Any, rng: np.random.Generator, largest: int) -> Any:
    """Return positive floats, which any function takes. Other types may be indices, so stay."""
    if like.dtype.kind != "f":
        return like
    return rng.uniform(0, largest / _CALLERS, like.shape).astype(like.dtype)


def _agree(found: Any, expected: Any) -> bool:
    if found.shape != expected.shape or expected.dtype.kind != "f":
        return np.array_equal(found, expected)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    tolerance = max(_TOLERANCE, 4 * float(np.finfo(expected.dtype).eps))
    return np.allclose(found, expected, rtol=0, atol=tolerance * float(largest))
