"""How much memory some work adds to a fresh process."""

import ctypes
import multiprocessing
from collections.abc import Callable
from typing import Any

from from_tests import resident_bytes


def held_bytes() -> int:
    ctypes.CDLL(None).malloc_trim(0)  # what was freed is not held
    return resident_bytes()


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)
