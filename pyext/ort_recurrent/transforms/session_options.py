"""Finding out what a caller has put in their SessionOptions, which ORT has no way to list."""

import functools
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper
from onnxruntime.capi import _pybind_state as ort_core

from ort_recurrent.base.probe_options import FATAL_ONLY, probe_options
from ort_recurrent.base.providers import CPU
from ort_recurrent.graph.model_files import nodes_in

DATA_FOLDER = "session.model_external_initializers_file_folder_path"

_EXTENSIONS_DOMAIN = "ai.onnx.contrib"
_MARK = np.array([np.pi], np.float32)


def _probe_model(
    weights: Sequence[onnx.TensorProto] = (), nodes: Sequence[onnx.NodeProto] = (), opset: int = 17
) -> bytes:
    """Return a model that gives out its weights or, if it has none, its input "x"."""
    value = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, None)
    outputs = [helper.make_tensor_value_info(t.name, t.data_type, None) for t in weights]
    inputs = [] if weights else [value]
    graph = helper.make_graph(nodes, "probe", inputs, outputs or [value], weights)
    imports = [helper.make_opsetid("", opset)]
    imports += [helper.make_opsetid(domain, 1) for domain in {node.domain for node in nodes}]
    return bytes(helper.make_model(graph, opset_imports=imports, ir_version=8).SerializeToString())


def _read_without_starting(model: bytes, options: ort.SessionOptions) -> ort.SessionOptions:
    """Have ORT read a model, and return its copy of the options.

    A session that has started has saved its optimised model, and forgotten any external weights.
    """
    session = ort_core.InferenceSession(options, model, False, False)
    discard_profile(session)
    return session.session_options


def discard_profile(session: ort.InferenceSession) -> None:
    """Remove the profile, if any, that ORT opened for a session which the caller never sees."""
    if path := session.end_profiling():
        Path(path).unlink(missing_ok=True)


def copy_of(options: ort.SessionOptions) -> ort.SessionOptions:
    """Return options with the same settings and weights, but no custom ops and no providers."""
    return _read_without_starting(_probe_model(), options)


def supplies_weights(
    copy: ort.SessionOptions, names: Collection[str], files: Collection[str]
) -> bool:
    """Return whether options replace any of these initializers or files of external data.

    This changes ``copy``, so that its probes write no file and no log.
    """
    copy.enable_profiling = False
    copy.optimized_model_filepath = ""
    copy.log_severity_level = FATAL_ONLY
    return _replaces_initializers(copy, names) or _holds_files(copy, files)


def _replaces_initializers(options: ort.SessionOptions, names: Collection[str]) -> bool:
    if not names:
        return False
    model = _probe_model([onnx.numpy_helper.from_array(_MARK, name) for name in names])
    try:
        values = ort.InferenceSession(model, options, [CPU], enable_fallback=False).run(None, {})
    except Exception:
        return True  # a replacement does not fit the mark
    return not all(np.array_equal(value, _MARK) for value in values)


def _holds_files(options: ort.SessionOptions, files: Collection[str]) -> bool:
    """A file that ORT can read from an empty folder must be in the options' memory."""
    if not files:
        return False
    with tempfile.TemporaryDirectory(prefix="ort_recurrent.") as folder:
        options.add_session_config_entry(DATA_FOLDER, folder)
        return any(_can_read(options, file) for file in files)


def _can_read(options: ort.SessionOptions, file: str) -> bool:
    byte = onnx.TensorProto(name="byte", data_type=onnx.TensorProto.UINT8, dims=[1])
    byte.data_location = onnx.TensorProto.EXTERNAL
    byte.external_data.add(key="location", value=file)
    byte.external_data.add(key="length", value="1")
    try:
        ort.InferenceSession(_probe_model([byte]), options, [CPU], enable_fallback=False)
    except Exception:
        return False
    return True


def has_op(options: ort.SessionOptions, domain: str, op: str) -> bool:
    node = helper.make_node(op, ["x"], ["y"], domain=domain)
    try:
        _read_without_starting(_probe_model(nodes=[node]), options)
    except Exception as error:
        return "is not a registered function/op" not in str(error)
    return True


def register_extensions(model: onnx.ModelProto, options: ort.SessionOptions) -> None:
    """Register onnxruntime-extensions if the model needs it. Doing so twice would be an error."""
    op = next((node.op_type for node in nodes_in(model) if node.domain == _EXTENSIONS_DOMAIN), None)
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
            _load_in_stock(entry.version)


@functools.cache
def _load_in_stock(opset: int) -> None:
    _read_without_starting(_probe_model(opset=opset), probe_options())
