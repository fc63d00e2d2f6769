"""Copies a caller's SessionOptions, and finds out what is in them.

ORT can neither copy options nor list their contents. So we load tiny models with them, from
`probe_models`, and see what comes out.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import _pybind_state as ort_core

from ort_recurrent.base import denormals
from ort_recurrent.base.interrupts import ignoring, reraise_interrupt
from ort_recurrent.base.probe_options import (
    CPU,
    FATAL_ONLY,
    ORT_ERRORS,
    open_empty_session,
    probe_options,
    read_model,
    run_probe,
    start_on_cpu,
)
from ort_recurrent.runtime import probe_models

if TYPE_CHECKING:
    import onnx

DATA_FOLDER = "session.model_external_initializers_file_folder_path"

_AZURE = "AzureExecutionProvider"  # the CPU wheel lists it first, but it takes no ordinary node
_EXTENSIONS_DOMAIN = "ai.onnx.contrib"
_MARK = np.array([np.pi], np.float32).tobytes()
# With these settings a session writes no file and no log, and starts no thread.
_QUIET = {
    "enable_profiling": False,
    "optimized_model_filepath": "",
    "log_severity_level": FATAL_ONLY,
    "intra_op_num_threads": 1,
    "execution_mode": ort.ExecutionMode.ORT_SEQUENTIAL,
}


def default_options() -> ort.SessionOptions:
    """Return what ORT uses for a session without options. A program may replace that function."""
    return ort_core.get_default_session_options()


def config_entry(options: ort.SessionOptions, key: str) -> str | None:
    """Return a session config entry, or None if it is not set."""
    with ignoring(RuntimeError):
        return str(options.get_session_config_entry(key))
    return None


def flushes_denormals(options: ort.SessionOptions) -> bool:
    """Return whether the options ask for denormal numbers to be flushed to zero."""
    return config_entry(options, denormals.SETTING) == "1"


def choose_denormals(options: ort.SessionOptions) -> None:
    """Apply the options' setting for denormals, if this is the program's first session."""
    denormals.choose(flushes_denormals(options), open_empty_session)


def saves_model(options: ort.SessionOptions) -> bool:
    """Return whether ORT writes the model to a file as it starts a session."""
    return (
        bool(options.optimized_model_filepath) or config_entry(options, "ep.context_enable") == "1"
    )


class CallersOptions:
    """A caller's options, and copies of them as they were when the first was asked for.

    A copy has the same settings and weights, but no custom ops and no providers.
    """

    def __init__(self, given: ort.SessionOptions) -> None:
        self.given = given
        self._settings = _settings_of(given)
        self._quiet: ort.SessionOptions | None = None

    def quiet_copy(self) -> ort.SessionOptions:
        """Return a copy for a probe, which writes no file and no log, and starts no thread."""
        if self._quiet is None:
            # Only a session copies options, so just this one has the caller's threads and log.
            self._quiet = _with_settings(_copy_of(self.given), _QUIET)
        return _copy_of(self._quiet)

    def copy(self) -> ort.SessionOptions:
        """Return a copy with all of the caller's settings."""
        return _with_settings(self.quiet_copy(), self._settings)

    def copy_as_in(self, used: ort.SessionOptions) -> ort.SessionOptions:
        """Return a copy with the changes that ORT made to ``used``, as to its execution mode."""
        return _with_settings(self.quiet_copy(), _settings_of(used))

    def supply_weights(self, names: Collection[str], files: Collection[str]) -> bool:
        """Return whether the options replace any of these initializers or files of data."""
        copy = self.quiet_copy()
        copy.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        return _replaces_initializers(copy, names) or (bool(files) and _holds_files(copy))

    def sizes_for(self, dimensions: Sequence[Sequence[str]]) -> list[Any]:
        """Return the size that the options give each free dimension, a name and a denotation."""
        if not dimensions:
            return []
        session = read_model(probe_models.model_of_dimensions(dimensions), self.quiet_copy())
        start_on_cpu(session)
        return list(session.inputs_meta[0].shape)


def _settings_of(options: ort.SessionOptions) -> dict[str, Any]:
    return {name: getattr(options, name) for name in _QUIET}


