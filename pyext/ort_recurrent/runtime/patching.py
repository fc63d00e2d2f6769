"""The graph pass for sessions that other code creates.

ORT's class stays the same object, and only the method that loads a model is wrapped. So it does
not matter who imported or subclassed it before.

Under `ort-recurrent run`, importing ORT imports this module, perhaps from the middle of another of
ours. So at its top it imports nothing that needs ORT.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Collection, Sequence
from typing import Any

from ort_recurrent.base.log import log_fault
from ort_recurrent.base.precision import WeightType, check_weight_type, kept_names

_patches: list[Patch] = []  # the last is in force
_changing = threading.RLock()
_create_as_stock: Any = None


class Patch:
    """In force from when it is made. As a context manager, it ends with the block."""

    def __init__(
        self, weights: WeightType | None, keep_float: Collection[str], *, reports: bool = False
    ) -> None:
        check_weight_type(weights)
        self.weights, self.keep_float = weights, kept_names(keep_float)
        _stock_class()  # importing ORT may make a patch, which must come before this one
        with _changing:
            # `run --report` still reports when the program has a patch of its own.
            self.reports: bool = reports or any(each.reports for each in _patches)
            _put_in_force([*_patches, self])

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        with _changing:
            _put_in_force([each for each in _patches if each is not self])


def patch(*, weights: WeightType | None = None, keep_float: Collection[str] = ()) -> Patch:
    """Give the graph pass to every ``onnxruntime.InferenceSession`` created from now on.

    It holds for all threads until `unpatch` or, in a ``with`` statement, the end of the block.
    A model that has nothing to gain loads as it would have. The arguments are those of `rewrite`.
    """
    return Patch(weights, keep_float)


def unpatch() -> None:
    """End every patch. Sessions that exist stay as they are."""
    _stock_class()
    with _changing:
        _put_in_force([])


def _stock_class() -> Any:
    """A program may have put another class in the place of ``onnxruntime.InferenceSession``."""
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

    return InferenceSession


def _put_in_force(patches: list[Patch]) -> None:
    global _patches, _create_as_stock
    _patches = patches
    _create_as_stock = _create_as_stock or _stock_class()._create_inference_session
    _stock_class()._create_inference_session = _create if patches else _create_as_stock


def _create(session: Any, providers: Sequence[Any] | None, *rest: Any, **named: Any) -> None:
    """ORT calls this from the constructor, and again when the providers change."""
    create = functools.partial(_create_as_stock, session, providers, *rest, **named)
    patches = _patches
    if not patches or getattr(session, "_ignores_patch", False):
        create()
        return
    try:
        from ort_recurrent.runtime.cached_rewrite import Settings
        from ort_recurrent.runtime.patched_session import create_patched
    except ImportError as error:  # a broken installation must not cost the program its model
        log_fault(f"ort_recurrent cannot be imported: {error}")
        create()
        return
    last = patches[-1]
    settings = Settings(last.weights, last.keep_float)
    create_patched(session, providers, create, settings, reports=last.reports)
