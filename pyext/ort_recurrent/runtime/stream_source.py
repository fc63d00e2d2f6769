"""What a stream learns from the model behind a session. Each thing is worked out once."""

import math
import stat
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import onnxruntime as ort

from ort_recurrent.base.draws import model_draws
from ort_recurrent.base.interrupts import ignoring
from ort_recurrent.base.probe_options import read_model, start_on_cpu
from ort_recurrent.base.signatures import GATE_COUNT
from ort_recurrent.base.state_evidence import Evidence
from ort_recurrent.runtime.derived import derived_session
from ort_recurrent.runtime.files import mapped, status_of
from ort_recurrent.runtime.library import (
    enable,
    has_own_ops,
    keeps_standard_ops,
    replaces_standard_ops,
)
from ort_recurrent.runtime.session_options import DATA_FOLDER, config_entry
from ort_recurrent.runtime.slow_imports import import_whole

Result = TypeVar("Result")

# Weights help only to find cells that are spelled out, which is not worth copies of more than this.
_MOST_WEIGHTS_TO_READ = 256 << 20

# By ORT's inner session, which `set_providers` replaces.
_learned: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def _once(
    learn: Callable[[ort.InferenceSession], Result],
) -> Callable[[ort.InferenceSession], Result]:
    def remembered(session: ort.InferenceSession) -> Result:
        known = _learned.setdefault(session._sess, {})
        if learn.__name__ not in known:
            known[learn.__name__] = learn(session)
        return cast(Result, known[learn.__name__])

    return remembered


def metadata_of(session: ort.InferenceSession) -> dict[str, str]:
    """Return the metadata of the model that really runs, with our entries."""
    return dict(session._sess.model_meta.custom_metadata_map)


def _given_model(session: ort.InferenceSession) -> str | bytes | None:
    """Return the path or the bytes that the session was made from, if they are still there."""
    path = session._model_path
    status = status_of(Path(path)) if path else None
    is_file = status is not None and stat.S_ISREG(status.st_mode)
    return cast(str | bytes | None, path if is_file else session._model_bytes)


@_once
def draws(session: ort.InferenceSession) -> bool:
    """Return whether a run may take random draws, and so change what the next run gives."""
    found = []

    def look(model: str | bytes) -> None:
        content = memoryview(model) if isinstance(model, bytes) else mapped(Path(model))
        found.append(model_draws(content))

    with ignoring(OSError, ValueError):
        if running := getattr(session, "_rewritten", None):
            running.model.load_with(look)
        elif model := _given_model(session):
            look(model)
    return any(found)


@_once
def runs_our_kernels(session: ort.InferenceSession) -> bool:
    """Return whether no LSTM, GRU or RNN node of the session runs on ORT's own kernel."""
    options = session._sess.session_options
    if running := getattr(session, "_rewritten", None):
        return not keeps_standard_ops(options) or GATE_COUNT.keys().isdisjoint(running.model.ops)
    return replaces_standard_ops(options) and has_own_ops(_options_of(session))


@_once
def evidence_of(session: ort.InferenceSession) -> Evidence | None:
    """Return what the session's graph shows of its state, or None if that cannot be read."""
    import_whole("ort_recurrent.transforms.model_state")
    from ort_recurrent.graph.model_files import external_tensors, load_external_data, parse_model
    from ort_recurrent.transforms.model_state import evidence_in

    model = None
    with ignoring(OSError, ValueError):
        if given := _given_model(session):
            model = parse_model(given)
            sizes = (math.prod(tensor.dims) * 4 for tensor in external_tensors(model))
            if sum(sizes) <= _MOST_WEIGHTS_TO_READ:
                load_external_data(model, given, config_entry(_options_of(session), DATA_FOLDER))
        elif running := getattr(session, "_rewritten", None):
            model = running.model.read().joined()
    evidence = None if model is None else evidence_in(model)
    if evidence is None:
        return None
    # The file may hold another model by now.
    inputs = {port.name for port in session.get_inputs()}
    outputs = {port.name for port in session.get_outputs()}
    is_same = inputs == evidence.inputs.keys() - evidence.optional
    return evidence if is_same and outputs == evidence.outputs.keys() else None


def core_for_trials(session: ort.InferenceSession) -> Any:
    """Return an inner session of ORT's whose runs do not change what ``session`` gives next."""
    return _second_core(session) if draws(session) else session._sess


@_once
def _second_core(session: ort.InferenceSession) -> Any:
    if derived := derived_session(session, "trials", lambda model: model):
        return derived._sess
    model = _given_model(session)
    if model is None:
        raise ValueError("the model draws random numbers, and cannot be loaded again for a trial")
    options = _options_of(session)
    if options.enable_profiling or options.optimized_model_filepath:
        options = session._sess.session_options  # a new copy, which lacks the custom ops
        options.enable_profiling, options.optimized_model_filepath = False, ""
        enable(options)
    core = read_model(model, options)
    start_on_cpu(core)
    return core


def _options_of(session: ort.InferenceSession) -> ort.SessionOptions:
    """Return the options that the caller gave, which alone have their custom ops."""
    return session._sess_options_initial or session._sess.session_options
