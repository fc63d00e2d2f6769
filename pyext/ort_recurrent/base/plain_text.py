"""Text from a model stays text, wherever it is printed."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import logging


def escaped(text: str) -> str:
    """Escape whatever a terminal would act on."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def escape_record(record: logging.LogRecord) -> bool:
    """A filter for the logger of a library that prints a model's names as they are."""
    record.msg, record.args = escaped(record.getMessage()), None
    return True
