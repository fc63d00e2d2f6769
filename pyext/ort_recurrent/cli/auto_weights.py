"""Chooses, for `--weights auto`, the fastest type for each layer that keeps the error in bounds.

Layers move to a type in groups, the largest first, and a group that errs too much is tried in
halves. The model is then timed, and a type that has made it clearly slower is taken back.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import onnx

from ort_recurrent.base.precision import PrecisionError, WeightType
from ort_recurrent.cli.measuring.timing import time_in_turns
from ort_recurrent.cli.terminal import print_table
from ort_recurrent.compiler.layer_types import (
    LayerSummary,
    summarize_layers,
    with_types,
    with_wrong_weights,
)

AUTO = "auto"
# Between times that are as near as this, the smaller model wins, so that noise seldom decides.
_CLEARLY_SLOWER = 1.05

# Returns a call of a model on the user's inputs.
CallOf = Callable[[onnx.ModelProto], Callable[[], object]]


@dataclass(frozen=True)
class Choice:
    """The type that was chosen for one layer. The fields are those of the JSON report."""

    layer: str
    op: str
    weights: int
    type: WeightType
    reason: str | None  # why it has no faster type


class _Search:
    def __init__(
        self, model: onnx.ModelProto, is_close: Callable[[onnx.ModelProto], bool], call_of: CallOf
    ) -> None:
        self._original, self._is_close, self._call_of = model, is_close, call_of
        self.model = self._fastest = model
        self.types: dict[LayerSummary, WeightType] = {}
        self.slowed: set[LayerSummary] = set()  # by a type that was close enough

    def offer(self, layers: Sequence[LayerSummary], weights: WeightType) -> None:
        """Give the type to as many of the layers as the error allows, unless that is slower."""
        model, types = self.model, self.types
        self._move(layers, weights)
        if self.types == types:
            return
        times = time_in_turns(
            {"best": self._call_of(self._fastest), "new": self._call_of(self.model)}
        )
        if times["new"].median < times["best"].median:
            self._fastest = self.model
        elif times["new"].median > _CLEARLY_SLOWER * times["best"].median:
            self.slowed |= {layer for layer, own in self.types.items() if own == weights}
            self.model, self.types = model, types

    def _move(self, layers: Sequence[LayerSummary], weights: WeightType) -> None:
        group = [layer for layer in layers if weights in layer.faster_types]
        if group and not self._try(dict.fromkeys(group, weights)) and len(group) > 1:
            self._move(group[: len(group) // 2], weights)
            self._move(group[len(group) // 2 :], weights)

    def _try(self, changes: dict[LayerSummary, WeightType]) -> bool:
        try:
            model = with_types(self._original, self.types | changes)
        except PrecisionError:
            return False
        if not self._is_close(model):
            return False
        self.model, self.types = model, self.types | changes
        return True


def _choice(layer: LayerSummary, search: _Search) -> Choice:
    weights, reason = search.types.get(layer, "float32"), layer.reason
    if layer.faster_types and weights != layer.faster_types[0]:
        is_slowed = layer in search.slowed
        reason = (
            "the model was slower with a smaller type"
            if is_slowed
            else "a faster type errs too much"
        )
    return Choice(layer.name, layer.op, layer.weight_count, weights, reason)


def choose_weights(
    model: onnx.ModelProto,
    keep_float: Collection[str],
    error_of: Callable[[onnx.ModelProto], float],
    call_of: CallOf,
    tolerance: float,
    has_idle_branches: bool,
) -> tuple[onnx.ModelProto, list[Choice]]:
    """Return a rewritten model with the fastest types that are close enough, and the choices."""
    layers = summarize_layers(model, keep_float)
    if has_idle_branches:
        error = error_of(model)
        for index, layer in enumerate(layers):
            if layer.faster_types and error_of(with_wrong_weights(model, layer)) == error:
                reason = "the inputs do not reach it"
                layers[index] = replace(layer, faster_types=(), reason=reason)
    by_size = sorted(layers, key=lambda layer: -layer.weight_count)
    search = _Search(model, lambda candidate: error_of(candidate) <= tolerance, call_of)
    # int16 first: it gains much for little error, which int8 elsewhere must not have used up.
    search.offer(by_size, "int16")
    search.offer([layer for layer in by_size if layer not in search.types], "float16")
    search.offer(by_size, "int8")
    return search.model, [_choice(layer, search) for layer in layers]


def print_choices(choices: Sequence[Choice]) -> None:
    rows = ([c.layer, c.op, f"{c.weights:,}", c.type, c.reason or ""] for c in choices)
    print_table(["layer", "op", "weights", "type", "why no faster"], rows)
