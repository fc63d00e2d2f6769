"""Rewriting a model for a session, whose options and providers may forbid it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import onnxruntime as ort

from ort_recurrent.base.precision import WeightType
from ort_recurrent.base.providers import runs_on_cpu
from ort_recurrent.graph.model_files import (
    ModelLike,
    external_locations,
    initializer_names,
    load_external_data,
    parse_model,
)
from ort_recurrent.transforms.rewriter import run_passes
from ort_recurrent.transforms.session_options import (
    check_opset,
    copy_of,
    discard_profile,
    register_extensions,
    supplies_weights,
)

_SUPPLIED_WEIGHTS = "the options supply weights of their own"


class Obstacle(Exception):
    """Why a model must not be rewritten."""


@dataclass
class Rewritten:
    model: onnx.ModelProto
    unchecked: set[str]  # initializers that the options may yet turn out to replace

    def check_against(self, session: ort.InferenceSession) -> None:
        """Raises Obstacle if the session that was made from the model must not be used."""
        if self.unchecked and supplies_weights(session.get_session_options(), self.unchecked, ()):
            discard_profile(session)
            raise Obstacle(_SUPPLIED_WEIGHTS)


def rewrite_for_session(
    given: ModelLike,
    options: ort.SessionOptions,
    providers: Sequence[Any] | None,
    *,
    are_callers_options: bool,
    data_folder: str | None,
    weights: WeightType | None,
    keep_float: Collection[str],
) -> Rewritten | None:
    """Return None if the pass changes nothing; it has then logged why. Raises Obstacle."""
    try:
        model = parse_model(given)
        files = external_locations(model)
    except (OSError, ValueError) as error:
        raise Obstacle(error) from None  # ORT may know the format, and has its own errors if not
    check_opset(model)
    register_extensions(model, options)
    _check_providers(providers, options)

    unchecked = set()
    if options.enable_profiling and not files:
        # Copying these options would open a profile, so wait for the session's own copy.
        unchecked = initializer_names(model)
    elif are_callers_options and supplies_weights(
        copy_of(options), initializer_names(model), files
    ):
        raise Obstacle(_SUPPLIED_WEIGHTS)

    try:
        load_external_data(model, given, data_folder)
    except ValueError as error:
        raise Obstacle(error) from None
    rewritten = run_passes(model, weights, keep_float).model
    return None if rewritten is None else Rewritten(rewritten, unchecked)


def _check_providers(providers: Sequence[Any] | None, options: ort.SessionOptions) -> None:
    names = [entry if isinstance(entry, str) else entry[0] for entry in providers or ()]
    if not names and options.has_providers():
        raise Obstacle("the options choose the providers")
    # ORT drops a provider that it lacks. Those of plugins are listed only with their devices.
    available = {*ort.get_available_providers(), *(d.ep_name for d in ort.get_ep_devices())}
    present = [name for name in names if name in available]
    if not runs_on_cpu(present):
        raise Obstacle(f"a provider other than the CPU comes first in {present}")
