"""Keeping a signal handler's exception from ORT's fallback.

ORT's constructor takes any ValueError or RuntimeError for a provider that failed, and tries again
on the CPU.
"""

import sys
from typing import Any

from ort_recurrent.base.interrupts import reraise_interrupt

CAUGHT_BY_ORT = ValueError, RuntimeError


def stop_fallback_if_interrupted(session: Any, error: Exception) -> None:
    """Raise ``error`` past ORT's constructor, if it comes from a signal handler."""
    try:
        reraise_interrupt(error)
    except BaseException:
        import traceback

        callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())}
        if "_reset_session" not in callers:  # which catches nothing, and whose session lives on
            session._enable_fallback = False
        raise


def is_starting_again(session: Any) -> bool:
    """Return whether `set_providers` has emptied the session, as opposed to its being new."""
    return getattr(session, "_inputs_meta", ()) is None
