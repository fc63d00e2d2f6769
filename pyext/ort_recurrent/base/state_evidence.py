"""The evidence from which `find_state` decides: a model's ports, and how values flow in it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Port:
    """The type and shape of an input or an output. None stands for what is not known."""

    dtype: str | None
    shape: tuple[int | None, ...] | None

    def could_be(self, other: "Port") -> bool:
        """Return whether nothing that is known tells the two apart."""
        if self.dtype and other.dtype and self.dtype != other.dtype:
            return False
        if self.shape is None or other.shape is None:
            return True
        if len(self.shape) != len(other.shape):
            return False
        return all(a == b or None in (a, b) for a, b in zip(self.shape, other.shape, strict=True))

    def could_take(self, other: "Port") -> bool:
        """Return what `could_be` does, but with a scalar's shape as unknown, as ORT takes it."""
        return Port(self.dtype, self.shape or None).could_be(Port(other.dtype, other.shape or None))


def ports_of_values(values: Mapping[str, Any]) -> dict[str, Port]:
    """Return the ports that the inputs or the outputs of a real run show."""
    return {
        name: Port(value.dtype.name, value.shape)
        if isinstance(value, np.ndarray | np.generic)
        else Port(type(value).__name__, None)
        for name, value in values.items()
    }


@dataclass(frozen=True)
class CellState:
    """An input that holds the first state of one or more cells or loops."""

    outputs: frozenset[str]  # those that all their last states are moved into
    bypassed: frozenset[str]  # the outputs that are computed from the input outside the cells
    batch_axis: int | None


@dataclass(frozen=True)
class Flow:
    """Which inputs reach which outputs. The first three fields give inputs for each output."""

    computed_from: Mapping[str, frozenset[str]]
    moved_from: Mapping[str, frozenset[str]]  # through slices, joins and the like alone
    # The inputs that the output's value meets on its way to another output. In y = x - last with
    # last_out = x, the value of `last_out` meets `last`.
    meets: Mapping[str, frozenset[str]]
    cells: Mapping[str, CellState] = field(default_factory=dict)  # by input
    cell_results: frozenset[str] = frozenset()  # the outputs that are moved from a cell's

    def updates(self, name: str, output: str) -> bool:
        """Return whether the output is computed from this input and from another."""
        sources = self.computed_from[output]
        return name in sources and len(sources) > 1

    def feeds_back(self, name: str, output: str) -> bool:
        """Return whether the output updates the input, and a further output depends on that."""
        readers = sum(name in sources for sources in self.computed_from.values())
        return self.updates(name, output) and readers > 1


@dataclass(frozen=True)
class Evidence:
    """All that is known of a model when its state is looked for."""

    inputs: Mapping[str, Port]  # in the model's order, as the outputs are
    outputs: Mapping[str, Port]
    flow: Flow | None = None  # None if the graph was not read
    optional: frozenset[str] = frozenset()  # the inputs that have a default
    # The graph pass has recorded its answer. It saw more than a rewritten graph still shows.
    has_record: bool = False


def evidence_of_run(
    feeds: Mapping[str, Any],
    outputs: Mapping[str, Any],
    in_graph: Evidence | None,
    optional: Iterable[str],
    has_record: bool,
) -> Evidence:
    """Return the real types and shapes of one run, with the flow of the graph if that was read."""
    flow = in_graph.flow if in_graph else None
    inputs = ports_of_values(feeds)
    return Evidence(inputs, ports_of_values(outputs), flow, frozenset(optional), has_record)
