"""The keys of the cache. A key covers all that its entry depends on."""

import functools
import hashlib
import os
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

import numpy as np
import onnxruntime as ort

from ort_recurrent.base import denormals

_SAMPLE_BYTES = 1 << 20
_RELEASES = "onnx-", "onnx_ir-", "ort_recurrent-"


def key_of(*parts: object) -> str:
    """Return a key for strings, numbers and lists of them, for these packages."""
    # The pass folds constants in this thread's floating-point mode.
    return digest_of(repr((_installation(), denormals.are_flushed(), parts)).encode())


def own_name(key: str) -> str:
    """Return the name of this user's entry for a key. One from `cache add` has the key itself."""
    return digest_of(f"{key} {os.geteuid() if os.name == 'posix' else ''}".encode())


def digest_of(data: bytes | memoryview) -> str:
    """Return the SHA-256 of bytes, in hexadecimal."""
    return hashlib.sha256(data).hexdigest()


def digest_of_file(path: Path) -> str:
    """Return the SHA-256 of a file, in hexadecimal."""
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp_of(source: Path | bytes) -> str:
    """Return a quick fingerprint: a file's path, size and dates, or a sample of the bytes.

    It may miss a change. So it only ever decides that a model is left alone, which is never wrong.
    """
    if isinstance(source, bytes):
        return f"{len(source)} {digest_of(source[:_SAMPLE_BYTES] + source[-_SAMPLE_BYTES:])}"
    status = source.stat()
    times = status.st_mtime_ns, status.st_ctime_ns
    return repr((os.path.abspath(source), status.st_ino, status.st_size, times))


@functools.cache
def _installation() -> str:
    """Return what tells these versions of the packages from others, wherever they are installed.

    Our files stand for our version: they are quicker to find, and right in a checkout too. Their
    sizes and dates tell them apart, as they do for Python's own cache of compiled code.
    """
    package = Path(__file__).parents[2]
    stamps = sorted(_stamps_in(str(package)))
    sites = {package.parent}
    for name in ("onnx", "onnx_ir"):
        spec = PathFinder.find_spec(name)
        if spec and spec.origin:
            stamps.append(_stamp(name, os.stat(spec.origin)))
            sites.add(Path(spec.origin).parents[1])
    # Some package managers give every file the same date, but these folders' names have versions.
    names = {name for site in sites for name in os.listdir(site) if name.endswith(".dist-info")}
    releases = sorted(name for name in names if name.startswith(_RELEASES))
    return digest_of(repr((ort.__version__, np.__version__, releases, stamps)).encode())


def _stamps_in(folder: str, prefix: str = "") -> Iterator[tuple[str, int, int]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir():
                yield _stamp(prefix + entry.name, entry.stat())
            elif entry.name != "__pycache__":
                yield from _stamps_in(entry.path, f"{prefix}{entry.name}/")


def _stamp(name: str, status: os.stat_result) -> tuple[str, int, int]:
    return name, status.st_size, int(status.st_mtime)
