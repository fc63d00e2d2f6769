"""A drop-in for ORT's InferenceSession that rewrites the model in memory."""

import os
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from ort_recurrent.library import config_entry, enable
from ort_recurrent.model_files import (
    ModelLike,
    graphs_in,
    load_model,
    nodes_in,
    save_with_external_data,
    serialize,
)
from ort_recurrent.precision import WeightType, check_weight_type
from ort_recurrent.rewriter import run_passes

_CPU = "CPUExecutionProvider"
_EXTENSIONS_DOMAIN = "ai.onnx.contrib"
_EXTENSIONS_ENTRY = "ort_recurrent.extensions_registered"


def register_extensions(model: onnx.ModelProto, options: ort.SessionOptions) -> None:
    """Register onnxruntime-extensions if the model needs it and the caller has not."""
    ops = sorted({node.op_type for node in nodes_in(model) if node.domain == _EXTENSIONS_DOMAIN})
    if not ops or config_entry(options, _EXTENSIONS_ENTRY):
        return
    try:
        import onnxruntime_extensions
    except ImportError:
        raise ImportError(
            f"the model uses {ops[0]!r} of {_EXTENSIONS_DOMAIN}, which needs onnxruntime-extensions: "
            "pip install 'ort-recurrent[extensions]'"
        ) from None
    options.register_custom_ops_library(onnxruntime_extensions.get_library_path())
    options.add_session_config_entry(_EXTENSIONS_ENTRY, "1")


def _overrides_initializers(model: onnx.ModelProto, options: ort.SessionOptions) -> bool:
    """Return whether the options replace any weights, which the pass would then take for constant.

    ORT has no way to list them, so this loads empty tensors of the same names and looks at them.
    """
    names = sorted(
        {tensor.name for graph in graphs_in(model.graph) for tensor in graph.initializer}
    )
    outputs = [
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names
    ]
    marks = [onnx.numpy_helper.from_array(np.array([np.pi], np.float32), name) for name in names]
    graph = onnx.helper.make_graph([], "probe", [], outputs, marks)
    probe = onnx.helper.make_model(
        graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8
    )
    quiet = {"enable_profiling": False, "optimized_model_filepath": "", "log_severity_level": 4}
    changed = {
        name: getattr(options, name)
        for name, value in quiet.items()
        if getattr(options, name) != value
    }
    try:
        for name in changed:
            setattr(options, name, quiet[name])
        values = (
            ort.InferenceSession(probe.SerializeToString(), options, [_CPU]).run(None, {})
            if names
            else []
        )
    except Exception:
        return True
    finally:
        for name, value in changed.items():
            setattr(options, name, value)
    return not all(np.array_equal(value, [np.float32(np.pi)]) for value in values)


def _uses_cpu_first(providers: Sequence[Any] | None, options: ort.SessionOptions) -> bool:
    if not providers:
        return not options.has_providers()
    return bool((providers[0] if isinstance(providers[0], str) else providers[0][0]) == _CPU)


class UnchangedSession(ort.InferenceSession):  # type: ignore[misc]
    """A session with the op library registered, over a model of any size, as it is."""

    def __init__(
        self,
        model: ModelLike,
        options: ort.SessionOptions | None = None,
        providers: Sequence[Any] | None = (_CPU,),
        *arguments: Any,
        **kwargs: Any,
    ) -> None:
        options = enable(options)
        if isinstance(model, onnx.ModelProto):
            register_extensions(model, options)
            model = serialize(model) or self._saved(model)
        super().__init__(model, options, providers, *arguments, **kwargs)

    def _saved(self, model: onnx.ModelProto) -> Path:
        """Past 2 GB, ORT needs files. They last as long as the session, which may load them again."""
        self._folder = tempfile.TemporaryDirectory(
            prefix="ort_recurrent.", ignore_cleanup_errors=True
        )
        path = Path(self._folder.name, "model.onnx")
        save_with_external_data(model, path, "weights.data")
        return path


class InferenceSession(UnchangedSession):
    """An ``onnxruntime.InferenceSession`` over the rewritten model; it takes a ModelProto too.

    The op library is registered on ``sess_options``. The model is left as it is if a provider
    other than the CPU comes first, if it is in the ``.ort`` format, or if the options replace any
    of its initializers. ``weights`` and ``keep_float`` are as for `rewrite`.
    """

    def __init__(
        self,
        model: ModelLike | None = None,
        sess_options: ort.SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        weights: WeightType | None = None,
        keep_float: Collection[str] = (),
        **kwargs: Any,
    ) -> None:
        check_weight_type(weights)
        given = kwargs.pop("path_or_bytes", model)  # ORT's name for it
        if not isinstance(given, str | os.PathLike | bytes | onnx.ModelProto):
            raise TypeError(f"Unable to load from type '{type(given)}'")
        options = enable(sess_options)
        try:
            original = load_model(given)
        except (OSError, ValueError):
            pass  # ORT may know the format, and has its own errors if not
        else:
            register_extensions(original, options)
            if _uses_cpu_first(providers, options) and not (
                sess_options and _overrides_initializers(original, options)
            ):
                given = run_passes(original, weights, keep_float).model or given
            del original
        super().__init__(given, options, providers, provider_options, **kwargs)
