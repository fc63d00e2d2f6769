from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

def cpu_target() -> str:
    """Return the instruction set in use. ``ORT_RECURRENT_TARGET`` caps it."""

def supported_targets() -> list[str]:
    """Return the instruction sets that this CPU runs, slowest first."""

class Layer:
    def __init__(
        self, op: str, attributes: Mapping[str, object], weights: Sequence[NDArray[Any] | None], /
    ) -> None: ...
    def run(self, inputs: Sequence[NDArray[Any] | None], /) -> list[NDArray[Any]]: ...
