"""What the cache asks of the file system.

`os.path.exists` and its like would swallow a signal handler's TimeoutError, which is an OSError.
"""

import ctypes
import functools
import mmap
import os
import weakref
from pathlib import Path

from ort_recurrent.base.interrupts import ignoring

_MEMORY_FILE_SYSTEMS = (b"tmpfs", b"ramfs")
_MAP_FAILED = ctypes.c_void_p(-1).value


def status_of(path: Path, *, follow_links: bool = True) -> os.stat_result | None:
    """Return None if nothing can be found at the path."""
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
