"""The small sessions with which we ask ORT a question."""

from typing import Any

import onnxruntime as ort
from onnxruntime.capi import _pybind_state as ort_core

from ort_recurrent.base.interrupts import reraise_interrupt
from ort_recurrent.base.providers import CPU

FATAL_ONLY = 4  # one of ORT's log levels


def probe_options() -> ort.SessionOptions:
    """Return options for a session that is silent and starts no threads."""
    options = ort.SessionOptions()
    options.log_severity_level = FATAL_ONLY
    options.intra_op_num_threads = 1
    if _needs_global_thread_pool(options):
        options.use_per_session_threads = False
        options.intra_op_num_threads = 0  # ORT warns of a count that it ignores
    return options


def run_probe(model: bytes, options: ort.SessionOptions, feeds: dict[str, Any]) -> list[Any]:
    """Return a model's outputs. ORT's Python class is avoided: it may be patched or replaced."""
    session = ort_core.InferenceSession(options, model, False, False)
    session.initialize_session([CPU], [{}], set())
    return list(session.run([output.name for output in session.outputs_meta], feeds, None))


def _needs_global_thread_pool(options: ort.SessionOptions) -> bool:
    """ORT tells of its global pool only by refusing other sessions, before it reads their model."""
    try:
        ort_core.InferenceSession(options, b"", False, False)
    except Exception as error:  # ORT's errors have no narrower base
        reraise_interrupt(error)
        return "use_per_session_threads" in str(error)
    return False
