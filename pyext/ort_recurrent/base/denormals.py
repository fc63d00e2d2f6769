"""Keeps our probe sessions from deciding whether denormal numbers are flushed to zero.

ORT obeys `session.set_denormal_as_zero` once in a process: the first session sets the
floating-point mode of its thread. Suppose that a program calls `rewrite`, and then starts a session
with that setting. A probe inside `rewrite` came first, so ORT ignores the setting. We therefore put
the mode back after such a probe, and set it ourselves when the program's options first reach us.
"""

import ctypes
import os
import sys
from collections.abc import Callable

SETTING = "session.set_denormal_as_zero"

# Creates a session that flushes denormals to zero, or one that does not.
OpenSession = Callable[[bool], object]

_MODE_BYTES = 256  # more than any platform's fenv_t

_has_opened = False
# While the choice is open: the two modes, by whether they flush.
_modes: dict[bool, bytes] = {}


def are_flushed() -> bool:
    """Return whether this thread rounds denormal numbers to zero."""
    return sys.float_info.min / 2 == 0


def keep_choice_open(open_session: OpenSession) -> None:
    """Make sure that no later probe is the first session, and leave the thread's mode as it is."""
    global _has_opened
    if _has_opened:
        return
    flushed, mode = are_flushed(), _current_mode()
    try:
        open_session(not flushed)  # the mode changes only if this is the first
    finally:
        if are_flushed() != flushed:
            _modes.update({flushed: mode, not flushed: _current_mode()})
            _math_library().fesetenv(mode)
    _has_opened = True


def choose(flushes: bool, open_session: OpenSession) -> None:
    """Set the mode as ORT would for the program's session, before any probe runs for it."""
    global _has_opened
    if not _has_opened:
        open_session(flushes)
        _has_opened = True
    settle_open_choice(flushes)


def settle_open_choice(flushes: bool) -> None:
    """Set the thread's mode, if a probe has taken the turn of the program's first session."""
    if mode := _modes.get(flushes):
        _math_library().fesetenv(mode)
    _modes.clear()


def _current_mode() -> bytes:
    mode = ctypes.create_string_buffer(_MODE_BYTES)
    _math_library().fegetenv(mode)
    return mode.raw


def _math_library() -> ctypes.CDLL:
    return ctypes.CDLL("ucrtbase" if os.name == "nt" else None)
