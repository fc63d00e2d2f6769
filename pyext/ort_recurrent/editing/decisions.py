"""What a rewrite reports: `explain` gives the decisions, and the command line all three."""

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


@dataclasses.dataclass
class CompiledLayers:
    """A program that runs once a call, and how many nodes of each op it stands for."""

    node: str
    ops: dict[str, int]


@dataclasses.dataclass
class LeftToOrt:
    """A node of a rewritten model that ORT runs itself."""

    node: str
    op: str
    reason: str
