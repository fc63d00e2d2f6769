"""A rewritten model as one session runs it."""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import onnxruntime as ort

from ort_recurrent.base.heap import trim_heap
from ort_recurrent.runtime.cache.rewrites import Rewritten
from ort_recurrent.runtime.library import enable_own_ops, serves_one_model, with_ops
from ort_recurrent.runtime.locks import process_lock
from ort_recurrent.runtime.session_options import CallersOptions
from ort_recurrent.runtime.sessions.appearance import Appearance, appearance_key, stock_appearance

if TYPE_CHECKING:
    from ort_recurrent.compiler.graph.model_files import ModelLike


class Running:
    """A rewritten model, with one session's options, appearance and derived sessions."""

    def __init__(self, rewritten: Rewritten, options: CallersOptions) -> None:
        self.rewritten = rewritten
        self.model = rewritten.model
        self.options = options
        self.derived: dict[str, ort.InferenceSession] = {}
        self.deriving = process_lock()
        self.appearance: Appearance | None = None
        self._appearance_key = ""
        if rewritten.outline.has_other_ops:  # a copy of the options would lack them
            enable_own_ops(options.given)

    def renewed(self, options: CallersOptions) -> Running:
        """Return the same model for a session that starts again, as in `set_providers`."""
        renewed = Running(self.rewritten, options)
        renewed.appearance, renewed._appearance_key = self.appearance, self._appearance_key
        return renewed

    def find_appearance(
        self, original: ModelLike | None, disabled_optimizers: Collection[str] | None
    ) -> None:
        """Set `appearance`, from the cache or from a stock session over the original.

        If the original is gone or has changed, the last answer stays.
        """
        rewritten, disabled = self.rewritten, disabled_optimizers or ()
        key = appearance_key(rewritten.key, rewritten.outline, self.options, disabled)
        if key == self._appearance_key:
            return
        if entry := rewritten.cache.get(key):
            self.appearance, self._appearance_key = Appearance(**entry.record), key
            return
        if original is None or (source := _loadable(original)) is None:
            return
        appearance = stock_appearance(source, rewritten.outline, self.options, disabled)
        trim_heap()  # that session held all the weights, which ours may only map
        if appearance and rewritten.is_of(source):
            rewritten.cache.note(key, appearance._asdict())
            self.appearance, self._appearance_key = appearance, key

    def options_with_ops(self) -> ort.SessionOptions:
        """Return options like the caller's, with the ops that the model needs."""
        if self.rewritten.outline.has_other_ops:  # which a copy would lack
            return self.options.given
        return with_ops(self.options.copy(), self.model.ops)

    def options_to_show(self, used: ort.SessionOptions) -> ort.SessionOptions:
        """Return options for `get_session_options`, which may go on to serve another model."""
        return self.options.copy_as_in(used) if serves_one_model(used) else used


def _loadable(model: ModelLike) -> Path | bytes | None:
    """Return the model as stock ORT takes it, or None for a ModelProto past 2 GB."""
    if isinstance(model, bytes):
        return model
    if isinstance(model, str | os.PathLike):
        return Path(model)
    from ort_recurrent.compiler.graph.model_files import serialize

    return serialize(model)
