"""What became of a session's model, and the words for it."""

from typing import Literal, NamedTuple

from ort_recurrent.base.messages import escaped


class Status(NamedTuple):
    """What became of a session's model, and why. Printed, it gives `summary` and `details`."""

    kind: Literal["rewritten", "no gain", "skipped", "obstacle", "fault", "stock"]
    reason: str = ""  # why it is left as it is
    origin: Literal["", "from the cache", "as before"] = ""  # of a rewritten model, if not the pass
    details: tuple[str, ...] = ()  # what became of the nodes of a rewritten model

    @property
    def is_rewritten(self) -> bool:
        """Whether the session runs a rewritten model."""
        return self.kind == "rewritten"

    @property
    def summary(self) -> str:
        """The line that `run --report` gives for the model."""
        if not self.is_rewritten:
            return f"left as it is: {self.reason}"
        return f"rewritten ({self.origin})" if self.origin else "rewritten"

    def __str__(self) -> str:
        return "\n  ".join(map(escaped, (self.summary, *self.details)))
