"""`patch`, which gives the graph pass to sessions that other code creates.

ORT's class stays the same object, and only the method that loads a model is wrapped. So it does
not matter who imported or subclassed it before. The wrapper stays when the patches end, since the
sessions that they made load their models again in `set_providers`.

Under `ort-recurrent run`, importing ORT imports this module, perhaps from the middle of another of
ours. So at its top it imports nothing that needs ORT.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

from ort_recurrent.base.interrupts import ignoring, reraise_interrupt
from ort_recurrent.base.messages import escaped, log_fault
from ort_recurrent.base.precision import WeightType, check_weight_type, kept_names
from ort_recurrent.runtime.locks import process_lock
from ort_recurrent.runtime.sessions import internals
from ort_recurrent.runtime.sessions.internals import Kept, PatchSettings

if TYPE_CHECKING:
    from ort_recurrent.runtime.sessions.running import Running

_patches: list[Patch] = []  # the last is in force
_changing = process_lock()
_create_as_stock: Any = None


class Patch:
    """A patch, in force from when it is made. As a context manager, it ends with the block."""

    def __init__(
        self, weights: WeightType | None, keep_float: Collection[str], *, reports: bool = False
    ) -> None:
        check_weight_type(weights)
        names = kept_names(keep_float)
        stock = _stock_class()  # importing ORT may make a patch, which must come before this one
        with _changing:
            _wrap(stock)
            # `run --report` still reports when the program has a patch of its own.
            reports = reports or any(each.settings.reports for each in _patches)
            self.settings: PatchSettings = PatchSettings(weights, names, reports)
            _patches.append(self)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        with _changing:
            _patches[:] = [each for each in _patches if each is not self]


def patch(*, weights: WeightType | None = None, keep_float: Collection[str] = ()) -> Patch:
    """Give the graph pass to every ``onnxruntime.InferenceSession`` created from now on.

    It holds for all threads until `unpatch` or, in a ``with`` statement, the end of the block.
    A model that has nothing to gain loads as it would have. The arguments are those of `rewrite`.
    """
    return Patch(weights, keep_float)


def unpatch() -> None:
    """End every patch. Sessions that exist stay as they are."""
    _stock_class()  # importing ORT may make a patch
    with _changing:
        _patches.clear()


def _stock_class() -> Any:
    """Return ORT's class, though a program may have replaced ``onnxruntime.InferenceSession``."""
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

    return InferenceSession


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
            _create_under(its_patch, session, providers, disabled_optimizers, create)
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
) -> None:
    """Load the rewritten model or, failing that, do just as ``create``, ORT's own step, does."""
    try:
        from ort_recurrent.runtime.cache.rewrites import Settings
        from ort_recurrent.runtime.sessions.start import Start
    except ImportError as error:  # a broken installation must not cost the program its model
        reraise_interrupt(error)
        log_fault(f"ort_recurrent cannot be imported: {error}")
        create()
        return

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
    )
    internals.keep_on(session, Kept(its_patch))  # until a load succeeds, nothing rewritten runs
    kind, text = start.run(load)
    if its_patch.reports:
        model = path or f"a model of {len(data or b'')} bytes"
        _report(f"{model}: {text}" if kind == "rewritten" else f"{model}: left as it is: {text}")


def _report(line: str) -> None:
    with ignoring(AttributeError, OSError, ValueError):  # stderr may be absent or closed
        sys.stderr.write(escaped(f"ort-recurrent: {line}") + "\n")
        sys.stderr.flush()
