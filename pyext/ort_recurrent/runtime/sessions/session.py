"""A drop-in for ORT's InferenceSession that rewrites the model in memory.

`onnx` takes a second to load, and running a model needs none of it. So whatever reads or rewrites
one is imported only where that happens.
"""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxruntime as ort

from ort_recurrent.base.messages import escaped
from ort_recurrent.base.precision import WeightType, check_weight_type, kept_names
from ort_recurrent.base.probe_options import CPU
from ort_recurrent.runtime.cache.rewrites import Settings
from ort_recurrent.runtime.library import enable
from ort_recurrent.runtime.session_options import (
    CallersOptions,
    check_opset,
    choose_denormals,
    default_options,
    extension_op_in,
    register_extensions,
)
from ort_recurrent.runtime.sessions import internals
from ort_recurrent.runtime.sessions.running import Running
from ort_recurrent.runtime.sessions.start import Start

if TYPE_CHECKING:
    import onnx

    from ort_recurrent.compiler.graph.model_files import ModelLike


class UnchangedSession(ort.InferenceSession):  # type: ignore[misc]
    """A session with the op library registered, over a model of any size, as it is."""

    _ignores_patch = True

    def __init__(
        self,
        model: ModelLike,
        options: ort.SessionOptions | None = None,
        providers: Sequence[Any] | None = (CPU,),
        **kwargs: Any,
    ) -> None:
        options = enable(options)
        choose_denormals(options)
        if not isinstance(model, str | os.PathLike | bytes):
            model = self._loadable(model, options)
        super().__init__(model, options, providers, **kwargs)

    def _loadable(self, model: onnx.ModelProto, options: ort.SessionOptions) -> bytes | Path:
        import tempfile

        from ort_recurrent.compiler.graph.model_files import save_with_external_data, serialize

        check_opset(model)
        register_extensions(extension_op_in(model), options)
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
        check_weight_type(weights)
        given = _checked_model(kwargs.pop("path_or_bytes", model))  # ORT's name for it
        options = enable(sess_options or default_options())
        construct = super().__init__

        def load(running: Running | None) -> None:
            internals.keep_on(self, internals.Kept(running=running))
            # Beside the rewritten model, the session does not keep an original that is in memory.
            model = b"" if running and not isinstance(given, str | os.PathLike) else given
            construct(model, options, providers, provider_options=provider_options, **kwargs)
            if running:
                internals.forget_bytes(self)

        settings = Settings(weights, kept_names(keep_float))
        start = Start(given, settings, options, providers, kwargs.get("disabled_optimizers"))
        status = start.run(load)
        internals.keep_status(self, status)
        kind, reason = status.kind, status.reason
        if kind == "fault":
            warnings.warn(escaped(f"ort_recurrent left the model as it is; {reason}"), stacklevel=2)
        elif kind == "obstacle" and weights:
            warnings.warn(escaped(f"weights={weights!r} has no effect: {reason}"), stacklevel=2)

    def _create_inference_session(
        self,
        providers: Sequence[Any] | None,
        provider_options: Any,
        disabled_optimizers: Collection[str] | None = None,
    ) -> None:
        """Load the model. ORT calls this from the constructor, and in `set_providers`."""
        try:
            create = functools.partial(
                super()._create_inference_session, providers, provider_options, disabled_optimizers
            )
            if (running := internals.kept_on(self).running) is None:
                create()
                return
            if internals.is_starting_again(self):
                running = running.renewed(CallersOptions(internals.options_to_load(self)))
                path, _ = internals.source_of(self)
                running.find_appearance(path, disabled_optimizers)
            internals.load_rewritten(self, running, create)
        except internals.CAUGHT_BY_ORT as error:
            internals.stop_fallback_if_interrupted(self, error)
            raise


def _checked_model(given: Any) -> ModelLike:
    if isinstance(given, str | os.PathLike | bytes):
        return given
    from onnx import ModelProto

    if not isinstance(given, ModelProto):
        raise TypeError(f"Unable to load from type '{type(given)}'")
    return given
