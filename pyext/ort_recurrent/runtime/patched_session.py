"""Creating a session of ORT's own class under a patch."""

import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ort_recurrent.base.interrupts import ignoring, reraise_interrupt
from ort_recurrent.base.log import log_fault, log_unchanged
from ort_recurrent.base.plain_text import escaped
from ort_recurrent.runtime.cached_rewrite import Obstacle, Settings
from ort_recurrent.runtime.loading import (
    Running,
    check_providers,
    check_weights,
    choose_denormals,
    rewrite_for,
    saves_model,
)
from ort_recurrent.runtime.session_options import CallersOptions, default_options


def create_patched(
    session: Any,
    providers: Sequence[Any] | None,
    disabled_optimizers: Collection[str] | None,
    create: Callable[[], None],
    settings: Settings,
    *,
    reports: bool,
) -> None:
    """Create the session over the rewritten model or, failing that, as ORT would have.

    ``create`` is ORT's step, which loads the model that the session's attributes name.
    """
    before, session._rewritten, session._is_one_node = session._rewritten, None, False
    try:
        running, outcome = _prepare(session, providers, settings, before)
        running.find_appearance(session._model_path or session._model_bytes, disabled_optimizers)
        running.start(session, create)
    except Obstacle as obstacle:
        outcome, log = str(obstacle), log_unchanged
    except Exception as error:  # no fault of ours may cost the program its model
        reraise_interrupt(error)
        outcome, log = f"rewriting it gave {type(error).__name__}: {error}", log_fault
    if session._rewritten is None:
        create()  # a bad model fails here, in ORT's terms
        log(outcome)
        outcome = f"left as it is: {outcome}"
    if reports:
        _report(session._model_path or f"a model of {len(session._model_bytes)} bytes", outcome)


def _prepare(
    session: Any, providers: Sequence[Any] | None, settings: Settings, before: Running | None
) -> tuple[Running, str]:
    """Return the model to run, and where it came from. Raises Obstacle."""
    options = CallersOptions(session._sess_options or default_options())
    choose_denormals(options.given)
    check_providers(providers, options.given)
    if saves_model(options.given):
        raise Obstacle("the options save the optimised model, which must open without our ops")
    if before:
        check_weights(options, before.rewritten.outline)
        return before.renewed(options), "rewritten (as before)"
    rewrite = rewrite_for(session._model_path or session._model_bytes, settings, options.given)
    found = rewrite.find(lambda outline: check_weights(options, outline))
    if found.rewritten is None:
        raise Obstacle(found.reason)
    outcome = "rewritten (from the cache)" if found.is_cached else "rewritten"
    return Running(found.rewritten, options), outcome


def _report(model: str, outcome: str) -> None:
    with ignoring(AttributeError, OSError, ValueError):  # it may be absent or closed
        sys.stderr.write(escaped(f"ort-recurrent: {model}: {outcome}") + "\n")
        sys.stderr.flush()
