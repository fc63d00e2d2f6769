"""Starting a session over the rewritten model, where its options and providers allow that."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import onnxruntime as ort

from ort_recurrent.base.providers import runs_on_cpu
from ort_recurrent.runtime.cache_entries import Cache, Load, StoredModel
from ort_recurrent.runtime.cached_rewrite import CachedRewrite, Obstacle, Outline, Settings
from ort_recurrent.runtime.library import config_entry, copy_with_ops, enable_own_ops
from ort_recurrent.runtime.session_options import (
    DATA_FOLDER,
    copy_of,
    discard_profile,
    supplies_weights,
)

if TYPE_CHECKING:
    from ort_recurrent.graph.model_files import ModelLike

_SUPPLIED_WEIGHTS = "the options supply weights of their own"


class Running:
    """A rewritten model as a session runs it. The session keeps this as ``_rewritten``."""

    def __init__(
        self, model: StoredModel, outline: Outline, cache: Cache, given: ort.SessionOptions
    ) -> None:
        self.model = model
        self.outline = outline
        self.cache = cache
        self.derived: dict[str, ort.InferenceSession] = {}
        self.deriving = threading.RLock()
        # A copy would lack the caller's ops and providers, or open a profile of its own.
        if outline.has_other_ops or given.has_providers() or given.enable_profiling:
            enable_own_ops(given)
            self.options, self.plain_options = given, None
        else:
            self.plain_options = copy_of(given)
            self.options = copy_with_ops(self.plain_options, model.ops)

    def start(self, session: ort.InferenceSession, load: Load) -> None:
        """``load`` creates the session with ``self.options``. Raises Obstacle, or ORT's errors."""
        self.model.load_with(load)
        if self.plain_options:
            # What `get_session_options` returns, which may go on to serve another model.
            session._sess_options = self.plain_options
        elif _is_checked_late(self.options, self.outline):
            _check_weights_late(session, self.outline)
        session._is_one_node = self.model.is_one_node


def rewrite_for(given: ModelLike, settings: Settings, options: ort.SessionOptions) -> CachedRewrite:
    data_folder = config_entry(options, DATA_FOLDER)
    # ORT would look for the cache's weights in that folder, or save a model that points to them.
    is_mappable = not data_folder and not options.optimized_model_filepath
    return CachedRewrite(given, settings, data_folder, is_mappable=is_mappable)


def check_providers(providers: Sequence[Any] | None, options: ort.SessionOptions) -> None:
    names = [entry if isinstance(entry, str) else entry[0] for entry in providers or ()]
    if not names and options.has_providers():
        raise Obstacle("the options choose the providers")
    if runs_on_cpu(names):
        return
    # ORT drops a provider that it lacks. Those of plugins are listed only with their devices.
    available = {*ort.get_available_providers(), *(d.ep_name for d in ort.get_ep_devices())}
    present = [name for name in names if name in available]
    if not runs_on_cpu(present):
        raise Obstacle(f"a provider other than the CPU comes first in {present}")


def _is_checked_late(options: ort.SessionOptions, outline: Outline) -> bool:
    """Copying options that profile would open a profile, so we wait for the session's own copy."""
    return bool(options.enable_profiling) and not outline.files


def check_weights(options: ort.SessionOptions | None, outline: Outline) -> None:
    """Raise Obstacle if the caller's options replace weights, which the pass takes as constant."""
    if options is None or _is_checked_late(options, outline):
        return
    if supplies_weights(copy_of(options), outline.initializers, outline.files):
        raise Obstacle(_SUPPLIED_WEIGHTS)


def _check_weights_late(session: ort.InferenceSession, outline: Outline) -> None:
    """The same, for a session that has started. If this raises, it must not be used."""
    if supplies_weights(session._sess.session_options, outline.initializers, ()):  # a new copy
        discard_profile(session)
        raise Obstacle(_SUPPLIED_WEIGHTS)
