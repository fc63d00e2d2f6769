"""Which models a patch rewrites, by glob patterns on their paths."""

import os
from collections.abc import Iterable
from fnmatch import fnmatch
from typing import NamedTuple

from ort_recurrent.base.interrupts import ignoring

BYTES_PATH = "<bytes>"  # stands for the path of a model that is given as bytes

Pattern = str | os.PathLike[str]
Patterns = Pattern | Iterable[Pattern]


class Selection(NamedTuple):
    """The patterns of `only` and `skip`, in a form that does not depend on the working folder."""

    only: tuple[str, ...]
    skip: tuple[str, ...]

    def why_skipped(self, path: str | None) -> str:
        """Return why a model is not to be rewritten, or "" if it is. Bytes have no ``path``."""
        if not self.only and not self.skip:
            return ""
        names = _names_of(os.fsdecode(path)) if path else [BYTES_PATH]
        for pattern in self.skip:
            if _matches(names, pattern):
                return f"it matches {pattern!r} in skip"
        if self.only and not any(_matches(names, pattern) for pattern in self.only):
            return f"it matches none of {', '.join(map(repr, self.only))} in only"
        return ""


def select(only: Patterns, skip: Patterns) -> Selection:
    """Return the selection for a user's patterns. A string or a path alone is one pattern."""
    return Selection(_settled(only), _settled(skip))


def _settled(patterns: Patterns) -> tuple[str, ...]:
    several = [patterns] if isinstance(patterns, str | bytes | os.PathLike) else patterns
    return tuple(anchored(os.fsdecode(each)) for each in several)


def anchored(pattern: str) -> str:
    """Return a pattern with a leading `.`, `..` or `~` spelled out. Raises ValueError."""
    if not pattern:  # from an unset variable, most likely; as `only` it would turn us off
        raise ValueError("a pattern in only or skip is empty")
    first, _, rest = os.path.normcase(pattern).partition(os.sep)
    if first not in (os.curdir, os.pardir, "~"):
        return pattern
    import glob

    folder = os.path.abspath(os.path.expanduser(first))
    return os.path.normpath(os.path.join(glob.escape(folder), rest))


def _names_of(path: str) -> list[str]:
    """Return a file's absolute path, with its links as they are and resolved."""
    with ignoring(OSError, ValueError):  # ORT has its own errors for a path that leads nowhere
        return [os.path.abspath(path), os.path.realpath(path)]
    return [path]


def _matches(names: Iterable[str], pattern: str) -> bool:
    """Return whether a pattern fits a whole path, or as many of its last parts as it has itself."""
    pattern = os.path.normcase(pattern)
    for name in map(os.path.normcase, names):
        end = os.sep.join(name.split(os.sep)[-1 - pattern.count(os.sep) :])
        # A plain path may hold brackets, which a pattern would read as a set of letters.
        if end == pattern or fnmatch(name, pattern) or fnmatch(end, pattern):
            return True
    return False
