"""Faster recurrent networks for ONNX Runtime on the CPU."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ort_recurrent import kernels
    from ort_recurrent._core import cpu_target
    from ort_recurrent.base.gates import convert_gates
    from ort_recurrent.compiler.pipeline import explain, rewrite
    from ort_recurrent.compiler.repetition.over import over_frames, over_streams
    from ort_recurrent.compiler.repetition.with_stft import with_stft
    from ort_recurrent.compiler.streaming.streamable import make_streamable
    from ort_recurrent.runtime.library import enable, get_include, get_library_path
    from ort_recurrent.runtime.sessions.patching import patch, unpatch
    from ort_recurrent.runtime.sessions.reporting import status
    from ort_recurrent.runtime.sessions.session import InferenceSession
    from ort_recurrent.runtime.streams.pool import StreamPool
    from ort_recurrent.runtime.streams.stream import Stream

__all__ = [
    "InferenceSession",
    "Stream",
    "StreamPool",
    "convert_gates",
    "cpu_target",
    "enable",
    "explain",
    "get_include",
    "get_library_path",
    "kernels",
    "make_streamable",
    "over_frames",
    "over_streams",
    "patch",
    "rewrite",
    "status",
    "unpatch",
    "with_stft",
]

# Imported on first use: `onnx` takes a second to load, and running a model does not need it.
_MODULE_OF = {
    "InferenceSession": "runtime.sessions.session",
    "Stream": "runtime.streams.stream",
    "StreamPool": "runtime.streams.pool",
    "convert_gates": "base.gates",
    "cpu_target": "_core",
    "enable": "runtime.library",
    "explain": "compiler.pipeline",
    "get_include": "runtime.library",
    "get_library_path": "runtime.library",
    "make_streamable": "compiler.streaming.streamable",
    "over_frames": "compiler.repetition.over",
    "over_streams": "compiler.repetition.over",
    "patch": "runtime.sessions.patching",
    "rewrite": "compiler.pipeline",
    "status": "runtime.sessions.reporting",
    "unpatch": "runtime.sessions.patching",
    "with_stft": "compiler.repetition.with_stft",
}


def __getattr__(name: str) -> Any:
    if name == "kernels":
        return importlib.import_module(f"{__name__}.kernels")
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
