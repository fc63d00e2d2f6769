"""The cache's folder: where it is, and how its entries come and go.

An entry is a folder named for its key. It is written under another name and then renamed, and never
changes afterwards, so processes need no lock. The folder may hold the user's own files too:
nothing is touched whose name is not an entry's, or that belongs to another user.
"""

import contextlib
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ort_recurrent.base.files import status_of
from ort_recurrent.base.interrupts import ignoring, reraise_interrupt

VARIABLE = "ORT_RECURRENT_CACHE"
MAX_BYTES = 2 << 30
MAX_ENTRIES = 10_000

_ENTRY_NAME = r"[0-9a-f]{64}\.(entry|partial)"
_BLOCK = 4096  # the least that a file or a folder takes
_TRIMS_WHILE_FILLING = 1024


class Listed(NamedTuple):
    """An entry in the folder, with its size in bytes."""

    path: Path
    size: int
    last_used: float


def is_off() -> bool:
    """Return whether the environment turns the cache off."""
    return os.environ.get(VARIABLE, "").lower() == "off"


def cache_folder() -> Path | None:
    """Return the cache's folder, or None if it is off or the user has no home."""
    if is_off():
        return None
    with ignoring(OSError, RuntimeError):
        if chosen := os.environ.get(VARIABLE):
            return Path(os.path.abspath(Path(chosen).expanduser()))
        import platformdirs

        folder = platformdirs.user_cache_path("ort-recurrent", appauthor=False)
        if folder.is_absolute():  # or it starts with a "~" that stands for nothing
            return folder
    return None


def entry_path(folder: Path, name: str) -> Path:
    """Return the path of an entry, which need not exist."""
    return folder / f"{name}.entry"


def _is_own(status: os.stat_result | None) -> bool:
    return status is not None and (os.name == "nt" or status.st_uid == os.geteuid())


def is_trusted(entry: os.stat_result, *, is_added: bool) -> bool:
    """Return whether only the user can have written an entry.

    One from `cache add` may also be root's, or that of whoever owns our code. They could change the
    answers anyway.
    """
    if os.name == "nt":  # its modes say nothing, and the user's folders are private
        return True
    is_shared = entry.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    may_add = is_added and entry.st_uid in (0, os.stat(__file__).st_uid)
    return stat.S_ISDIR(entry.st_mode) and (_is_own(entry) or may_add) and not is_shared


def is_public(path: Path) -> bool:
    """Return whether every user may read a file, or enter a folder."""
    real = path.resolve()
    right = stat.S_IXOTH if real.is_dir() else stat.S_IROTH
    can_be_reached = all(folder.stat().st_mode & stat.S_IXOTH for folder in real.parents)
    return can_be_reached and bool(real.stat().st_mode & right)


@contextlib.contextmanager
def new_entry(folder: Path, name: str, *, is_public: bool) -> Iterator[Path]:
    """Give an empty folder, which then becomes the entry. Raises OSError if there is one."""
    with ignoring(FileExistsError):
        folder.mkdir(0o755 if is_public else 0o700, parents=True)
    partial = _partial_path(folder)
    try:
        partial.mkdir(0o700)
        yield partial
        if is_public:
            for file in partial.iterdir():
                file.chmod(0o644)
            partial.chmod(0o755)
        partial.rename(entry_path(folder, name))
    finally:
        _delete(partial)


def _partial_path(folder: Path) -> Path:
    return folder / f"{os.urandom(32).hex()}.partial"


def _delete(path: Path) -> None:
    import shutil  # slow to import, and not needed for a hit

    status = status_of(path, follow_links=False)
    if status and stat.S_ISDIR(status.st_mode):
        # `ignore_errors` would ignore a signal handler's TimeoutError too.
        shutil.rmtree(path, onerror=lambda _call, _path, error: reraise_interrupt(error[1]))
    elif status:
        with ignoring(OSError):
            path.unlink()


def remove(entry: Path) -> None:
    """Remove an entry, if it is the user's. Sessions that use it go on, as they map its files."""
    if not _is_own(status_of(entry, follow_links=False)):
        return
    doomed = _partial_path(entry.parent)
    with ignoring(OSError):
        entry.rename(doomed)  # so that nobody sees half of it
    _delete(doomed)


def list_entries(folder: Path) -> list[Listed]:
    """Return the user's entries, finished or not, from the last used to the first."""
    names = []
    with ignoring(FileNotFoundError, NotADirectoryError):
        names = os.listdir(folder)
    entries = []
    for path in (folder / name for name in names if re.fullmatch(_ENTRY_NAME, name)):
        with ignoring(OSError):  # another process may have removed it
            if _is_own(status := path.lstat()):
                entries.append(Listed(path, _size_of(path), status.st_mtime))
    return sorted(entries, key=lambda entry: -entry.last_used)


def _size_of(entry: Path) -> int:
    return _BLOCK + sum(max(file.stat().st_size, _BLOCK) for file in entry.iterdir())


def trim(folder: Path, limit: int) -> None:
    """Remove the entries that were used longest ago, until the rest fit."""
    total = 0
    for count, entry in enumerate(list_entries(folder), 1):
        total += entry.size
        if total > limit or count > MAX_ENTRIES:
            remove(entry.path)


def trim_after_adding(entry: Path) -> None:
    """Trim the folder, about once for every 2 MiB that are added: trimming lists every entry.

    Processes share no count, so the key serves as a draw. An entry of 8 KiB wins 1 time in 256.
    """
    draw = int(entry.stem[:8], 16) / 2**32
    if draw * MAX_BYTES < _size_of(entry) * _TRIMS_WHILE_FILLING:
        trim(entry.parent, MAX_BYTES)
