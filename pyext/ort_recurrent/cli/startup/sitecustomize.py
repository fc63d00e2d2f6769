# Python imports this as it starts, in each process under `ort-recurrent run`. It waits for ORT to
# be imported and then patches it. Any Python may be started, so it imports nothing new until then.

import os
import sys

TYPE_CHECKING = False  # `typing` is not imported yet
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def _patch() -> None:
    try:
        from ort_recurrent.base.interrupts import reraise_interrupt
    except (ImportError, SyntaxError, TypeError) as error:  # this Python lacks us, or is too old
        _say_unpatched(error)
        return
    try:
        import json

        from ort_recurrent.runtime.sessions.patching import Patch
        from ort_recurrent.runtime.sessions.selection import select

        weights: Any = os.environ.get("ORT_RECURRENT_RUN_WEIGHTS") or None
        only, skip = json.loads(os.environ.get("ORT_RECURRENT_RUN_PATTERNS") or "[[], []]")
        Patch(
            weights,
            (),
            select(only, skip),
            reports=bool(os.environ.get("ORT_RECURRENT_RUN_REPORT")),
        )
    except Exception as error:  # the program goes on without us
        reraise_interrupt(error)
        _say_unpatched(error)


def _say_unpatched(error: Exception) -> None:
    if sys.stderr:
        print(f"ort-recurrent: {sys.executable} is not patched: {error}", file=sys.stderr)


class _PatchingLoader:
    """Stands in for ORT's loader until the module runs."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        module.__loader__ = self._loader
        if module.__spec__:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _patch()


class _OrtFinder:
    def __init__(self) -> None:
        self._is_asking = False  # another finder may ask us in turn

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name != "onnxruntime" or self._is_asking:
            return None
        import importlib.util

        self._is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec and spec.loader:
            spec.loader = _PatchingLoader(spec.loader)  # type: ignore[assignment]
        return spec


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    if "onnxruntime" in sys.modules:  # by a .pth file
        _patch()
    else:
        sys.meta_path.insert(0, _OrtFinder())

    # Give way to the sitecustomize that this one hides.
    this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this_module)


if __name__ == "sitecustomize":
    _start()
