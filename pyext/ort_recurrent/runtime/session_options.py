"""Finding out what a caller has put in their SessionOptions, which ORT has no way to list.

The small models that ask it are written field by field, with the numbers of onnx.proto, since
these questions come up on every start and `onnx` is slow to import.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import _pybind_state as ort_core

from ort_recurrent.base.probe_options import FATAL_ONLY, probe_options, run_probe
from ort_recurrent.base.wire import field

if TYPE_CHECKING:
    import onnx

DATA_FOLDER = "session.model_external_initializers_file_folder_path"

_EXTENSIONS_DOMAIN = "ai.onnx.contrib"
_MARK = np.array([np.pi], np.float32)
_FLOAT, _UINT8, _EXTERNAL = 1, 2, 1


def _value(name: str, data_type: int) -> bytes:
    tensor_type = field(1, field(1, data_type))
    return field(1, name) + field(2, tensor_type)


def _model(graph: bytes, opsets: Mapping[str, int]) -> bytes:
    imports = (field(8, field(1, domain) + field(2, opset)) for domain, opset in opsets.items())
    ir_version = field(1, 8)
    return ir_version + field(7, field(2, "probe") + graph) + b"".join(imports)


def _model_of_input(opset: int = 17, domain: str = "", op: str = "") -> bytes:
    """Return a model that gives out its input, and has a node of ``op`` if there is one."""
    graph = field(11, _value("x", _FLOAT)) + field(12, _value("x", _FLOAT))
    if not op:
        return _model(graph, {"": opset})
    node = field(1, "x") + field(2, "y") + field(4, op) + field(7, domain)
    return _model(field(1, node) + graph, {"": opset, domain: 1})


def _model_of_weights(names: Collection[str], data_type: int, data: bytes) -> bytes:
    """Return a model that gives out weights of one element. ``data`` is their remaining fields."""
    parts = []
    for name in names:
        tensor = field(1, 1) + field(2, data_type) + field(8, name) + data
        parts += [field(5, tensor), field(12, _value(name, data_type))]
    return _model(b"".join(parts), {"": 17})


def _read_without_starting(model: bytes, options: ort.SessionOptions) -> ort.SessionOptions:
    """Have ORT read a model, and return its copy of the options.

    A session that has started has saved its optimised model, and forgotten any external weights.
    """
    session = ort_core.InferenceSession(options, model, False, False)
    discard_profile(session)
    return session.session_options


def discard_profile(session: ort.InferenceSession) -> None:
    """Remove the profile, if any, that ORT opened for a session which the caller never sees."""
    if (path := session.end_profiling()) and os.path.exists(path):
        os.remove(path)


def copy_of(options: ort.SessionOptions) -> ort.SessionOptions:
    """Return options with the same settings and weights, but no custom ops and no providers."""
    return _read_without_starting(_model_of_input(), options)


def supplies_weights(
    copy: ort.SessionOptions, names: Collection[str], files: Collection[str]
) -> bool:
    """Return whether options replace any of these initializers or files of external data.

    This changes ``copy``, so that its probes write no file and no log.
    """
    copy.enable_profiling = False
    copy.optimized_model_filepath = ""
    copy.log_severity_level = FATAL_ONLY
    copy.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return _replaces_initializers(copy, names) or _holds_files(copy, files)


def _replaces_initializers(options: ort.SessionOptions, names: Collection[str]) -> bool:
    if not names:
        return False
    model = _model_of_weights(names, _FLOAT, field(9, _MARK.tobytes()))
    try:
        values = run_probe(model, options, {})
    except Exception:
        return True  # a replacement does not fit the mark
    return not all(value.tobytes() == _MARK.tobytes() for value in values)


def _holds_files(options: ort.SessionOptions, files: Collection[str]) -> bool:
    """A file that ORT can read from an empty folder must be in the options' memory."""
    if not files:
        return False
    import tempfile  # slow to import, and few models have files

    with tempfile.TemporaryDirectory(prefix="ort_recurrent.") as folder:
        options.add_session_config_entry(DATA_FOLDER, folder)
        return any(_can_read(options, file) for file in files)


def _can_read(options: ort.SessionOptions, file: str) -> bool:
    entries = {"location": file, "length": "1"}
    place = b"".join(field(13, field(1, key) + field(2, value)) for key, value in entries.items())
    try:
        run_probe(_model_of_weights(["byte"], _UINT8, place + field(14, _EXTERNAL)), options, {})
    except Exception:
        return False
    return True


def has_op(options: ort.SessionOptions, domain: str, op: str) -> bool:
    try:
        _read_without_starting(_model_of_input(domain=domain, op=op), options)
    except Exception as error:
        return "is not a registered function/op" not in str(error)
    return True


def extension_op_in(model: onnx.ModelProto) -> str | None:
    """Return one of the ops of onnxruntime-extensions that the model uses."""
    from ort_recurrent.graph.model_files import nodes_in

    ops = (node.op_type for node in nodes_in(model) if node.domain == _EXTENSIONS_DOMAIN)
    return next(ops, None)


def register_extensions(op: str | None, options: ort.SessionOptions) -> None:
    """Register onnxruntime-extensions for one of its ops. Doing so twice would be an error."""
    if op is None or has_op(options, _EXTENSIONS_DOMAIN, op):
        return
    try:
        import onnxruntime_extensions
    except ImportError:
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
    _read_without_starting(_model_of_input(opset), probe_options())
