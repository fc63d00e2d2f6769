"""Which of ORT's execution providers gets a model's nodes."""

from collections.abc import Iterable

CPU = "CPUExecutionProvider"
# The CPU wheel lists it first, but it takes no ordinary node.
_AZURE = "AzureExecutionProvider"


def runs_on_cpu(providers: Iterable[str]) -> bool:
    """Return whether, of the providers that a session really has, the CPU chooses nodes first."""
    return next((name for name in providers if name != _AZURE), CPU) == CPU
