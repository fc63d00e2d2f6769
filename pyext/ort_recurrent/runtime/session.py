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

from ort_recurrent.base.interrupts import reraise_interrupt
from ort_recurrent.base.log import log_unchanged
from ort_recurrent.base.plain_text import escaped
from ort_recurrent.base.precision import WeightType, check_weight_type, kept_names
from ort_recurrent.base.providers import CPU
from ort_recurrent.runtime.cached_rewrite import Obstacle, Outline, Settings
from ort_recurrent.runtime.fallback import (
    CAUGHT_BY_ORT,
    is_starting_again,
    stop_fallback_if_interrupted,
)
from ort_recurrent.runtime.library import enable
from ort_recurrent.runtime.loading import (
    Running,
    check_providers,
    check_weights,
    choose_denormals,
    rewrite_for,
)
from ort_recurrent.runtime.session_options import (
    CallersOptions,
    check_opset,
    default_options,
    extension_op_in,
    register_extensions,
)

if TYPE_CHECKING:
    import onnx

    from ort_recurrent.graph.model_files import ModelLike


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

        from ort_recurrent.graph.model_files import save_with_external_data, serialize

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

    _rewritten: Running | None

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
        options = CallersOptions(enable(sess_options or default_options()))
        choose_denormals(options.given)
        start = super().__init__

        def load(model: ModelLike, running: Running | None = None) -> None:
            self._rewritten, self._is_one_node = running, False
            start(model, options.given, providers, provider_options=provider_options, **kwargs)

        def check(outline: Outline) -> None:
            register_extensions(outline.extension_op, options.given)
            check_providers(providers, options.given)
            check_weights(options, outline)

        rewrite = rewrite_for(given, Settings(weights, kept_names(keep_float)), options.given)
        try:
            found = rewrite.find(check)
        except Obstacle as obstacle:
            reason = str(obstacle)
        else:
            if found.reason:
                log_unchanged(found.reason)
            if found.rewritten is None:
                register_extensions(found.outline.extension_op, options.given)
                load(given)
                return
            try:
                running = Running(found.rewritten, options)
                running.find_appearance(given, kwargs.get("disabled_optimizers"))
                # The session does not keep an original that is in memory.
                load(given if isinstance(given, str | os.PathLike) else b"", running)
                self._model_bytes = None
            except Exception as error:  # no fault of ours may cost the program its model
                reraise_interrupt(error)
                load(given)  # if the original is at fault this fails too, in the user's own terms
                _warn_of_fault(f"rewritten, it gave: {error}")
            return
        load(given)
        log_unchanged(reason)
        if weights:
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
            if (running := self._rewritten) is None:
                create()
                return
            if is_starting_again(self):
                running = running.renewed(CallersOptions(self._sess_options))
                running.find_appearance(self._model_path, disabled_optimizers)
            running.start(self, create)
        except CAUGHT_BY_ORT as error:
            stop_fallback_if_interrupted(self, error)
            raise


def _checked_model(given: Any) -> ModelLike:
    if isinstance(given, str | os.PathLike | bytes):
        return given
    from onnx import ModelProto

    if not isinstance(given, ModelProto):
        raise TypeError(f"Unable to load from type '{type(given)}'")
    return given


def _warn_of_fault(reason: str) -> None:
    log_unchanged(reason)
    warnings.warn(escaped(f"ort_recurrent left the model as it is; {reason}"), stacklevel=3)
