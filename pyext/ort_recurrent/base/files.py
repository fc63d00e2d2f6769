"""Finding and mapping files: a model's external data, and the cache's.

These stand in for `os.path.exists` and its like, which would swallow a signal handler's
TimeoutError, since that is an OSError.
"""

import ctypes
import functools
import mmap
import os
import stat
import weakref
from collections.abc import Sequence
from pathlib import Path

from ort_recurrent.base.interrupts import ignoring

_MEMORY_FILE_SYSTEMS = (b"tmpfs", b"ramfs")
_MAP_FAILED = ctypes.c_void_p(-1).value


def status_of(path: Path, *, follow_links: bool = True) -> os.stat_result | None:
    """Return a path's `os.stat`, or None if nothing can be found there."""
    with ignoring(OSError, ValueError):
        return os.stat(path, follow_symlinks=follow_links)
    return None


def is_in_memory(path: Path) -> bool:
    """Return whether a file, or one that is made at this path, lies on a disk of RAM."""
    status = next(filter(None, map(status_of, (path, *path.parents))), None)
    if status is None or os.name != "posix":
        return False
    device = b"%d:%d" % (os.major(status.st_dev), os.minor(status.st_dev))
    with ignoring(OSError), open("/proc/self/mountinfo", "rb") as mounts:
        for line in mounts:  # such as "26 25 0:23 / /dev/shm rw shared:3 - tmpfs tmpfs rw"
            if line.split()[2] == device:
                return line.partition(b" - ")[2].startswith(_MEMORY_FILE_SYSTEMS)
    return False


def mapped(path: Path) -> memoryview:
    """Return a file's bytes, which are read only when they are used and outlast its removal."""
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if not size:
            return memoryview(b"")
        if os.name != "posix":
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        # Python's own mapping holds a file descriptor, of which a process has few.
        address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    content = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(content, _libc().munmap, address, size).atexit = False
    return memoryview(content).cast("B").toreadonly()


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    place = ctypes.c_void_p, ctypes.c_size_t
    libc.mmap.argtypes = [*place, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.mmap.restype = ctypes.c_void_p
    libc.munmap.argtypes = place
    return libc


def data_folders(source: str | os.PathLike[str] | bytes, data_folder: str | None) -> list[Path]:
    """Return the folders in which a model's external data may lie. Names start from the first."""
    if data_folder:
        return [Path(data_folder)]
    if isinstance(source, bytes):
        return []
    # As in ORT, a model that is a link may have its data beside its target: hubs cache so.
    return [Path(source).parent, _real_path(Path(source)).parent]


def find_data_file(location: str, folders: Sequence[Path]) -> Path:
    """Return a file of external data. As in ORT, links must end inside one of the folders."""
    file = Path(os.path.realpath(folders[0] / location, strict=True))
    is_inside = any(_real_path(each) in file.parents for each in folders)
    if not is_inside or not stat.S_ISREG(file.stat().st_mode):
        raise ValueError(f"{location!r} is not a file in the model's folder")
    return file


def _real_path(path: Path) -> Path:
    """Follow links, if the path exists. `Path.resolve` would swallow a signal handler's OSError."""
    with ignoring(OSError):
        return Path(os.path.realpath(path, strict=True))
    return path.absolute()
