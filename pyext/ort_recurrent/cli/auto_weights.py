"""Chooses, for `--weights auto`, the fastest type for each layer that keeps the error in bounds.

Fewer bytes count as faster, so nothing is timed and the choice does not depend on the load. Layers
move to a type in groups, the largest first, and a group that errs too much is tried in halves.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import onnx

from ort_recurrent.base.precision import PrecisionError, WeightType
from ort_recurrent.cli.terminal import print_table
from ort_recurrent.compiler.layer_types import (
    LayerSummary,
    summarize_layers,
    with_types,
    with_wrong_weights,
)

AUTO = "auto"


@dataclass(frozen=True)
class Choice:
    """The type that was chosen for one layer. The fields are those of the JSON report."""

    layer: str
    op: str
    weights: int
    type: WeightType
    reason: str | None  # why it has no faster type


class _Search:
    def __init__(self, model: onnx.ModelProto, is_close: Callable[[onnx.ModelProto], bool]) -> None:
        self._original, self._is_close = model, is_close
        self.model = model
        self.types: dict[LayerSummary, WeightType] = {}

    def move(self, layers: Sequence[LayerSummary], weights: WeightType) -> None:
        """Give the type to as many of the layers as the error allows."""
        group = [layer for layer in layers if weights in layer.faster_types]
        if group and not self._try(dict.fromkeys(group, weights)) and len(group) > 1:
            self.move(group[: len(group) // 2], weights)
            self.move(group[len(group) // 2 :], weights)

    def _try(self, changes: dict[LayerSummary, WeightType]) -> bool:
        try:
            model = with_types(self._original, self.types | changes)
        except PrecisionError:
            return False
        if not self._is_close(model):
            return False
        self.model, self.types = model, self.types | changes
        return True


def _choice(layer: LayerSummary, weights: WeightType) -> Choice:
    reason = layer.reason
    if layer.faster_types and weights != layer.faster_types[0]:
        reason = "a faster type errs too much"
    return Choice(layer.name, layer.op, layer.weight_count, weights, reason)


def choose_weights(
    model: onnx.ModelProto,
    keep_float: Collection[str],
    error_of: Callable[[onnx.ModelProto], float],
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
    search = _Search(model, lambda candidate: error_of(candidate) <= tolerance)
    # int16 first: it gains much for little error, which int8 elsewhere must not have used up.
    search.move(by_size, "int16")
    search.move([layer for layer in by_size if layer not in search.types], "float16")
    search.move(by_size, "int8")
    return search.model, [_choice(layer, search.types.get(layer, "float32")) for layer in layers]


def print_choices(choices: Sequence[Choice]) -> None:
    rows = ([c.layer, c.op, f"{c.weights:,}", c.type, c.reason or ""] for c in choices)
    print_table(["layer", "op", "weights", "type", "why no faster"], rows)
