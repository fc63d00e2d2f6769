"""The cache's folder: where it is, and how its entries come and go.

An entry is a folder named by its key. It is written under another name and then renamed, and never
changes afterwards, so processes need no lock. The folder may hold the user's own files too:
nothing is touched whose name is not an entry's.
"""

import contextlib
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

VARIABLE = "ORT_RECURRENT_CACHE"
MAX_BYTES = 2 << 30

_ENTRY_NAME = r"[0-9a-f]{64}\.(entry|partial)"
_BLOCK = 4096  # the least that a file or a folder takes


class Listed(NamedTuple):
    path: Path
    size: int
    last_used: float


def is_off() -> bool:
    return os.environ.get(VARIABLE, "").lower() == "off"


def cache_folder() -> Path | None:
    if is_off():
        return None
    if chosen := os.environ.get(VARIABLE):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    import platformdirs

    return platformdirs.user_cache_path("ort-recurrent", appauthor=False)


def entry_path(folder: Path, key: str) -> Path:
    return folder / f"{key}.entry"


def is_private(entry: Path) -> bool:
    """Return whether the user alone can have written it. Raises OSError if it is absent."""
    status = entry.lstat()
    if os.name == "nt":  # its modes say nothing, and the user's folders are private
        return True
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not is_shared


@contextlib.contextmanager
def new_entry(folder: Path, key: str) -> Iterator[Path]:
    """Give an empty folder, which then becomes the entry. Raises OSError if the key has one."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    partial = _partial_path(folder)
    partial.mkdir(0o700)
    try:
        yield partial
        partial.rename(entry_path(folder, key))
    finally:
        _delete(partial)


def _partial_path(folder: Path) -> Path:
    return folder / f"{os.urandom(32).hex()}.partial"


def _delete(path: Path) -> None:
    import shutil  # slow to import, and not needed for a hit

    shutil.rmtree(path, ignore_errors=True)


def remove(entry: Path) -> None:
    """Sessions that use it go on, since they have its files open."""
    doomed = _partial_path(entry.parent)
    with contextlib.suppress(OSError):
        entry.rename(doomed)  # so that nobody sees half of it
        if doomed.is_symlink() or not doomed.is_dir():
            doomed.unlink()
    _delete(doomed)


def list_entries(folder: Path) -> list[Listed]:
    """Return them from the last used to the first, with what writers have left unfinished."""
    entries = []
    for name in os.listdir(folder) if folder.is_dir() else ():
        if re.fullmatch(_ENTRY_NAME, name):
            path = folder / name
            with contextlib.suppress(OSError):  # another process may have removed it
                size = _BLOCK + sum(max(file.stat().st_size, _BLOCK) for file in path.iterdir())
                entries.append(Listed(path, size, path.stat().st_mtime))
    return sorted(entries, key=lambda entry: -entry.last_used)


def trim(folder: Path, limit: int) -> None:
    """Remove the entries that were used longest ago, until the rest fit."""
    total = 0
    for entry in list_entries(folder):
        total += entry.size
        if total > limit:
            remove(entry.path)
