"""Arrays that a session is bound to, so that a run allocates and converts nothing."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime as ort

Buffers = dict[str, Any]

_CACHE_LINE = 64


def aligned_buffer(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """NumPy aligns to 16 bytes only, and a vector that straddles two cache lines costs double."""
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + _CACHE_LINE, np.uint8)
    start = -room.ctypes.data % _CACHE_LINE
    return room[start : start + size].view(dtype).reshape(shape)


def is_bindable(tensor: Any) -> bool:
    if not isinstance(tensor, np.ndarray):
        return False
    return tensor.dtype.kind in "biuf" and tensor.dtype.isnative and tensor.size > 0


def bind(
    session: ort.InferenceSession, inputs: Mapping[str, Any], outputs: Mapping[str, Any]
) -> ort.IOBinding:
    """The caller must keep the arrays alive for as long as the binding."""
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    for name, array in outputs.items():
        binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    return binding
