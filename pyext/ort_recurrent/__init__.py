"""Faster recurrent networks for ONNX Runtime on the CPU."""

import importlib
from typing import TYPE_CHECKING, Any

from ort_recurrent import kernels
from ort_recurrent._core import cpu_target
from ort_recurrent.base.gates import convert_gates
from ort_recurrent.runtime.library import enable, get_library_path

if TYPE_CHECKING:
    from ort_recurrent.runtime.session import InferenceSession
    from ort_recurrent.runtime.stream import Stream
    from ort_recurrent.transforms.rewriter import explain, rewrite
    from ort_recurrent.transforms.streamable import make_streamable

__all__ = [
    "InferenceSession",
    "Stream",
    "convert_gates",
    "cpu_target",
    "enable",
    "explain",
    "get_library_path",
    "kernels",
    "make_streamable",
    "rewrite",
]

# Imported on first use: `onnx` takes a second to load, and `enable` does not need it.
_MODULE_OF = {
    "InferenceSession": "runtime.session",
    "Stream": "runtime.stream",
    "explain": "transforms.rewriter",
    "make_streamable": "transforms.streamable",
    "rewrite": "transforms.rewriter",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
