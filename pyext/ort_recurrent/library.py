"""Finding the op library and registering it with ONNX Runtime."""

import sys
from pathlib import Path

import onnxruntime as ort

_FILE_NAME = "libort_recurrent" + {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
_REPLACE_STANDARD = "ort_recurrent.replace_standard"
# The library sets this to "all" or "own", for the ops that it added.
_REGISTERED = "ort_recurrent.registered"


def get_library_path() -> str:
    """Return the path of the op library, which a host in any language can register."""
    return str(Path(__file__).with_name(_FILE_NAME))


def config_entry(options: ort.SessionOptions, key: str) -> str | None:
    """Return a session config entry, or None if it is not set."""
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return None


def replaces_standard_ops(options: ort.SessionOptions) -> bool:
    return config_entry(options, _REGISTERED) == "all"


def enable(
    options: ort.SessionOptions | None = None, *, replace_standard: bool = True
) -> ort.SessionOptions:
    """Register the op library on ``options``, or on new ones, and return them.

    Sessions made with them have the ops of the domain ``ort_recurrent``, and run the standard
    LSTM, GRU and RNN on our kernels unless ``replace_standard`` is false. It is safe to repeat;
    the first call decides about the standard ops.
    """
    if options is None:
        options = ort.SessionOptions()
    if replaces_standard_ops(options) and not replace_standard:
        raise ValueError("these options already replace the standard ops; start from new ones")
    if config_entry(options, _REGISTERED) is None:
        if not replace_standard:
            options.add_session_config_entry(_REPLACE_STANDARD, "0")
        options.register_custom_ops_library(get_library_path())
    return options
