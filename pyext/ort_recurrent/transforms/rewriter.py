"""`rewrite` and `explain`: the compiler as users call it."""

import copy
from collections.abc import Collection

import onnx

from ort_recurrent.base.log import log_unchanged
from ort_recurrent.base.precision import WeightType
from ort_recurrent.editing.editor import Settings
from ort_recurrent.editing.report import Decision
from ort_recurrent.graph.model_files import ModelLike, load_model
from ort_recurrent.transforms.pipeline import Outcome, compile_model


def rewrite(
    model: ModelLike, *, weights: WeightType | None = None, keep_float: Collection[str] = ()
) -> onnx.ModelProto:
    """Return the model with its recurrent nodes, loops and cells as ops of ``ort_recurrent``.

    ``model`` is a path, bytes or a ModelProto, and is not changed. What cannot be proved
    equivalent stays; `explain` says why. ``weights`` stores the matrices in a smaller type, except
    in the nodes that ``keep_float`` names.
    """
    original = load_model(model)
    return _compile_and_log(original, Settings(weights, keep_float)).model or copy.deepcopy(
        original
    )


def explain(model: ModelLike, *, weights: WeightType | None = None) -> list[Decision]:
    """Return what each recurrent node, loop and spelled-out cell becomes, or why it stays."""
    return _compile_and_log(load_model(model), Settings(weights)).decisions


def _compile_and_log(original: onnx.ModelProto, settings: Settings) -> Outcome:
    outcome = compile_model(original, settings)
    if outcome.model is None:
        log_unchanged(outcome.reason)
    return outcome
