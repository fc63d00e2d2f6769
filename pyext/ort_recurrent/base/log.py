"""The package's logger."""

from ort_recurrent.base.plain_text import escaped

_UNCHANGED = "the model is left as it is"


def log_unchanged(why: str) -> None:
    _log("INFO", _UNCHANGED, why)


def log_fault(why: str) -> None:
    """For where a warning will not do, since the program may have made warnings errors."""
    _log("WARNING", _UNCHANGED, why)


def log_slow(what: str, why: str) -> None:
    _log("INFO", f"{what} run one at a time", why)


def _log(level: str, outcome: str, why: str) -> None:
    import logging  # slow to import, and a start from the cache has nothing to say

    logger = logging.getLogger("ort_recurrent")
    logger.log(getattr(logging, level), "%s: %s", outcome, escaped(why))
