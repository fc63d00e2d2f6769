"""Locks that a forked child finds free, though another thread held them in the parent."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, cast

# Each lock, and the owner and the function to call if a fork frees it. Neither a lock nor its owner
# is kept alive from here. A `WeakMethod` would print an error if Python exited with a pool open.
_locks: weakref.WeakKeyDictionary[Any, tuple[weakref.ref[Any], Callable[..., None]] | None] = (
    weakref.WeakKeyDictionary()
)


def process_lock(when_freed: Callable[[], None] | None = None) -> threading.RLock:
    """Return a reentrant lock that is freed in a forked child, if its holder is not there.

    ``when_freed`` is then called: a bound method, which drops what the holder left half done.
    The lock is Python's own, so no signal handler can run between taking it and entering a block.
    """
    lock = threading.RLock()
    method = cast(MethodType | None, when_freed)
    _locks[lock] = (weakref.ref(method.__self__), method.__func__) if method else None
    return lock


def _free_abandoned_locks() -> None:
    for lock, when_freed in list(_locks.items()):
        if lock.acquire(blocking=False):
            lock.release()
            continue
        lock._at_fork_reinit()  # as `logging` does with its own
        if when_freed and (owner := when_freed[0]()) is not None:
            when_freed[1](owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_abandoned_locks)
