"""Telling the user about a fault of ours, as opposed to one of the model's."""

import warnings

from ort_recurrent.base.plain_text import escaped


class InternalErrorWarning(RuntimeWarning):
    """The graph pass failed through a bug of its own. The model runs as it is."""


def report_bug(error: Exception) -> str:
    """Warn of an exception that no rule should raise, and return the reason for `explain`."""
    reason = f"ort_recurrent met a bug of its own ({type(error).__name__}: {error})"
    message = f"{reason}, and left the model as it is; please report this"
    warnings.warn(escaped(message), InternalErrorWarning, stacklevel=4)
    return reason
