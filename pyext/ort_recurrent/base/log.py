"""The package's logger."""

from ort_recurrent.base.plain_text import escaped


def log_unchanged(why: str) -> None:
    _log("INFO", why)


def log_fault(why: str) -> None:
    """For where a warning will not do, since the program may have made warnings errors."""
    _log("WARNING", why)


def _log(level: str, why: str) -> None:
    import logging  # slow to import, and a start from the cache has nothing to say

    logger = logging.getLogger("ort_recurrent")
    logger.log(getattr(logging, level), "the model is left as it is: %s", escaped(why))
