"""Sessions over variants of the model that a session runs, such as one for many callers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import onnxruntime as ort

from ort_recurrent.runtime.cache_entries import DamagedEntry, StoredModel
from ort_recurrent.runtime.cache_keys import key_of
from ort_recurrent.runtime.library import with_ops
from ort_recurrent.runtime.loading import Running, saves_model
from ort_recurrent.runtime.session import UnchangedSession
from ort_recurrent.runtime.session_options import discard_profile
from ort_recurrent.runtime.slow_imports import GRAPH_PASS, import_whole

if TYPE_CHECKING:
    import onnx

    Derive = Callable[[onnx.ModelProto], onnx.ModelProto]


def derived_session(
    session: ort.InferenceSession, key: str, derive: Derive
) -> ort.InferenceSession | None:
    """Return a session like ``session`` over ``derive`` of its rewritten model, if it has one.

    It is made once for each key, and lasts as long as ``session``. The model is cached as the
    rewritten one is, so ``key`` must cover all else that ``derive`` depends on.
    """
    running: Running | None = getattr(session, "_rewritten", None)
    if running is None:
        return None
    with running.deriving:
        if key not in running.derived:
            model = _derived_model(running, key, derive)
            options = _options_for(model, running) if model else None
            if model is None or options is None:
                return None
            providers = session.get_providers()

            def load(loadable: str | bytes) -> None:
                derived = UnchangedSession(loadable, options, providers)
                discard_profile(derived)
                derived._is_one_node = model.is_one_node
                running.derived[key] = derived

            model.load_with(load)
        return running.derived[key]


def _derived_model(running: Running, key: str, derive: Derive) -> StoredModel | None:
    cache_key = key_of("derived", running.model.identity, key)
    cache = running.rewritten.cache
    if entry := cache.get(cache_key):
        return entry.model
    import_whole(GRAPH_PASS)
    from ort_recurrent.transforms.for_session import SplitModel

    try:
        rewritten = running.model.read().joined()
    except DamagedEntry:
        return None
    return cache.put(cache_key, {}, SplitModel.of(derive(rewritten)))


def _options_for(model: StoredModel, running: Running) -> ort.SessionOptions | None:
    """Return options like the session's that write none of its files, if there can be such."""
    if running.rewritten.outline.has_other_ops:  # which a copy would lack
        return None if saves_model(running.options.given) else running.options.given
    options = running.options.copy()
    options.enable_profiling = False
    options.optimized_model_filepath = ""
    return with_ops(options, model.ops)
