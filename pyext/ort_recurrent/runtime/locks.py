"""Locks that a forked child finds free, though another thread held them in the parent."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

# Each lock, and the method to call if a fork frees it. Neither is kept alive from here.
_locks: weakref.WeakKeyDictionary[Any, weakref.WeakMethod[Any] | None] = weakref.WeakKeyDictionary()


def process_lock(when_freed: Callable[[], None] | None = None) -> threading.RLock:
    """Return a reentrant lock that is freed in a forked child, if its holder is not there.

    ``when_freed`` is then called: a bound method, which drops what the holder left half done.
    The lock is Python's own, so no signal handler can run between taking it and entering a block.
    """
    lock = threading.RLock()
    _locks[lock] = weakref.WeakMethod(when_freed) if when_freed else None
    return lock


def _free_abandoned_locks() -> None:
    for lock, when_freed in list(_locks.items()):
        if lock.acquire(blocking=False):
            lock.release()
            continue
        lock._at_fork_reinit()  # as `logging` does with its own
        if when_freed and (method := when_freed()):
            method()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_abandoned_locks)
