"""Facts about the model behind a session, such as whether it draws random numbers.

Each may need the model to be read again, so it is worked out once.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import onnxruntime as ort

from ort_recurrent.base.draws import model_draws
from ort_recurrent.base.files import mapped
from ort_recurrent.base.interrupts import ignoring, import_whole, reraise_interrupt
from ort_recurrent.base.messages import report_bug
from ort_recurrent.base.signatures import REPLACED_OPS
from ort_recurrent.base.state_evidence import Evidence
from ort_recurrent.runtime.cache.entries import DamagedEntry
from ort_recurrent.runtime.cache.rewrites import GRAPH_PASS
from ort_recurrent.runtime.library import has_own_ops, keeps_standard_ops, replaces_standard_ops
from ort_recurrent.runtime.session_options import DATA_FOLDER, config_entry
from ort_recurrent.runtime.sessions.derived import given_model, second_core
from ort_recurrent.runtime.sessions.internals import core_of, given_options, kept_on

if TYPE_CHECKING:
    import onnx

Result = TypeVar("Result")

_BATCH_PROOF = "ort_recurrent.compiler.repetition.batch_proof"
_FORCED_SIZES = "ort_recurrent.compiler.streaming.forced_sizes"

# Weights help only to find cells that are spelled out, which is not worth copies of more than this.
_MOST_WEIGHTS_TO_READ = 256 << 20

# By core, and not kept on the session: a stock one gets a new core without our knowing.
_learned: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


class StaysSlow(Exception):
    """Raised, with the reason, when steps cannot run together in some way."""


class Work(NamedTuple):
    """What a run of a model costs, however small its inputs are."""

    nodes: int
    weight_bytes: int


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
        return not keeps_standard_ops(options) or REPLACED_OPS.isdisjoint(running.model.ops)
    return replaces_standard_ops(options) and has_own_ops(given_options(session))


def may_be_replaced(session: ort.InferenceSession) -> bool:
    """Return whether the session's model is read again from a file that may now hold another."""
    return not kept_on(session).running and not isinstance(given_model(session), bytes)


def is_gone(session: ort.InferenceSession) -> bool:
    """Return whether the session's model cannot be read again, as its file has been removed."""
    return not kept_on(session).running and given_model(session) is None


def _graph_of(session: ort.InferenceSession, with_weights: bool = False) -> onnx.ModelProto | None:
    """Return the session's model: as it was given if possible, since programs hide their axes.

    ``with_weights`` asks for its external data too, unless that is large.
    """
    import_whole(GRAPH_PASS)
    from ort_recurrent.compiler.graph.model_files import (
        external_tensors,
        load_external_data,
        parse_model,
    )

    running, given = kept_on(session).running, given_model(session)
    with ignoring(OSError, ValueError):
        if given:
            model, source = parse_model(given), given if isinstance(given, bytes) else Path(given)
            sizes = (math.prod(tensor.dims) * 4 for tensor in external_tensors(model))
            if with_weights and sum(sizes) <= _MOST_WEIGHTS_TO_READ:
                load_external_data(model, given, config_entry(given_options(session), DATA_FOLDER))
            # The file may hold another model by now.
            if running.rewritten.is_of(source) if running else _has_ports_of(model, session):
                return model
    with ignoring(OSError, ValueError, DamagedEntry):
        if running:
            return running.model.read().joined()
    return None


def _has_ports_of(model: onnx.ModelProto, session: ort.InferenceSession) -> bool:
    from ort_recurrent.compiler.graph.model_files import initializer_names

    inputs = {value.name for value in model.graph.input}.difference(initializer_names(model))
    outputs = {value.name for value in model.graph.output}
    has_inputs = inputs == {port.name for port in session.get_inputs()}
    return has_inputs and outputs == {port.name for port in session.get_outputs()}


@_once
def evidence_of(session: ort.InferenceSession) -> Evidence | None:
    """Return what the session's graph shows of its state, or None if that cannot be read."""
    if (model := _graph_of(session, with_weights=True)) is None:
        return None
    from ort_recurrent.compiler.pipeline import evidence_in

    return evidence_in(model)


def forced_sizes_of(
    session: ort.InferenceSession, shapes: Mapping[str, Sequence[int | None]]
) -> dict[tuple[str, int], int]:
    """Return the sizes that the graph seems to force on the inputs' axes that are None."""
    known, key = _learned.setdefault(core_of(session), {}), repr(shapes)
    if key not in known:
        known[key] = {}
        if (model := _graph_of(session)) is not None:
            import_whole(_FORCED_SIZES)
            from ort_recurrent.compiler.graph.nodes import Declined
            from ort_recurrent.compiler.streaming.forced_sizes import forced_sizes

            with ignoring(Declined, RecursionError):
                known[key] = forced_sizes(model, shapes)
    return cast(dict[tuple[str, int], int], known[key])


@_once
def work_of(session: ort.InferenceSession) -> Work | None:
    """Return the fixed costs of a run, or None if the model cannot be read."""
    if (model := _graph_of(session)) is None:
        return None
    import_whole(_BATCH_PROOF)
    from ort_recurrent.compiler.graph.model_files import nodes_in
    from ort_recurrent.compiler.repetition.batch_proof import weight_bytes

    return Work(sum(node.op_type != "Constant" for node in nodes_in(model)), weight_bytes(model))


def batch_axes_of(
    session: ort.InferenceSession, varying: tuple[str, ...], scalars: tuple[str, ...]
) -> tuple[dict[str, int], dict[str, int]]:
    """Return the inputs' and outputs' axes that are proved to be a batch, or raise StaysSlow."""
    known = _learned.setdefault(core_of(session), {})
    key = repr((varying, scalars))
    if key not in known:
        known[key] = _find_batch_axes(session, varying, scalars)
    if isinstance(known[key], str):
        raise StaysSlow(known[key])
    return cast(tuple[dict[str, int], dict[str, int]], known[key])


def _find_batch_axes(
    session: ort.InferenceSession, varying: tuple[str, ...], scalars: tuple[str, ...]
) -> tuple[dict[str, int], dict[str, int]] | str:
    # Such a model need not be read. The session's options may have fixed its axes, too.
    for port in session.get_inputs():
        if port.name in varying and all(isinstance(dim, int) for dim in port.shape):
            return f"input {port.name!r} has no free axis for a batch"
    if (model := _graph_of(session)) is None:
        return "the model cannot be read again, to look for a batch"
    import_whole(_BATCH_PROOF)
    from ort_recurrent.compiler.graph.nodes import Declined
    from ort_recurrent.compiler.repetition.batch_proof import find_batch_axes

    try:
        return find_batch_axes(model, varying, scalars)
    except (Declined, RecursionError) as declined:
        reraise_interrupt(declined)
        return str(declined)
    except MemoryError:
        raise
    except Exception as error:
        reraise_interrupt(error)
        return report_bug(error)


_second_core = _once(second_core)


def core_for_trials(session: ort.InferenceSession) -> Any:
    """Return a core for trial runs: the session's own, unless they would use up its draws."""
    return _second_core(session) if draws(session) else core_of(session)
