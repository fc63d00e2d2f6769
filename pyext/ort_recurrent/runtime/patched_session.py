"""Creating a session of ORT's own class while a patch is in force."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import onnxruntime as ort

from ort_recurrent.base.log import log_fault, log_unchanged
from ort_recurrent.base.plain_text import escaped
from ort_recurrent.runtime.cached_rewrite import Obstacle, Settings
from ort_recurrent.runtime.loading import (
    Running,
    check_providers,
    check_weights,
    rewrite_for,
)


def create_patched(
    session: Any,
    providers: Sequence[Any] | None,
    create: Callable[[], None],
    settings: Settings,
    *,
    reports: bool,
) -> None:
    """``create`` is ORT's step, which loads the model that the session's attributes name."""
    session._rewritten = None
    try:
        outcome = _create_rewritten(session, providers, create, settings)
    except Obstacle as obstacle:
        outcome, log = str(obstacle), log_unchanged
    except Exception as error:  # no fault of ours may cost the program its model
        outcome, log = f"rewriting it gave {type(error).__name__}: {error}", log_fault
    if session._rewritten is None:
        create()  # a bad model fails here, in ORT's terms
        log(outcome)
        outcome = f"left as it is: {outcome}"
    if reports:
        _report(session._model_path or f"a model of {len(session._model_bytes)} bytes", outcome)


def _create_rewritten(
    session: Any, providers: Sequence[Any] | None, create: Callable[[], None], settings: Settings
) -> str:
    """Return what became of the model. If this raises, the session is yet to be created."""
    path, data, callers_options = session._model_path, session._model_bytes, session._sess_options
    options = callers_options or ort.SessionOptions()
    check_providers(providers, options)
    if options.optimized_model_filepath:
        raise Obstacle("the options save the optimised model, which must open without our ops")
    rewrite = rewrite_for(path or data, settings, options)
    found = rewrite.find(lambda outline: check_weights(callers_options, outline))
    if found.model is None:
        raise Obstacle(found.reason)

    running = Running(found.model, found.outline, rewrite.cache, options)

    def load(model: str | bytes) -> None:
        is_path = isinstance(model, str)
        session._model_path, session._model_bytes = (model, None) if is_path else (None, model)
        session._sess_options = running.options
        create()

    try:
        running.start(session, load)
    except Exception:
        session._sess_options = callers_options
        raise
    finally:
        # Libraries read these, and `set_providers` starts again from them.
        session._model_path, session._model_bytes = path, data
    session._rewritten = running
    return "rewritten (from the cache)" if found.is_cached else "rewritten"


def _report(model: str, outcome: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # it may be absent or closed
        sys.stderr.write(escaped(f"ort-recurrent: {model}: {outcome}") + "\n")
        sys.stderr.flush()
