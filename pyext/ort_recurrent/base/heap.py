"""Return freed memory to the system."""

import sys


def trim_heap() -> None:
    """Give back what glibc's heap holds free, which it keeps if a live block lies above it."""
    if sys.platform == "linux":
        import ctypes

        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
