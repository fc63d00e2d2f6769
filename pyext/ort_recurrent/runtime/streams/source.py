"""Facts about the model behind a session, such as whether it draws random numbers.

Each may need the model to be read again, so it is worked out once.
"""

import math
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import onnxruntime as ort

from ort_recurrent.base.draws import model_draws
from ort_recurrent.base.files import mapped
from ort_recurrent.base.interrupts import ignoring, import_whole
from ort_recurrent.base.signatures import GATE_COUNT
from ort_recurrent.base.state_evidence import Evidence
from ort_recurrent.runtime.library import has_own_ops, keeps_standard_ops, replaces_standard_ops
from ort_recurrent.runtime.session_options import DATA_FOLDER, config_entry
from ort_recurrent.runtime.sessions.derived import given_model, second_core
from ort_recurrent.runtime.sessions.internals import core_of, given_options, kept_on

Result = TypeVar("Result")

# Weights help only to find cells that are spelled out, which is not worth copies of more than this.
_MOST_WEIGHTS_TO_READ = 256 << 20

# By core, and not kept on the session: a stock one gets a new core without our knowing.
_learned: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def _once(
    learn: Callable[[ort.InferenceSession], Result],
) -> Callable[[ort.InferenceSession], Result]:
    def remembered(session: ort.InferenceSession) -> Result:
        known = _learned.setdefault(core_of(session), {})
        if learn.__name__ not in known:
            known[learn.__name__] = learn(session)
        return cast(Result, known[learn.__name__])

    return remembered


def metadata_of(session: ort.InferenceSession) -> dict[str, str]:
    """Return the metadata of the model that really runs, with our entries."""
    return dict(core_of(session).model_meta.custom_metadata_map)


@_once
def draws(session: ort.InferenceSession) -> bool:
    """Return whether a run may take random draws, and so change what the next run gives."""
    with ignoring(OSError, ValueError):
        if running := kept_on(session).running:
            return running.model.load_with(_source_draws)
        if model := given_model(session):
            return _source_draws(model)
    return False


def _source_draws(model: str | bytes) -> bool:
    return model_draws(memoryview(model) if isinstance(model, bytes) else mapped(Path(model)))


@_once
def runs_our_kernels(session: ort.InferenceSession) -> bool:
    """Return whether no LSTM, GRU or RNN node of the session runs on ORT's own kernel."""
    options = core_of(session).session_options
    if running := kept_on(session).running:
        return not keeps_standard_ops(options) or GATE_COUNT.keys().isdisjoint(running.model.ops)
    return replaces_standard_ops(options) and has_own_ops(given_options(session))


@_once
def evidence_of(session: ort.InferenceSession) -> Evidence | None:
    """Return what the session's graph shows of its state, or None if that cannot be read."""
    import_whole("ort_recurrent.compiler.pipeline")
    from ort_recurrent.compiler.graph.model_files import (
        external_tensors,
        load_external_data,
        parse_model,
    )
    from ort_recurrent.compiler.pipeline import evidence_in

    model = None
    with ignoring(OSError, ValueError):
        if given := given_model(session):
            model = parse_model(given)
            sizes = (math.prod(tensor.dims) * 4 for tensor in external_tensors(model))
            if sum(sizes) <= _MOST_WEIGHTS_TO_READ:
                load_external_data(model, given, config_entry(given_options(session), DATA_FOLDER))
        elif running := kept_on(session).running:
            model = running.model.read().joined()
    evidence = None if model is None else evidence_in(model)
    if evidence is None:
        return None
    # The file may hold another model by now.
    inputs = {port.name for port in session.get_inputs()}
    outputs = {port.name for port in session.get_outputs()}
    is_same = inputs == evidence.inputs.keys() - evidence.optional
    return evidence if is_same and outputs == evidence.outputs.keys() else None


_second_core = _once(second_core)


def core_for_trials(session: ort.InferenceSession) -> Any:
    """Return a core for trial runs: the session's own, unless they would use up its draws."""
    return _second_core(session) if draws(session) else core_of(session)
