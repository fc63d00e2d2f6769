"""The environment in which `run` starts a command, so that its processes reach ort-recurrent."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_PRELOADED = _PACKAGE / "libort_recurrent_preload.so"


def for_python(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables with which any Python patches ORT as it imports it."""
    return _joined(environment, "PYTHONPATH", first=str(_PACKAGE / "cli" / "startup"))


def for_native_programs(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables with which a program that uses ORT's C API gets the graph pass."""
    python = {"ORT_RECURRENT_PYTHON": environment.get("ORT_RECURRENT_PYTHON") or sys.executable}
    if sys.platform != "linux" or ":" in str(_PACKAGE):  # the loader's lists cannot hold one
        return python
    # AddressSanitizer refuses to start after any preloaded library, unless it is told to.
    shared = python | _joined(environment, "ASAN_OPTIONS", first="verify_asan_link_order=0")
    if " " not in str(_PACKAGE):
        return shared | _joined(environment, "LD_PRELOAD", last=str(_PRELOADED))
    # A space would divide the path in this list, but does not in the other.
    by_name = _joined(environment, "LD_PRELOAD", last=_PRELOADED.name)
    return shared | by_name | _joined(environment, "LD_LIBRARY_PATH", last=str(_PACKAGE))


def _joined(
    environment: Mapping[str, str], name: str, first: str = "", last: str = ""
) -> dict[str, str]:
    return {name: os.pathsep.join(filter(None, (first, environment.get(name), last)))}
