"""The keys of the cache. A key covers all that its entry depends on."""

import functools
import hashlib
import os
from importlib.machinery import PathFinder
from pathlib import Path

import numpy as np
import onnxruntime as ort

_SAMPLE_BYTES = 1 << 20


def key_of(*parts: object) -> str:
    """Return a key for strings, numbers and lists of them, in this installation."""
    return digest_of(repr((_installation(), parts)).encode())


def digest_of(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def digest_of_file(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp_of(source: Path | bytes) -> str:
    """Return what nearly always changes with the content, in a time that does not grow with it.

    It may decide that a model is left alone, which is never wrong, and nothing else.
    """
    if isinstance(source, bytes):
        return f"{len(source)} {digest_of(source[:_SAMPLE_BYTES] + source[-_SAMPLE_BYTES:])}"
    status = source.stat()
    times = status.st_mtime_ns, status.st_ctime_ns
    return repr((os.path.abspath(source), status.st_ino, status.st_size, times))


@functools.cache
def _installation() -> str:
    """Our files stand for our version: they are quicker to find, and right in a checkout too.

    Their sizes and dates tell them apart, as they do for Python's own cache of compiled code.
    """
    files = []
    for folder, inner, names in os.walk(Path(__file__).parents[1]):
        inner[:] = [name for name in inner if name != "__pycache__"]
        files += [os.path.join(folder, name) for name in names]
    for package in ("onnx", "onnx_ir"):
        spec = PathFinder.find_spec(package)
        if spec and spec.origin:
            files.append(spec.origin)
    statuses = {file: os.stat(file) for file in sorted(files)}
    stamps = [(file, status.st_size, int(status.st_mtime)) for file, status in statuses.items()]
    return digest_of(repr((ort.__version__, np.__version__, stamps)).encode())
