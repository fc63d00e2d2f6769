"""A drop-in for ORT's InferenceSession that rewrites the model in memory."""

import functools
import os
import tempfile
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

from ort_recurrent.library import config_entry, enable
from ort_recurrent.model_files import (
    ModelLike,
    load_model,
    save_with_external_data,
    serialize,
)
from ort_recurrent.plain_text import escaped
from ort_recurrent.precision import WeightType, check_weight_type
from ort_recurrent.rewriter import run_passes
from ort_recurrent.session_options import CPU, overrides_initializers, register_extensions

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def _uses_cpu_first(providers: Sequence[Any] | None, options: ort.SessionOptions) -> bool:
    if not providers:
        return not options.has_providers()
    return bool((providers[0] if isinstance(providers[0], str) else providers[0][0]) == CPU)


class UnchangedSession(ort.InferenceSession):  # type: ignore[misc]
    """A session with the op library registered, over a model of any size, as it is."""

    def __init__(
        self,
        model: ModelLike,
        options: ort.SessionOptions | None = None,
        providers: Sequence[Any] | None = (CPU,),
        **kwargs: Any,
    ) -> None:
        options = enable(options)
        if isinstance(model, onnx.ModelProto):
            register_extensions(model, options)
            model = serialize(model) or self._saved(model)
        super().__init__(model, options, providers, **kwargs)

    def _saved(self, model: onnx.ModelProto) -> Path:
        """Past 2 GB, ORT needs files. They last as long as the session, which may reload them."""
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
        load = functools.partial(
            super().__init__,
            options=options,
            providers=providers,
            provider_options=provider_options,
            **kwargs,
        )
        rewritten = obstacle = None
        try:
            original = load_model(given, config_entry(options, _DATA_FOLDER))
        except (OSError, ValueError) as error:
            obstacle = str(error)  # ORT may know the format, and has its own errors if not
        else:
            register_extensions(original, options)
            if not _uses_cpu_first(providers, options):
                obstacle = "a provider other than the CPU comes first"
            elif sess_options and overrides_initializers(original, options):
                obstacle = "the options replace an initializer"
            else:
                rewritten = run_passes(original, weights, keep_float).model
            del original
        try:
            load(model=rewritten or given)
        except Exception as error:
            if rewritten is None:
                raise
            # If the original is at fault this fails too, and in the user's own terms.
            load(model=given)
            warnings.warn(
                escaped(f"ort_recurrent left the model as it is; rewritten, it gave: {error}"),
                stacklevel=2,
            )
        if weights and obstacle:
            warnings.warn(f"weights={weights!r} has no effect: {obstacle}", stacklevel=2)
