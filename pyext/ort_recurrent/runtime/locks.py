"""A lock that a forked child finds free."""

import os
import threading
from collections.abc import Callable


class ProcessLock:
    """A reentrant lock for each process: the thread that held the parent's is not in the child.

    ``with`` calls the real lock's own methods, so no signal handler can run between taking the
    lock and entering the block.
    """

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    @property
    def __enter__(self) -> Callable[[], bool]:
        return self._own_lock().__enter__

    @property
    def __exit__(self) -> Callable[..., None]:
        return self._own_lock().__exit__

    def _own_lock(self) -> "threading.RLock":
        return self._locks.setdefault(os.getpid(), threading.RLock())
