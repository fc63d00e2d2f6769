"""What a rewrite tells the user. `explain` returns the decisions, and the CLI prints it all."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from ort_recurrent.compiler.graph.nodes import Declined, label

# Why a node stays, if no pass has looked at it.
APART = "it lies apart from what is compiled"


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


class Report:
    """Collects what the passes did, and why. Nothing in it affects the model that they make."""

    def __init__(self) -> None:
        self.decisions: list[Decision] = []
        self.compiled: list[CompiledLayers] = []
        self.why_left: dict[ir.Node, str] = {}
        self.in_programs: set[ir.Node] = set()  # the layers that `compiled` counts
        self._decisions_of: dict[ir.Node, list[Decision]] = {}  # for each new op of ours

    @contextlib.contextmanager
    def deciding(self, name: str, op: str) -> Iterator[Decision]:
        """Record a decision. If the block raises Declined, catch it and record the reason."""
        decision = Decision(name, op)
        self.decisions.append(decision)
        try:
            yield decision
        except Declined as declined:
            decision.reason = str(declined)

    def decide_for_layer(self, node: ir.Node) -> None:
        """Record a decision on a recurrent node that is compiled as any other layer is."""
        with self.deciding(label(node), node.op_type) as decision:
            if node not in self.in_programs:
                raise Declined(self.why_left.get(node, APART))
            decision.becomes = "TensorIterator"

    def leave(self, nodes: Iterable[ir.Node], reason: str) -> None:
        """Record why these nodes are left to ORT."""
        self.why_left |= dict.fromkeys(nodes, reason)

    def replaced(self, new: ir.Node, old: Iterable[ir.Node], decision: Decision | None) -> None:
        """Record the new op as what ``decision``, and those of the old nodes, have become."""
        decisions = [each for node in old for each in self._decisions_of.pop(node, [])]
        self._decisions_of[new] = decisions + ([decision] if decision else [])
        # A cell that goes on into a program has still become that cell.
        for each in self._decisions_of[new]:
            if each is decision or new.op_type.endswith("Sequence"):
                each.becomes = new.op_type
