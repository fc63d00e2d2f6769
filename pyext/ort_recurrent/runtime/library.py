"""Finding the op library and registering it with ONNX Runtime."""

import sys
import weakref
from collections.abc import Collection
from pathlib import Path

import onnxruntime as ort

from ort_recurrent.base import denormals
from ort_recurrent.base.signatures import REPLACED_OPS
from ort_recurrent.runtime.locks import process_lock
from ort_recurrent.runtime.session_options import config_entry, flushes_denormals, has_op

_PACKAGE = Path(__file__).parents[1]
_SUFFIX = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
_REPLACE_STANDARD = "ort_recurrent.replace_standard"
_ONLY_OPS = "ort_recurrent.only_ops"
# The library sets this to "all" or "own", for the ops that it added.
_REGISTERED = "ort_recurrent.registered"

_enabled: weakref.WeakSet[ort.SessionOptions] = weakref.WeakSet()
_enabling = process_lock()


def get_library_path(*, rewrite: bool = False) -> str:
    """Return the path of the op library, which a host in any language can register.

    With ``rewrite``, return that of the second library, which also brings the whole graph pass.
    """
    if rewrite and sys.platform == "win32":
        raise OSError("Windows has no rewrite library; use `ort-recurrent optimize` instead")
    return str(_PACKAGE / f"libort_recurrent{'_rewrite' if rewrite else ''}{_SUFFIX}")


def get_include() -> str:
    """Return the folder of `ort_recurrent.h`, the C API for streams."""
    return str(_PACKAGE / "include")


def replaces_standard_ops(options: ort.SessionOptions) -> bool:
    """Return whether the options were set to run LSTM, GRU and RNN on our kernels."""
    return config_entry(options, _REGISTERED) == "all"


def keeps_standard_ops(options: ort.SessionOptions) -> bool:
    """Return whether the options ask for ORT's own LSTM, GRU and RNN."""
    return config_entry(options, _REPLACE_STANDARD) == "0"


def has_own_ops(options: ort.SessionOptions) -> bool:
    """Return whether our ops really are registered on the options.

    Options that a session hands back keep the config entry that says so, but lose the ops.
    """
    return has_op(options, "ort_recurrent", "RNNCell")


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
    with _enabling:
        if replaces_standard_ops(options) and not replace_standard:
            raise ValueError("these options already replace the standard ops; start from new ones")
        if options not in _enabled:
            _register(options, replace_standard)
            _enabled.add(options)
    if flushes_denormals(options):
        denormals.settle_open_choice(True)
    return options


def enable_own_ops(options: ort.SessionOptions) -> None:
    """Register our own ops, but leave the standard ones, as the options may serve other models."""
    enable(options, replace_standard=replaces_standard_ops(options))


def with_ops(copy: ort.SessionOptions, ops: Collection[str]) -> ort.SessionOptions:
    """Register just these ops, as each costs memory, on a copy of options, and return it."""
    if keeps_standard_ops(copy):
        ops = [op for op in ops if op not in REPLACED_OPS]
    copy.add_session_config_entry(_ONLY_OPS, " ".join(["only", *ops]))  # never empty
    copy.register_custom_ops_library(get_library_path())
    with _enabling:
        _enabled.add(copy)
    return copy


def serves_one_model(options: ort.SessionOptions) -> bool:
    """Return whether the options come from `with_ops`."""
    return config_entry(options, _ONLY_OPS) is not None


def _register(options: ort.SessionOptions, replace_standard: bool) -> None:
    if config_entry(options, _REGISTERED):
        if has_own_ops(options):
            return
        options.add_session_config_entry(_REGISTERED, "")
    elif not replace_standard and not keeps_standard_ops(options):
        options.add_session_config_entry(_REPLACE_STANDARD, "0")
    options.register_custom_ops_library(get_library_path())
