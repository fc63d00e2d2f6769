"""Puts a model into the cache for every kind of host, and for every user who may read the model."""

import ctypes
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import onnxruntime as ort

from ort_recurrent.base.precision import WeightType
from ort_recurrent.runtime.cache import folder as cache_folder
from ort_recurrent.runtime.cache.entries import ModelInMemory
from ort_recurrent.runtime.cache.rewrites import CachedRewrite, Obstacle, Settings
from ort_recurrent.runtime.library import get_library_path
from ort_recurrent.runtime.session_options import CallersOptions, default_options
from ort_recurrent.runtime.sessions.running import Running
from ort_recurrent.runtime.sessions.status import Status


class Added(NamedTuple):
    """What became of a model for one kind of host."""

    host: str
    summary: str
    is_fault: bool = False


def add(model: Path, weights: WeightType | None, runtimes: Sequence[Path]) -> Iterator[Added]:
    """Add the model. ``runtimes`` are the ORT libraries of hosts that use the session option."""
    yield _add_for_python(model, weights)
    if os.name != "posix":
        return
    runtimes = runtimes or sorted(Path(ort.__file__).parent.glob("capi/libonnxruntime.*"))[:1]
    for index, runtime in enumerate(runtimes):
        base, version = _api_base_of(runtime)
        if index == 0:
            yield Added("native programs under run", *_add_natively(base, model, False, weights))
        yield Added(
            f"the session option, ORT {version}", *_add_natively(base, model, True, weights)
        )


def _add_for_python(model: Path, weights: WeightType | None) -> Added:
    rewrite = CachedRewrite(model, Settings(weights, ()), None, is_mappable=True, adds=True)
    found = rewrite.find(lambda outline: None)
    if found.rewritten is None:
        return Added("Python", Status("no gain", found.reason).summary)
    if isinstance(found.rewritten.model, ModelInMemory):
        raise Obstacle(f"it cannot be written to {cache_folder.cache_folder()}")
    Running(found.rewritten, CallersOptions(default_options())).find_appearance(model, None)
    return Added("Python", Status("rewritten").summary)


def _api_base_of(runtime: Path) -> tuple[int, str]:
    """Return the address of a library's OrtApiBase, and its version."""
    get_base = ctypes.CDLL(os.path.abspath(runtime)).OrtGetApiBase
    get_base.restype = ctypes.c_void_p
    base = get_base()
    _, get_version = (ctypes.CFUNCTYPE(ctypes.c_char_p) * 2).from_address(base)
    return base, get_version().decode()


def _add_natively(
    base: int, model: Path, as_graph: bool, weights: WeightType | None
) -> tuple[str, bool]:
    add_to_cache = ctypes.CDLL(get_library_path(rewrite=True)).OrtRecurrentAddToCache
    add_to_cache.restype = ctypes.c_char_p
    is_fault = ctypes.c_bool()
    summary = add_to_cache(
        ctypes.c_void_p(base),
        os.fsencode(model),
        ctypes.c_bool(as_graph),
        os.fsencode(sys.executable),
        (weights or "").encode(),
        ctypes.byref(is_fault),
    )
    return os.fsdecode(summary), is_fault.value
