"""Puts a model into the cache for every kind of host, and for every user who may read the model."""

import json
import os
import subprocess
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
    for runtime in runtimes[:1]:
        yield _add_natively("native programs under run", runtime, model, "model", weights)
    for runtime in runtimes:
        yield _add_natively("the session option, ORT {}", runtime, model, "graph", weights)


def _add_for_python(model: Path, weights: WeightType | None) -> Added:
    rewrite = CachedRewrite(model, Settings(weights, ()), None, is_mappable=True, adds=True)
    found = rewrite.find(lambda outline: None)
    if found.rewritten is None:
        return Added("Python", Status("no gain", found.reason).summary)
    if isinstance(found.rewritten.model, ModelInMemory):
        raise Obstacle(f"it cannot be written to {cache_folder.cache_folder()}")
    Running(found.rewritten, CallersOptions(default_options())).find_appearance(model, None)
    return Added("Python", Status("rewritten").summary)


def _add_natively(
    host: str, runtime: Path, model: Path, kind: str, weights: WeightType | None
) -> Added:
    """``host`` may have a place for ORT's version."""
    script = Path(__file__).with_name("add_natively.py")
    arguments = get_library_path(rewrite=True), runtime.absolute(), model, kind, weights or ""
    done = subprocess.run([sys.executable, "-I", "-S", script, *arguments], capture_output=True)
    if done.returncode:
        cause = os.fsdecode(done.stderr).strip().rpartition("\n")[2]
        raise Obstacle(f"{runtime} could not be used: {cause}")
    version, summary, is_fault = json.loads(done.stdout.splitlines()[-1])
    return Added(host.format(version), summary, is_fault)
