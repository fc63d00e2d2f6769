"""Second sessions beside a user's: for many frames or callers at once, and for trial runs."""

from __future__ import annotations

import stat
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxruntime as ort

from ort_recurrent.base.files import status_of
from ort_recurrent.base.interrupts import import_whole
from ort_recurrent.base.probe_options import read_model, start_on_cpu
from ort_recurrent.runtime.cache.entries import DamagedEntry, StoredModel
from ort_recurrent.runtime.cache.keys import key_of
from ort_recurrent.runtime.cache.rewrites import GRAPH_PASS
from ort_recurrent.runtime.library import enable, with_ops
from ort_recurrent.runtime.session_options import discard_profile, saves_model
from ort_recurrent.runtime.sessions import internals
from ort_recurrent.runtime.sessions.running import Running
from ort_recurrent.runtime.sessions.session import UnchangedSession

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
    running = internals.kept_on(session).running
    if running is None:
        return None
    with running.deriving:
        if key not in running.derived:
            model = _derived_model(running, key, derive)
            options = _options_like(session, model) if model else None
            if model is None or options is None:
                return None
            providers = session.get_providers()
            derived = model.load_with(lambda source: UnchangedSession(source, options, providers))
            discard_profile(derived)
            internals.keep_on(derived, internals.Kept(is_one_node=model.is_one_node))
            running.derived[key] = derived
        return running.derived[key]


def second_core(session: ort.InferenceSession) -> Any:
    """Return a core with its own random draws. Raises ValueError if the model is gone."""
    if derived := derived_session(session, "trials", lambda model: model):
        return internals.core_of(derived)
    if (model := given_model(session)) is None:
        raise ValueError("the model draws random numbers, and cannot be loaded again for a trial")
    core = read_model(model, _options_like(session, None))
    start_on_cpu(core)
    return core


def given_model(session: ort.InferenceSession) -> str | bytes | None:
    """Return the path or the bytes that the session was made from, if they are still there."""
    path, data = internals.source_of(session)
    status = status_of(Path(path)) if path else None
    return path if status and stat.S_ISREG(status.st_mode) else data


def _derived_model(running: Running, key: str, derive: Derive) -> StoredModel | None:
    cache_key = key_of("derived", running.model.identity, key)
    cache = running.rewritten.cache
    if entry := cache.get(cache_key):
        return entry.model
    import_whole(GRAPH_PASS)
    from ort_recurrent.compiler.graph.split_model import SplitModel

    try:
        rewritten = running.model.read().joined()
    except DamagedEntry:
        return None
    return cache.put(cache_key, {}, SplitModel.of(derive(rewritten)))


def _options_like(
    session: ort.InferenceSession, derived: StoredModel | None
) -> ort.SessionOptions | None:
    """Return options for a second session, over a derived model or else over the given one.

    They must not overwrite the first session's profile or saved model. A copy can be told so, but
    lacks the caller's custom ops. So a derived model that needs those may have no such options.
    """
    running = internals.kept_on(session).running
    if running and derived:
        if running.rewritten.outline.has_other_ops:
            return None if saves_model(running.options.given) else running.options.given
        return with_ops(_writing_no_files(running.options.copy()), derived.ops)
    given = internals.given_options(session)
    if given.enable_profiling or given.optimized_model_filepath:
        return enable(_writing_no_files(internals.core_of(session).session_options))  # a new copy
    return given


def _writing_no_files(copy: ort.SessionOptions) -> ort.SessionOptions:
    copy.enable_profiling, copy.optimized_model_filepath = False, ""
    return copy
