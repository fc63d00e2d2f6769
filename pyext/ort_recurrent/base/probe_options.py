"""Probes: small, silent sessions with which we ask ORT a question, such as a constant's value."""

from collections.abc import Collection
from typing import Any

import onnxruntime as ort
from onnxruntime.capi import _pybind_state as ort_core

from ort_recurrent.base import denormals
from ort_recurrent.base.interrupts import reraise_interrupt

CPU = "CPUExecutionProvider"
FATAL_ONLY = 4  # one of ORT's log levels
# ORT's own errors have no common base. One whose message is not UTF-8 arrives as a UnicodeError.
ORT_ERRORS: tuple[type[Exception], ...] = (
    RuntimeError,
    UnicodeError,
    *(e for e in vars(ort_core).values() if isinstance(e, type) and issubclass(e, Exception)),
)


def probe_options() -> ort.SessionOptions:
    """Return options for a session that is silent and starts no threads."""
    denormals.keep_choice_open(open_empty_session)
    return _silent_options(flushes_denormals=False)


def open_empty_session(flushes_denormals: bool) -> None:
    """Create a session with no model, which counts as the first if there was none before."""
    _refusal_of_no_model(_silent_options(flushes_denormals))


def read_model(model: str | bytes, options: ort.SessionOptions) -> Any:
    """Load a model into ORT's compiled session, and return that, not yet started.

    This goes round ORT's Python class, which may be patched or replaced.
    """
    return ort_core.InferenceSession(options, model, isinstance(model, str), False)


def start_on_cpu(session: Any, disabled_optimizers: Collection[str] = ()) -> None:
    """Start a session from `read_model` on the CPU provider."""
    session.initialize_session([CPU], [{}], set(disabled_optimizers))


def run_probe(model: str | bytes, options: ort.SessionOptions, feeds: dict[str, Any]) -> list[Any]:
    """Load a model, run it once, and return its outputs."""
    session = read_model(model, options)
    start_on_cpu(session)
    return list(session.run([output.name for output in session.outputs_meta], feeds, None))


def _silent_options(flushes_denormals: bool) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = FATAL_ONLY
    options.intra_op_num_threads = 1
    if flushes_denormals:
        options.add_session_config_entry(denormals.SETTING, "1")
    # ORT tells of its global pool only by refusing other sessions, before it reads their model.
    if "use_per_session_threads" in _refusal_of_no_model(options):
        options.use_per_session_threads = False
        options.intra_op_num_threads = 0  # ORT warns of a count that it ignores
    return options


def _refusal_of_no_model(options: ort.SessionOptions) -> str:
    try:
        read_model(b"", options)
    except ORT_ERRORS as error:
        reraise_interrupt(error)
        return str(error)
    return ""
