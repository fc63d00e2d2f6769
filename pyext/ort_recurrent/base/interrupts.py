"""Lets a signal handler's exception through the clauses that catch our own errors.

A job's time limit is often a handler that raises. Python runs it between any two of our
instructions, and it may raise any type: `TimeoutError`, for one, is an `OSError`. So a clause that
catches a type other than our own first asks where the exception came from.
"""

import _signal  # type: ignore[import-not-found]
import functools
import importlib
import sys
import threading
from types import CodeType, FrameType


def reraise_interrupt(error: BaseException) -> None:
    """Raise the exception of a signal handler, if ``error`` is one or a library has wrapped one."""
    seen = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        if _is_from_handler(cause):
            raise cause
        seen.add(id(cause))
        cause = cause.__cause__


class ignoring:
    """Suppress errors of these types in a block, but not those that a signal handler raises."""

    def __init__(self, *types: type[Exception]) -> None:
        self._types = types

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, self._types):
            return False
        reraise_interrupt(error)
        return True


def import_whole(name: str) -> None:
    """Import a slow module on another thread, where no signal handler can cut that short.

    A package whose import is interrupted stays broken for the rest of the process, for the
    program as for us. A handler's exception is raised once the import has finished.
    """
    if name in sys.modules or threading.current_thread() is not threading.main_thread():
        return  # handlers run only on the main thread
    with ignoring(RuntimeError):  # no thread can start, so the caller's own import must do
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(1) as pool:
            pool.submit(importlib.import_module, name).result()


def _is_from_handler(error: BaseException) -> bool:
    # The first entry is the frame that caught it, which may itself be running inside a handler.
    entry = error.__traceback__ and error.__traceback__.tb_next
    if entry is None:
        return False
    # The wrappers in `signal` catch ValueError, and would swallow a handler's that arrives now.
    handlers = {_code_of(_signal.getsignal(number)) for number in _signal.valid_signals()}
    while entry is not None:
        if entry.tb_frame.f_code in handlers or _was_given_its_caller(entry.tb_frame):
            return True
        entry = entry.tb_next
    return False


def _code_of(handler: object) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if callable(handler) and not hasattr(handler, "__code__"):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


def _was_given_its_caller(frame: FrameType) -> bool:
    """Recognise a handler that has uninstalled itself: it is passed the frame that it stopped."""
    values = list(frame.f_locals.values())
    values += [each for value in values if type(value) is tuple for each in value[-2:]]
    return frame.f_back is not None and any(value is frame.f_back for value in values)
