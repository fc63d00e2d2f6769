"""A recurrent node of any form, with its inputs by name, to read, change and write back."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_recurrent.base.signatures import DOMAIN, GATE_COUNT, INPUTS
from ort_recurrent.compiler.graph import layouts
from ort_recurrent.compiler.graph.fact import Array, Fact, FactSource
from ort_recurrent.compiler.graph.nodes import Declined, attributes_of, why_set_aside
from ort_recurrent.compiler.graph.symbols import Int, new_size

_DEFAULT_LAYOUTS = {
    "Sequence": {"x": "NTI", "state": "NDH", "y": "NDTH", "mask": "NT"},
    "Cell": {"x": "NI", "state": "NH"},
    0: {"x": "TNI", "state": "DNH", "y": "TDNH"},
    1: {"x": "NTI", "state": "NDH", "y": "NTDH"},
}
INPUT_LAYOUTS = {"X": "x", "H0": "state", "C0": "state", "mask": "mask"}
OUTPUT_LAYOUTS = {"Y": "y", "Ho": "final_state", "Co": "final_state"}
FINAL_STATES = {"H0": "Ho", "C0": "Co"}


def is_recurrent(node: ir.Node) -> bool:
    """Return whether the node is a standard LSTM, GRU or RNN, or our sequence or cell op."""
    if why_set_aside(node) or node.op_type not in INPUTS:
        return False
    is_standard_op = node.op_type in GATE_COUNT
    return node.domain == ("" if is_standard_op else DOMAIN)


@dataclass
class RecurrentNode:
    kind: str  # LSTM, GRU or RNN
    form: str  # Sequence, Cell, or empty for a standard node
    inputs: dict[str, ir.Value | Array]  # an array becomes a new initializer
    attributes: dict[str, Any]

    @classmethod
    def read(cls, node: ir.Node) -> "RecurrentNode":
        kind = "LSTM" if node.op_type.startswith("LSTM") else node.op_type[:3]
        named = zip(INPUTS[node.op_type], node.inputs, strict=False)
        inputs: dict[str, ir.Value | Array] = {k: v for k, v in named if v is not None}
        return cls(kind, node.op_type.removeprefix(kind), inputs, attributes_of(node))

    @property
    def op(self) -> str:
        return self.kind + self.form

    @property
    def output_names(self) -> list[str]:
        states = ["Ho", "Co"] if self.kind == "LSTM" else ["Ho"]
        return states if self.form == "Cell" else ["Y", *states]

    @property
    def direction(self) -> str:
        return str(self.attributes.get("direction", "forward")).lower()

    @property
    def directions(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    def value(self, name: str) -> ir.Value | None:
        given = self.inputs.get(name)
        return given if isinstance(given, ir.Value) else None

    def array(self, facts: FactSource, name: str) -> Array | None:
        """Return an input's value, if it is there and constant."""
        given = self.inputs.get(name)
        return given if isinstance(given, np.ndarray) else facts.constant(given)

    def shape(self, facts: FactSource, name: str) -> tuple[Int, ...] | None:
        given = self.inputs.get(name)
        if isinstance(given, ir.Value):
            return facts(given).shape
        return None if given is None else given.shape

    def layout(self, of: str) -> str:
        """Return the layout of "x", "state", "mask", "y" or "final_state"."""
        defaults = _DEFAULT_LAYOUTS.get(self.form or self.attributes.get("layout", 0))
        if defaults is None:
            raise Declined("it is not valid: layout must be 0 or 1")
        default = self.layout("state") if of == "final_state" else defaults[of]
        return str(self.attributes.get(f"{of}_layout", default))

    def sizes(self, facts: FactSource) -> dict[str, Int]:
        """Return T, D, N, I, H, and S, which is the size of h."""

        def size(name: str, letter: str) -> Int:
            layout = self.layout(INPUT_LAYOUTS[name])
            found = layouts.sizes_in(layout, self.shape(facts, name))
            unknown = facts.size_for((self.value(name), layout.find(letter)))
            return found.get(letter, unknown) if letter in layout else 1

        def last(name: str) -> Int:
            shape = self.shape(facts, name)
            return shape[-1] if shape else self.attributes.get("hidden_size") or new_size()

        rows = size("X", "N")
        if self.attributes.get("broadcast_rows"):
            (rows,) = facts.broadcast(
                *((size(name, "N"),) for name in INPUT_LAYOUTS if name in self.inputs)
            )
        hidden = last("projection" if "projection" in self.inputs else "R")
        state = last("R") if "projection" in self.inputs else hidden
        steps, inputs = size("X", "T"), size("X", "I")
        return {"T": steps, "D": self.directions, "N": rows, "I": inputs, "H": hidden, "S": state}

    def output_sizes(self, facts: FactSource, name: str) -> dict[str, Int]:
        sizes = self.sizes(facts)
        first = {"Ho": "H0", "Co": "C0"}.get(name, "")
        given = layouts.sizes_in(self.layout("state"), self.shape(facts, first)).get("N")
        broadcasts = self.form == "Sequence" and self.attributes.get("broadcast_rows")
        if broadcasts and first in self.inputs and given != sizes["N"]:
            # With no steps, a state keeps the rows that it came with.
            sizes["N"] = facts.size_for((self.value(first), sizes["N"], sizes["T"]))
        return sizes | {"H": sizes["H" if name in ("C0", "Co") else "S"]}

    def output_facts(self, facts: FactSource) -> list[Fact]:
        x = self.value("X")
        dtype, found = None if x is None else facts(x).dtype, []
        for name in self.output_names:
            layout, sizes = self.layout(OUTPUT_LAYOUTS[name]), self.output_sizes(facts, name)
            found.append(Fact(dtype, layouts.shape_for(layout, sizes)))
        return found

    def summary(self, facts: FactSource) -> dict[str, int | None]:
        """Return the sizes that `explain` shows; None for one that is free."""
        sizes = self.sizes(facts)
        return {k: v if isinstance(v, int) else None for k, v in sizes.items() if k != "S"}
