"""Arrays that a session is bound to, so that a run allocates and converts nothing."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import onnxruntime as ort

from ort_recurrent._core import BoundRun
from ort_recurrent.runtime.library import replay_api
from ort_recurrent.runtime.stream_model import overrides, quiet_run_options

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
) -> BoundRun:
    """The caller must keep the arrays alive for as long as the result."""
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    for name, array in outputs.items():
        binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    # A run fails if an output outgrows its buffer, and the step then succeeds in the plain way.
    quiet = quiet_run_options()
    if overrides(session, "run_with_iobinding"):  # a subclass must see every run
        return BoundRun(partial(session.run_with_iobinding, binding, quiet), 0, [], [], True)

    # This is quicker than ORT's Python around it. It also holds on to the very session that is
    # bound, which `set_providers` would replace.
    run = partial(session._sess.run_with_iobinding, binding._iobinding, quiet)
    options = session.get_session_options()
    may_replay = getattr(session, "_is_one_node", False) and not options.enable_profiling
    has_threads = options.intra_op_num_threads != 1 or not options.use_per_session_threads
    api = replay_api() if may_replay else 0
    return BoundRun(run, api, _addresses(inputs), _addresses(outputs), has_threads)


def _addresses(arrays: Mapping[str, Any]) -> list[int]:
    return [array.ctypes.data for array in arrays.values()]
