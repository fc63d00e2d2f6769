"""The steps of starting a session, which our class and the patch share.

1. Find the rewritten model, in the cache or by running the graph pass.
2. Check that the session's providers and options allow it.
3. Find what stock ORT would report of the original.
4. Load the rewritten model or, if any step failed, the original.

A user of our class has asked for us, so an error of steps 1 and 2, such as weights that do not
fit float16, is raised. The patch works on programs that never heard of us, so it raises nothing
that stock ORT would not, and registers nothing on their options unless it must.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import onnxruntime as ort

from ort_recurrent.base.interrupts import reraise_interrupt
from ort_recurrent.base.messages import log_fault, log_unchanged
from ort_recurrent.runtime.cache.rewrites import CachedRewrite, Obstacle, Outline, Settings
from ort_recurrent.runtime.session_options import (
    DATA_FOLDER,
    CallersOptions,
    choose_denormals,
    config_entry,
    default_options,
    register_extensions,
    runs_on_cpu,
    saves_model,
)
from ort_recurrent.runtime.sessions.running import Running
from ort_recurrent.runtime.sessions.status import Status

if TYPE_CHECKING:
    from ort_recurrent.compiler.graph.model_files import ModelLike


class Start(NamedTuple):
    """What a session is to be started from."""

    original: ModelLike
    settings: Settings
    options: ort.SessionOptions | None
    providers: Sequence[Any] | None
    disabled_optimizers: Collection[str] | None
    is_patched: bool = False
    before: Running | None = None  # what a patched session ran until `set_providers`
    why_skipped: str = ""  # if the patch's patterns leave the model out

    def run(self, load: Callable[[Running | None], None]) -> Status:
        """Take the steps. ``load`` loads the rewritten model or, given None, the original."""
        running = None
        try:
            running, status = self._find()
            if running:
                running.find_appearance(self.original, self.disabled_optimizers)
                load(running)
                return status
        except Obstacle as obstacle:
            status = Status("obstacle", str(obstacle))
        except Exception as error:  # no fault of ours may cost the program its model
            reraise_interrupt(error)
            if self.is_patched:
                status = Status("fault", f"rewriting it gave {type(error).__name__}: {error}")
            elif running:
                status = Status("fault", f"rewritten, it gave: {error}")
            else:
                raise
        load(None)  # a bad model fails here, in ORT's own words
        if status.kind == "fault" and self.is_patched:
            log_fault(status.reason)
        else:
            log_unchanged(status.reason)
        return status

    def _find(self) -> tuple[Running | None, Status]:
        """Return the rewritten model, or None if the original is to run. Raises Obstacle."""
        options = CallersOptions(self.options or default_options())
        choose_denormals(options.given)
        if self.why_skipped:
            return None, Status("skipped", self.why_skipped)
        if self.is_patched:
            _check_providers(self.providers, options.given)
            if saves_model(options.given):
                raise Obstacle(
                    "the options save the optimised model, which must open without our ops"
                )
        if self.before:
            self._check(options, self.before.rewritten.outline)
            status = Status("rewritten", "", "as before", self.before.rewritten.account)
            return self.before.renewed(options), status

        data_folder = config_entry(options.given, DATA_FOLDER)
        # ORT would look for the cache's weights in that folder, or save a model pointing to them.
        is_mappable = not data_folder and not saves_model(options.given)
        rewrite = CachedRewrite(self.original, self.settings, data_folder, is_mappable=is_mappable)
        found = rewrite.find(lambda outline: self._check(options, outline))
        if found.rewritten is None:
            if not self.is_patched:
                register_extensions(found.outline.extension_op, options.given)
            return None, Status("no gain", found.reason)
        if found.reason and not self.is_patched:  # it was rewritten before we were given it
            log_unchanged(found.reason)
        status = Status("rewritten", details=found.rewritten.account)
        if found.is_cached:
            status = status._replace(origin="from the cache")
        return Running(found.rewritten, options), status

    def _check(self, options: CallersOptions, outline: Outline) -> None:
        """Raise Obstacle unless a model with this outline may be rewritten for the session."""
        if not self.is_patched:
            register_extensions(outline.extension_op, options.given)
            _check_providers(self.providers, options.given)
        if options.supply_weights(outline.initializers, outline.files):
            raise Obstacle("the options supply weights of their own")  # the pass folds weights


def _check_providers(providers: Sequence[Any] | None, options: ort.SessionOptions) -> None:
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
