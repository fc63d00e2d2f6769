"""The only code that reads or sets the private fields of ORT's InferenceSession.

ORT's class is a thin wrapper of a compiled session, here called its *core*. The constructor and
`set_providers` both call `_create_inference_session`, which makes a core from three fields:
`_model_path` or `_model_bytes`, and `_sess_options`. To run another model, we swap those fields
for the length of that call.

The patch imports this file while ORT is being imported, so it must not import ORT itself.
"""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from ort_recurrent.base.interrupts import reraise_interrupt

if TYPE_CHECKING:
    import onnxruntime as ort

    from ort_recurrent.base.precision import WeightType
    from ort_recurrent.runtime.sessions.running import Running
    from ort_recurrent.runtime.sessions.selection import Selection
    from ort_recurrent.runtime.sessions.status import Status

# ORT's constructor takes these for a provider that failed, and tries again on the CPU.
CAUGHT_BY_ORT = ValueError, RuntimeError


class PatchSettings(NamedTuple):
    """What a patch asks of the sessions that are created under it."""

    weights: WeightType | None
    keep_float: tuple[str, ...]
    selection: Selection
    reports: bool  # whether each start prints a line, as for `run --report`


class Kept(NamedTuple):
    """All that we keep on a session. It is replaced whole, as copies of a session share it."""

    patch: PatchSettings | None = None  # of the patch that was in force when it was created
    running: Running | None = None  # None if it runs the model as it was given
    is_one_node: bool = False  # if so, a stream may repeat a bound run without ORT
    status: Status | None = None  # of the last start that succeeded


def stock_class() -> Any:
    """Return ORT's class, though a program may have replaced ``onnxruntime.InferenceSession``."""
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

    return InferenceSession


def kept_on(session: ort.InferenceSession) -> Kept:
    """Return what we keep on a session. For one that we never touched, that is empty."""
    return getattr(session, "_ort_recurrent", Kept())


def keep_on(session: ort.InferenceSession, kept: Kept) -> None:
    """Replace what we keep on a session."""
    session._ort_recurrent = kept


def keep_status(session: ort.InferenceSession, status: Status) -> None:
    """Record how a session's start ended."""
    keep_on(session, kept_on(session)._replace(status=status))


def core_of(session: ort.InferenceSession) -> Any:
    """Return the compiled session, which tells of the model that really runs."""
    return session._sess


def copy_with_core(session: ort.InferenceSession, core: Any) -> ort.InferenceSession:
    """Return a shallow copy of a session, of the same class, that runs on ``core``."""
    twin = copy.copy(session)
    twin._sess = core
    return twin


def direct_run(
    session: ort.InferenceSession, binding: ort.IOBinding, options: ort.RunOptions
) -> Callable[[], None]:
    """Return a call that runs a binding without ORT's Python, and keeps the present core alive."""
    return functools.partial(session._sess.run_with_iobinding, binding._iobinding, options)


def source_of(session: ort.InferenceSession) -> tuple[str | None, bytes | None]:
    """Return the path and the bytes that the session was given. At least one is None."""
    return session._model_path, session._model_bytes


def forget_bytes(session: ort.InferenceSession) -> None:
    """Release the bytes that the session was given."""
    session._model_bytes = None


def given_options(session: ort.InferenceSession) -> ort.SessionOptions:
    """Return the options that the caller gave, which alone have the caller's custom ops."""
    return session._sess_options_initial or session._sess.session_options


def options_to_load(session: ort.InferenceSession) -> ort.SessionOptions | None:
    """Return the options with which ORT is about to make the session's core."""
    return session._sess_options


def is_starting_again(session: ort.InferenceSession) -> bool:
    """Return whether `set_providers` has emptied the session, as opposed to its being new."""
    return getattr(session, "_inputs_meta", ()) is None


def load_rewritten(
    session: ort.InferenceSession, running: Running, create: Callable[[], None]
) -> None:
    """Make the session's core from the rewritten model. ``create`` is ORT's own step.

    Afterwards the session's fields and getters tell of the original, since libraries read them.
    """
    path, data, callers_options = session._model_path, session._model_bytes, session._sess_options
    options = running.options_with_ops()
    kept = kept_on(session)._replace(running=running, is_one_node=running.model.is_one_node)

    def load(model: str | bytes) -> None:
        is_path = isinstance(model, str)
        session._model_path, session._model_bytes = (model, None) if is_path else (None, model)
        session._sess_options = options
        create()

    # The fields are put back with no call, at which a signal handler could raise.
    try:
        running.model.load_with(load)
        session._sess_options = running.options_to_show(session._sess_options)
        if running.appearance:
            (
                session._inputs_meta,
                session._outputs_meta,
                session._overridable_initializers,
                session._model_meta,
            ) = running.appearance.as_ort_objects()
    except BaseException:
        session._sess_options = callers_options
        raise
    finally:
        session._model_path, session._model_bytes = path, data
    session._ort_recurrent = kept


def stop_fallback_if_interrupted(session: ort.InferenceSession, error: Exception) -> None:
    """If ``error`` is a signal handler's, raise it, and keep ORT's constructor from retrying."""
    try:
        reraise_interrupt(error)
    except BaseException:
        import traceback

        callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())}
        if "_reset_session" not in callers:  # which catches nothing, and whose session lives on
            session._enable_fallback = False
        raise