def _with_settings(options: ort.SessionOptions, settings: dict[str, Any]) -> ort.SessionOptions:
    for name, value in settings.items():
        setattr(options, name, value)
    return options


def _copy_of(options: ort.SessionOptions) -> ort.SessionOptions:
    # A session that has started has saved its optimised model, and forgotten any external weights.
    session = read_model(probe_models.model_of_input(), options)
    discard_profile(session)
    return session.session_options


def discard_profile(session: Any) -> None:
    """Remove the profile, if any, that ORT opened for a session which the caller never sees."""
    if path := session.end_profiling():
        with ignoring(OSError):
            os.remove(path)


def _replaces_initializers(options: ort.SessionOptions, names: Collection[str]) -> bool:
    if not names:
        return False
    with ignoring(*ORT_ERRORS):
        values = run_probe(probe_models.model_of_weights(names, _MARK), options, {})
        return any(value.tobytes() != _MARK for value in values)
    return True  # a replacement does not fit the mark


def _holds_files(options: ort.SessionOptions) -> bool:
    """Return whether the options have files in memory. ORT then looks for no other on disk."""
    try:
        run_probe(probe_models.model_of_file("ort_recurrent.absent"), options, {})
    except ORT_ERRORS as error:
        reraise_interrupt(error)
        return "not found from the table" in str(error)
    return False


@functools.cache
def data_folder_serves_files() -> bool:
    """Return whether DATA_FOLDER holds for a model given by its path, and not only for bytes.

    In ORT 1.25 it does not. Raises OSError if no temporary file can be written.
    """
    import tempfile  # slow to import, and few programs set that entry

    with tempfile.TemporaryDirectory(prefix="ort_recurrent.") as root:
        model, folder = Path(root, "model.onnx"), Path(root, "named")
        folder.mkdir()
        model.write_bytes(probe_models.model_of_file("byte"))
        Path(root, "byte").write_bytes(b"\0")
        Path(folder, "byte").write_bytes(b"\1")
        options = probe_options()
        options.add_session_config_entry(DATA_FOLDER, str(folder))
        return bool(run_probe(str(model), options, {})[0].item())


def has_op(options: ort.SessionOptions, domain: str, op: str) -> bool:
    """Return whether a session with these options knows an op."""
    try:
        discard_profile(read_model(probe_models.model_of_node(domain, op), options))
    except ORT_ERRORS as error:
        reraise_interrupt(error)
        refusals = "is not a registered function/op", "No Op registered for"
        return not any(refusal in str(error) for refusal in refusals)
    return True


def extension_op_in(model: onnx.ModelProto) -> str | None:
    """Return one of the ops of onnxruntime-extensions that the model uses."""
    from ort_recurrent.compiler.graph.model_files import nodes_in

    ops = (node.op_type for node in nodes_in(model) if node.domain == _EXTENSIONS_DOMAIN)
    return next(ops, None)


def register_extensions(op: str | None, options: ort.SessionOptions) -> None:
    """Register onnxruntime-extensions for one of its ops. Doing so twice would be an error."""
    if op is None or has_op(options, _EXTENSIONS_DOMAIN, op):
        return
    try:
        import onnxruntime_extensions
    except ImportError as error:
        reraise_interrupt(error)
        raise ImportError(
            f"the model uses {op!r} of {_EXTENSIONS_DOMAIN}, which needs onnxruntime-extensions: "
            "pip install 'ort-recurrent[extensions]'"
        ) from None
    options.register_custom_ops_library(onnxruntime_extensions.get_library_path())


def check_opset(model: onnx.ModelProto) -> None:
    """Raise stock ORT's error if the model is too new. With our standard ops, ORT does not look."""
    for entry in model.opset_import:
        if entry.domain in ("", "ai.onnx"):
            _load_in_stock(max(entry.version, 0))


@functools.cache
def _load_in_stock(opset: int) -> None:
    read_model(probe_models.model_of_input(opset), probe_options())


def runs_on_cpu(providers: Iterable[str]) -> bool:
    """Return whether, of the providers that a session really has, the CPU chooses nodes first."""
    return next((name for name in providers if name != _AZURE), CPU) == CPU
