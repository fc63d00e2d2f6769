"""Log messages and warnings, with a model's own text escaped so that it is safe to print."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import logging

_UNCHANGED = "the model is left as it is"


def escaped(text: str) -> str:
    """Return the text with whatever a terminal would act on escaped, as ESC is to `\\x1b`."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def escape_record(record: logging.LogRecord) -> bool:
    """Escape a log record: a filter for a library that logs a model's names as they are."""
    record.msg, record.args = escaped(record.getMessage()), None
    return True


def log_unchanged(why: str) -> None:
    """Log, at INFO, why a model is left as it is."""
    _log("INFO", _UNCHANGED, why)


def log_fault(why: str) -> None:
    """Log, at WARNING, that a fault of ours left a model as it is.

    The patch uses this in place of a warning, since the program may have made warnings errors.
    """
    _log("WARNING", _UNCHANGED, why)


def log_slow(what: str, why: str) -> None:
    """Log, at INFO, why ``what``, such as "the frames", cannot run in one call."""
    _log("INFO", f"{what} run one at a time", why)


def _log(level: str, outcome: str, why: str) -> None:
    import logging  # slow to import, and a start from the cache has nothing to say

    logger = logging.getLogger("ort_recurrent")
    logger.log(getattr(logging, level), "%s: %s", outcome, escaped(why))


class InternalErrorWarning(RuntimeWarning):
    """The graph pass failed through a bug of its own. The model runs as it is."""


def report_bug(error: Exception) -> str:
    """Warn of an exception that no rule should raise, and return the reason for `explain`."""
    reason = f"ort_recurrent met a bug of its own ({type(error).__name__}: {error})"
    message = f"{reason}, and left the model as it is; please report this"
    warnings.warn(escaped(message), InternalErrorWarning, stacklevel=4)
    return reason
