"""Tells the user what became of a session's model: on request, or as it loads."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from ort_recurrent.base.interrupts import ignoring
from ort_recurrent.base.messages import escaped
from ort_recurrent.runtime.sessions import internals
from ort_recurrent.runtime.sessions.status import Status

if TYPE_CHECKING:
    import onnxruntime as ort

_STOCK = Status("stock", "ONNX Runtime's own class loaded it, with no patch in force")


def status(session: ort.InferenceSession) -> Status:
    """Return what became of a session's model, and why. Any ONNX Runtime session may be given."""
    if not isinstance(session, internals.stock_class()):
        raise TypeError(f"status takes an InferenceSession, but got {type(session).__name__}")
    return internals.kept_on(session).status or _STOCK


def report(session: ort.InferenceSession) -> None:
    """Write the line of `run --report` to standard error."""
    path, data = internals.source_of(session)
    model = path or f"a model of {len(data or b'')} bytes"
    with ignoring(AttributeError, OSError, ValueError):  # stderr may be absent or closed
        sys.stderr.write(escaped(f"ort-recurrent: {model}: {status(session).summary}") + "\n")
        sys.stderr.flush()
    with ignoring(KeyError, OSError):
        os.rmdir(os.environ["ORT_RECURRENT_RUN_REPORT"])  # which tells `run` that one was reached
