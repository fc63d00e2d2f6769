"""Makes a session's getters, such as `get_outputs`, report what they would for the original.

ORT's optimiser sharpens the sizes of outputs, so only a stock session knows them. One is started
once, and what it reports is cached as a *stand-in*: a model with the same ports and metadata, and
no nodes. ORT reads that in no time, and makes its own NodeArg and ModelMetadata objects from it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime as ort

from ort_recurrent.base.interrupts import ignoring, import_whole
from ort_recurrent.base.probe_options import ORT_ERRORS, probe_options, read_model, start_on_cpu
from ort_recurrent.runtime.cache.keys import key_of
from ort_recurrent.runtime.cache.rewrites import Outline
from ort_recurrent.runtime.library import with_ops
from ort_recurrent.runtime.session_options import CallersOptions, config_entry, discard_profile

# The config entries that turn parts of ORT's optimiser on or off.
_OPTIMIZER_ENTRIES = (
    "optimization.disable_specified_optimizers",
    "optimization.enable_gelu_approximation",
    "optimization.minimal_build_optimizations",
    "session.disable_aot_function_inlining",
    "session.disable_quant_qdq",
)
_NO_PREPACKING = "session.disable_prepacking"


class Appearance(NamedTuple):
    """What a stock session reports: a stand-in model, and which of its ports go in which list."""

    stand_in: str  # in hexadecimal
    inputs: list[str]
    outputs: list[str]
    overridable_initializers: list[str]

    def as_ort_objects(self) -> tuple[list[Any], list[Any], list[Any], Any]:
        """Return the inputs, outputs, initializers and metadata, as ORT's getters give them."""
        stand_in = read_model(bytes.fromhex(self.stand_in), probe_options())
        ports = {port.name: port for port in stand_in.inputs_meta}  # each keeps its session alive
        return (
            [ports[name] for name in self.inputs],
            [ports[name] for name in self.outputs],
            [ports[name] for name in self.overridable_initializers],
            stand_in.model_meta,
        )


def appearance_key(
    model_key: str, outline: Outline, options: CallersOptions, disabled_optimizers: Collection[str]
) -> str:
    """Return a key for all that decides what a stock session reports."""
    return key_of(
        "appearance",
        model_key,
        options.sizes_for(outline.free_dimensions),
        int(options.given.graph_optimization_level),
        [config_entry(options.given, name) for name in _OPTIMIZER_ENTRIES],
        sorted(disabled_optimizers),
    )


def stock_appearance(
    original: Path | bytes,
    outline: Outline,
    options: CallersOptions,
    disabled_optimizers: Collection[str],
) -> Appearance | None:
    """Start a session over the original, and return what it reports; None if it cannot start."""
    import_whole("ort_recurrent.compiler.graph.stand_in")
    from ort_recurrent.compiler.graph.stand_in import stand_in_for

    if outline.has_constant_branches:  # ORT 1.32 may crash as it folds them
        disabled_optimizers = [*disabled_optimizers, "ConstantFolding"]
    for each in _options_to_try(outline, options):
        with ignoring(*ORT_ERRORS):
            stock = read_model(original if isinstance(original, bytes) else str(original), each)
            discard_profile(stock)
            start_on_cpu(stock, disabled_optimizers)
            ports: list[Any] = [
                stock.inputs_meta,
                stock.outputs_meta,
                stock.overridable_initializers,
            ]
            stand_in = stand_in_for([port for group in ports for port in group], stock.model_meta)
            return Appearance(stand_in.hex(), *([port.name for port in group] for group in ports))
    return None


def _options_to_try(outline: Outline, options: CallersOptions) -> Iterator[ort.SessionOptions]:
    if outline.has_other_ops:  # which a copy would lack
        yield options.given
        return
    for ops in ([], outline.library_ops):  # some models open only with our kernels
        copy = options.quiet_copy()
        if config_entry(copy, _NO_PREPACKING) is None:
            copy.add_session_config_entry(_NO_PREPACKING, "1")  # it never runs
        yield with_ops(copy, ops) if ops else copy
