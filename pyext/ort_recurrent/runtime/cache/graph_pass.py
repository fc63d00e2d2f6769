"""Runs the graph pass on a miss of the cache."""

from __future__ import annotations

import gc
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from ort_recurrent.runtime.cache.account import account_of

if TYPE_CHECKING:
    from ort_recurrent.base.precision import WeightType
    from ort_recurrent.compiler.graph.split_model import SplitModel

_WORTH_COLLECTING = 16 << 20


class Passed(NamedTuple):
    """What the cache keeps of a run of the graph pass."""

    model: SplitModel | None  # None if nothing changed
    reason: str  # why nothing changed
    is_bug: bool
    account: tuple[str, ...]


def run_pass(
    model: SplitModel, weights: WeightType | None, keep_float: Collection[str], is_mapped: bool
) -> Passed:
    """Rewrite a model, copying its weights as little as possible. This imports `onnx`."""
    from ort_recurrent.compiler.editing.editor import Settings
    from ort_recurrent.compiler.graph.split_model import SplitModel
    from ort_recurrent.compiler.pipeline import compile_model

    settings = Settings(weights, keep_float, is_mapped=is_mapped)
    outcome = compile_model(model.proto, settings, model.weights)
    if model.size() > _WORTH_COLLECTING:
        gc.collect()  # the pass's graph has cycles, and would keep the weights alive
    rewritten = None if outcome.model is None else SplitModel(outcome.model, model.weights)
    return Passed(rewritten, outcome.reason, outcome.is_bug, account_of(outcome))
