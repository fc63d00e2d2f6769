from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

# The limits on a program. csrc/base/limits.h explains them.
MAX_INSTRUCTIONS: int
MAX_TASKS: int
MAX_PIECES: int
MAX_RANK: int
MAX_NESTING: int
MAX_GUARDS: int
MAX_KEYED_COUNT: int
MAX_KNOWN_COUNT: int
MAX_WINDOW_SETTING: int
MAX_EXTENT: int
MAX_INT8_DEPTH: int
MAX_LAYOUT_LETTERS: int

def cpu_target() -> str:
    """Return the instruction set in use. ``ORT_RECURRENT_TARGET`` caps it."""

def supported_targets() -> list[str]:
    """Return the instruction sets that this CPU runs, slowest first."""

def check_attributes(op: str, attributes: Mapping[str, object], /) -> None:
    """Raise ValueError if the op's kernel would refuse these attributes."""

class Layer:
    def __init__(
        self, op: str, attributes: Mapping[str, object], weights: Sequence[NDArray[Any] | None], /
    ) -> None: ...
    def run(self, inputs: Sequence[NDArray[Any] | None], /) -> list[NDArray[Any]]: ...

class BoundRun:
    is_direct: bool
    def __init__(
        self,
        run: Callable[[], None],
        inputs: Sequence[tuple[str, Any]],
        outputs: Sequence[tuple[str, Any]],
        has_threads: bool,
    ) -> None: ...

class CacheLender:
    weight_bytes: int
    def __init__(self, caches: Sequence[tuple[str, str, int]]) -> None: ...
    def run(self, run: Callable[..., list[Any]], feeds: dict[str, Any]) -> list[Any] | set[str]: ...

def take_back(arrays: Iterable[Any]) -> None: ...

class Transition:
    def __init__(self, run: BoundRun, afterwards: Sequence[tuple[Any, Any]]) -> None: ...

class PoolRows:
    def __init__(self, sides: Sequence[Sequence[Sequence[Any]]]) -> None: ...

class Stepper:
    def __init__(
        self,
        inputs: Sequence[tuple[str, Any]],
        outputs: Sequence[tuple[str, Any]],
        transition: Transition,
    ) -> None: ...
    def try_step(self, inputs: Mapping[str, Any]) -> dict[str, Any] | None: ...
    def try_clip_of_one(self, inputs: Mapping[str, Any]) -> dict[str, Any] | None: ...

class RowStepper:
    def __init__(
        self,
        inputs: Sequence[tuple[str, Any]],
        outputs: Sequence[tuple[str, Any]],
        rows: PoolRows,
        transitions: Sequence[Transition],
    ) -> None: ...
    def try_step(
        self, callers: list[Any], inputs: Mapping[str, Any], written: list[bool]
    ) -> dict[str, Any] | None: ...
    def undo(self) -> None: ...
