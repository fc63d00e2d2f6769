"""A drop-in for ORT's InferenceSession that rewrites the model in memory."""

import functools
import os
import tempfile
import warnings
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

from ort_recurrent.base.plain_text import escaped
from ort_recurrent.base.precision import WeightType, check_weight_type
from ort_recurrent.graph.model_files import (
    ModelLike,
    external_locations,
    initializer_names,
    load_external_data,
    parse_model,
    save_with_external_data,
    serialize,
)
from ort_recurrent.runtime.library import CPU, config_entry, enable, runs_on_cpu
from ort_recurrent.runtime.session_options import (
    DATA_FOLDER,
    check_opset,
    copy_of,
    discard_profile,
    register_extensions,
    supplies_weights,
)
from ort_recurrent.transforms.rewriter import log_unchanged, run_passes

_SUPPLIED_WEIGHTS = "the options supply weights of their own"


class _Obstacle(Exception):
    """Why a model must not be rewritten."""


def _check_providers(providers: Sequence[Any] | None, options: ort.SessionOptions) -> None:
    names = [entry if isinstance(entry, str) else entry[0] for entry in providers or ()]
    if not names and options.has_providers():
        raise _Obstacle("the options choose the providers")
    # ORT drops a provider that it lacks. Those of plugins are listed only with their devices.
    available = {*ort.get_available_providers(), *(d.ep_name for d in ort.get_ep_devices())}
    present = [name for name in names if name in available]
    if not runs_on_cpu(present):
        raise _Obstacle(f"a provider other than the CPU comes first in {present}")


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
            check_opset(model)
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
        try:
            original, unchecked = _read(given, options, providers, sess_options is not None)
            outcome = run_passes(original, weights, keep_float)
            del original
            if outcome.model is None:
                load(model=given)  # the pass has logged why
                return
            if not _load_rewritten(load, outcome.model, given):
                return
            if unchecked and supplies_weights(self.get_session_options(), unchecked, ()):
                discard_profile(self)
                raise _Obstacle(_SUPPLIED_WEIGHTS)
            return
        except _Obstacle as obstacle:
            reason = str(obstacle)
        load(model=given)
        log_unchanged(reason)
        if weights:
            warnings.warn(escaped(f"weights={weights!r} has no effect: {reason}"), stacklevel=2)


def _read(
    given: ModelLike,
    options: ort.SessionOptions,
    providers: Sequence[Any] | None,
    are_callers_options: bool,
) -> tuple[onnx.ModelProto, set[str]]:
    """Return the model to rewrite, and the initializers that the options may yet replace."""
    try:
        model = parse_model(given)
        files = external_locations(model)
    except (OSError, ValueError) as error:
        raise _Obstacle(error) from None  # ORT may know the format, and has its own errors if not
    check_opset(model)
    register_extensions(model, options)
    _check_providers(providers, options)

    unchecked = set()
    if options.enable_profiling and not files:
        # Copying these options would open a profile, so wait for the session's own copy.
        unchecked = initializer_names(model)
    elif are_callers_options and supplies_weights(
        copy_of(options), initializer_names(model), files
    ):
        raise _Obstacle(_SUPPLIED_WEIGHTS)

    try:
        load_external_data(model, given, config_entry(options, DATA_FOLDER))
    except ValueError as error:
        raise _Obstacle(error) from None
    return model, unchecked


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
