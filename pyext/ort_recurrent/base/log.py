"""The package's logger."""

import logging

from ort_recurrent.base.plain_text import escaped

_logger = logging.getLogger("ort_recurrent")


def log_unchanged(why: str) -> None:
    _logger.info("the model is left as it is: %s", escaped(why))
