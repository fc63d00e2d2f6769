"""`patch`, which gives the graph pass to sessions that other code creates.

ORT's class stays the same object, and only the method that loads a model is wrapped. So it does
not matter who imported or subclassed it before. The wrapper stays when the patches end, since the
sessions that they made load their models again in `set_providers`.

Under `ort-recurrent run`, importing ORT imports this module, perhaps from the middle of another of
ours. So at its top it imports nothing that needs ORT.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

from ort_recurrent.base.interrupts import reraise_interrupt
from ort_recurrent.base.messages import log_fault
from ort_recurrent.base.precision import WeightType, check_weight_type, kept_names
from ort_recurrent.runtime.locks import process_lock
from ort_recurrent.runtime.sessions import internals
from ort_recurrent.runtime.sessions.internals import Kept, PatchSettings
from ort_recurrent.runtime.sessions.reporting import report
from ort_recurrent.runtime.sessions.selection import Patterns, Selection, select
from ort_recurrent.runtime.sessions.status import Status

if TYPE_CHECKING:
    from ort_recurrent.runtime.sessions.running import Running

_patches: list[Patch] = []  # the last is in force
_changing = process_lock()
_create_as_stock: Any = None


class Patch:
    """A patch, in force from when it is made. As a context manager, it ends with the block."""

    def __init__(
        self,
        weights: WeightType | None,
        keep_float: Collection[str],
        selection: Selection,
        *,
        reports: bool = False,
    ) -> None:
        check_weight_type(weights)
        names = kept_names(keep_float)
        # Importing ORT may make a patch, which must come before this one.
        stock = internals.stock_class()
        with _changing:
            _wrap(stock)
            # `run --report` still reports when the program has a patch of its own.
            reports = reports or any(each.settings.reports for each in _patches)
            self.settings: PatchSettings = PatchSettings(weights, names, selection, reports)
            _patches.append(self)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        with _changing:
            _patches[:] = [each for each in _patches if each is not self]


def patch(
    *,
    weights: WeightType | None = None,
    keep_float: Collection[str] = (),
    only: Patterns = (),
    skip: Patterns = (),
) -> Patch:
    """Give the graph pass to every ``onnxruntime.InferenceSession`` created from now on.

    It holds for all threads until `unpatch` or, in a ``with`` statement, the end of the block.
    A model that has nothing to gain loads as it would have. ``weights`` and ``keep_float`` are as
    for `rewrite`.

    ``only`` and ``skip`` are glob patterns on a model's path, which is ``<bytes>`` for bytes. A
    model is left as it is if it matches one of ``skip``, or if ``only`` has some and none matches.
    """
    return Patch(weights, keep_float, select(only, skip))


def unpatch() -> None:
    """End every patch. Sessions that exist stay as they are."""
    internals.stock_class()  # importing ORT may make a patch
    with _changing:
        _patches.clear()


def _wrap(stock: Any) -> None:
    global _create_as_stock
    _create_as_stock = _create_as_stock or stock._create_inference_session
    if stock._create_inference_session is _create_as_stock:
        stock._create_inference_session = _create


def _create(
    session: Any,
    providers: Sequence[Any] | None,
    provider_options: Any,
    disabled_optimizers: Collection[str] | None = None,
) -> None:
    """Load a session's model. ORT calls this from the constructor, and in `set_providers`."""
    try:
        create = functools.partial(
            _create_as_stock, session, providers, provider_options, disabled_optimizers
        )
        if its_patch := _patch_of(session):
            status = _create_under(its_patch, session, providers, disabled_optimizers, create)
            internals.keep_status(session, status)
            if its_patch.reports:
                report(session)
        else:
            create()
    except internals.CAUGHT_BY_ORT as error:
        internals.stop_fallback_if_interrupted(session, error)
        raise


def _patch_of(session: Any) -> PatchSettings | None:
    """Return the settings of the patch that was in force when the session was created."""
    if getattr(session, "_ignores_patch", False):
        return None
    earlier = internals.kept_on(session).patch
    if internals.is_starting_again(session):
        return earlier
    in_force = next((each.settings for each in _patches[-1:]), None)
    if in_force or earlier:  # a program may call `__init__` again
        internals.keep_on(session, Kept(in_force))
    return in_force


def _create_under(
    its_patch: PatchSettings,
    session: Any,
    providers: Sequence[Any] | None,
    disabled_optimizers: Collection[str] | None,
    create: Callable[[], None],
) -> Status:
    """Load the rewritten model or, failing that, do just as ``create``, ORT's own step, does."""
    try:
        from ort_recurrent.runtime.cache.rewrites import Settings
        from ort_recurrent.runtime.sessions.start import Start
    except ImportError as error:  # a broken installation must not cost the program its model
        reraise_interrupt(error)
        status = Status("fault", f"ort_recurrent cannot be imported: {error}")
        log_fault(status.reason)
        create()
        return status

    def load(running: Running | None) -> None:
        if running:
            internals.load_rewritten(session, running, create)
        else:
            create()

    path, data = internals.source_of(session)
    start = Start(
        path or data or b"",
        Settings(its_patch.weights, its_patch.keep_float),
        internals.options_to_load(session),
        providers,
        disabled_optimizers,
        is_patched=True,
        before=internals.kept_on(session).running,
        why_skipped=_why_skipped(session, its_patch.selection),
    )
    internals.keep_on(session, Kept(its_patch))  # until a load succeeds, nothing rewritten runs
    return start.run(load)


def _why_skipped(session: Any, selection: Selection) -> str:
    """Return why a patch leaves out a session's model, or "" if it does not."""
    # The first answer stands in `set_providers`, when a relative path may have another meaning.
    if earlier := internals.kept_on(session).status:
        return earlier.reason if earlier.kind == "skipped" else ""
    path, _ = internals.source_of(session)
    return selection.why_skipped(path)
