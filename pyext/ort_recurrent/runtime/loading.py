"""Starting a session over the rewritten model, where its options and providers allow that."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxruntime as ort

from ort_recurrent.base import denormals
from ort_recurrent.base.probe_options import open_empty_session
from ort_recurrent.base.providers import runs_on_cpu
from ort_recurrent.runtime.appearance import Appearance, appearance_key, stock_appearance
from ort_recurrent.runtime.cached_rewrite import (
    CachedRewrite,
    Obstacle,
    Outline,
    Rewritten,
    Settings,
)
from ort_recurrent.runtime.library import enable_own_ops, serves_one_model, with_ops
from ort_recurrent.runtime.locks import ProcessLock
from ort_recurrent.runtime.session_options import (
    DATA_FOLDER,
    CallersOptions,
    config_entry,
    flushes_denormals,
)

if TYPE_CHECKING:
    from ort_recurrent.graph.model_files import ModelLike


class Running:
    """A rewritten model as a session runs it. The session keeps this as ``_rewritten``."""

    def __init__(self, rewritten: Rewritten, options: CallersOptions) -> None:
        self.rewritten = rewritten
        self.model = rewritten.model
        self.options = options
        self.derived: dict[str, ort.InferenceSession] = {}
        self.deriving = ProcessLock()
        self._appearance: Appearance | None = None
        self._appearance_key = ""
        if rewritten.outline.has_other_ops:  # a copy of the options would lack them
            enable_own_ops(options.given)

    def renewed(self, options: CallersOptions) -> Running:
        """Return the same model for a session that starts again, as in `set_providers`."""
        renewed = Running(self.rewritten, options)
        renewed._appearance, renewed._appearance_key = self._appearance, self._appearance_key
        return renewed

    def find_appearance(
        self, original: ModelLike | None, disabled_optimizers: Collection[str] | None
    ) -> None:
        """Find what stock ORT would report. If the original is gone, the last answer stays."""
        rewritten, disabled = self.rewritten, disabled_optimizers or ()
        key = appearance_key(rewritten.key, rewritten.outline, self.options, disabled)
        if key == self._appearance_key:
            return
        if entry := rewritten.cache.get(key):
            self._appearance, self._appearance_key = Appearance(**entry.record), key
            return
        if original is None or (source := _loadable(original)) is None:
            return
        appearance = stock_appearance(source, rewritten.outline, self.options, disabled)
        if appearance and rewritten.is_of(source):
            rewritten.cache.note(key, appearance._asdict())
            self._appearance, self._appearance_key = appearance, key

    def start(self, session: ort.InferenceSession, create: Callable[[], None]) -> None:
        """Create the session. ``create`` is ORT's step, which loads what its attributes name."""
        path, data, callers_options = (
            session._model_path,
            session._model_bytes,
            session._sess_options,
        )
        options = self.options.given
        if not self.rewritten.outline.has_other_ops:
            options = with_ops(self.options.copy(), self.model.ops)

        def load(model: str | bytes) -> None:
            is_path = isinstance(model, str)
            session._model_path, session._model_bytes = (model, None) if is_path else (None, model)
            session._sess_options = options
            create()

        try:
            self.model.load_with(load)
            if serves_one_model(session._sess_options):
                # What `get_session_options` returns, which may go on to serve another model.
                session._sess_options = self.options.copy_as_in(session)
            if self._appearance:
                self._appearance.give_to(session)
        except BaseException:
            session._sess_options = callers_options
            raise
        finally:
            session._model_path, session._model_bytes = path, data  # libraries read these
        session._rewritten, session._is_one_node = self, self.model.is_one_node


def _loadable(model: ModelLike) -> Path | bytes | None:
    """Return None for a ModelProto past 2 GB, which stock ORT cannot be given."""
    if isinstance(model, bytes):
        return model
    if isinstance(model, str | os.PathLike):
        return Path(model)
    from ort_recurrent.graph.model_files import serialize

    return serialize(model)


def choose_denormals(options: ort.SessionOptions) -> None:
    """Let these options count as the first session's, if the program has had none before."""
    denormals.choose(flushes_denormals(options), open_empty_session)


def rewrite_for(given: ModelLike, settings: Settings, options: ort.SessionOptions) -> CachedRewrite:
    data_folder = config_entry(options, DATA_FOLDER)
    # ORT would look for the cache's weights in that folder, or save a model that points to them.
    is_mappable = not data_folder and not saves_model(options)
    return CachedRewrite(given, settings, data_folder, is_mappable=is_mappable)


def saves_model(options: ort.SessionOptions) -> bool:
    """Return whether ORT writes the model to a file as it starts a session."""
    return (
        bool(options.optimized_model_filepath) or config_entry(options, "ep.context_enable") == "1"
    )


def check_providers(providers: Sequence[Any] | None, options: ort.SessionOptions) -> None:
    """Raise Obstacle unless the model will run on the CPU."""
    if not isinstance(providers, Sequence | None):  # which ORT refuses, in its own words
        raise Obstacle("the providers are not a sequence")
    names = [entry[0] if isinstance(entry, tuple) and entry else entry for entry in providers or ()]
    if not names and options.has_providers():
        raise Obstacle("the options choose the providers")
    if runs_on_cpu(names):
        return
    # ORT drops a provider that it lacks. Those of plugins are listed only with their devices.
    available = [*ort.get_available_providers(), *(d.ep_name for d in ort.get_ep_devices())]
    present = [name for name in names if name in available]
    if not runs_on_cpu(present):
        raise Obstacle(f"a provider other than the CPU comes first in {present}")


def check_weights(options: CallersOptions, outline: Outline) -> None:
    """Raise Obstacle if the caller's options replace weights, which the pass takes as constant."""
    if options.supply_weights(outline.initializers, outline.files):
        raise Obstacle("the options supply weights of their own")
