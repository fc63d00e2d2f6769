"""A drop-in for ORT's InferenceSession that rewrites the model in memory.

`onnx` takes a second to load, and running a model needs none of it. So whatever reads or rewrites
one is imported only where that happens.
"""

from __future__ import annotations

import functools
import os
import tempfile
import warnings
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxruntime as ort

from ort_recurrent.base.log import log_unchanged
from ort_recurrent.base.plain_text import escaped
from ort_recurrent.base.precision import WeightType, check_weight_type
from ort_recurrent.base.providers import CPU
from ort_recurrent.runtime.library import config_entry, enable

if TYPE_CHECKING:
    import onnx

    from ort_recurrent.graph.model_files import ModelLike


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
        if not isinstance(model, str | os.PathLike | bytes):
            model = self._loadable(model, options)
        super().__init__(model, options, providers, **kwargs)

    def _loadable(self, model: onnx.ModelProto, options: ort.SessionOptions) -> bytes | Path:
        from ort_recurrent.graph.model_files import save_with_external_data, serialize
        from ort_recurrent.transforms.session_options import check_opset, register_extensions

        check_opset(model)
        register_extensions(model, options)
        if data := serialize(model):
            return data
        # Past 2 GB, ORT needs files. They last as long as the session, which may reload them.
        self._folder = tempfile.TemporaryDirectory(
            prefix="ort_recurrent.", ignore_cleanup_errors=True
        )
        path = Path(self._folder.name, "model.onnx")
        save_with_external_data(model, path, "weights.data")
        return path


class InferenceSession(UnchangedSession):
    """An ``onnxruntime.InferenceSession`` over the rewritten model; it takes a ModelProto too.

    The op library is registered on ``sess_options``. The model is left as it is if a provider
    other than the CPU comes first, if it is in the ``.ort`` format, or if the options supply any
    of its weights; the logger ``ort_recurrent`` then says why. ``weights`` and ``keep_float`` are
    as for `rewrite`.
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
        from onnx import ModelProto

        from ort_recurrent.transforms.for_session import Obstacle, rewrite_for_session
        from ort_recurrent.transforms.session_options import DATA_FOLDER

        check_weight_type(weights)
        given = kwargs.pop("path_or_bytes", model)  # ORT's name for it
        if not isinstance(given, str | os.PathLike | bytes | ModelProto):
            raise TypeError(f"Unable to load from type '{type(given)}'")
        options = enable(sess_options)
        load = functools.partial(
            super().__init__,
            options=options,
            providers=providers,
            provider_options=provider_options,
            **kwargs,
        )
        try:
            rewritten = rewrite_for_session(
                given,
                options,
                providers,
                are_callers_options=sess_options is not None,
                data_folder=config_entry(options, DATA_FOLDER),
                weights=weights,
                keep_float=keep_float,
            )
            if rewritten is None:
                load(model=given)
            elif _load_rewritten(load, rewritten.model, given):
                rewritten.check_against(self)
            return
        except Obstacle as obstacle:
            reason = str(obstacle)
        load(model=given)
        log_unchanged(reason)
        if weights:
            warnings.warn(escaped(f"weights={weights!r} has no effect: {reason}"), stacklevel=2)


def _load_rewritten(
    load: Callable[..., None], rewritten: onnx.ModelProto, given: ModelLike
) -> bool:
    """Load the rewritten model or, failing that, the given one. Return whether it was the first."""
    try:
        load(model=rewritten)
    except Exception as error:
        # If the original is at fault this fails too, and in the user's own terms.
        load(model=given)
        reason = f"rewritten, it gave: {error}"
        log_unchanged(reason)
        warnings.warn(escaped(f"ort_recurrent left the model as it is; {reason}"), stacklevel=3)
        return False
    return True
