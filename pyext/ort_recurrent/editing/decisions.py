"""What `explain` reports."""

import dataclasses


@dataclasses.dataclass
class Decision:
    """What becomes of one recurrent node, loop or spelled-out cell."""

    node: str
    op: str
    sizes: dict[str, int | None] = dataclasses.field(default_factory=dict)
    becomes: str | None = None
    reason: str | None = None  # why it stays

    def __str__(self) -> str:
        outcome = f"becomes {self.becomes}" if self.becomes else f"stays: {self.reason}"
        return f"{self.op} {self.node!r} {outcome}"
