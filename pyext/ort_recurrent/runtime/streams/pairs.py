"""Find the output that feeds each input of a stream's state."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ort_recurrent.base.find_state import find_state
from ort_recurrent.base.state_evidence import Evidence, Port, evidence_of_run
from ort_recurrent.base.state_metadata import StatePair, output_names
from ort_recurrent.runtime.streams.model import Arrays, StreamModel
from ort_recurrent.runtime.streams.source import evidence_of


class UnclearState(ValueError):
    """An input was left out, and nothing shows which output feeds it."""


def pairs_without_running(
    model: StreamModel, names: Collection[str], given: Mapping[str, str]
) -> dict[str, str]:
    """Return the outputs for those of the states that the caller, the record or the graph pair."""
    found = model.recorded
    if not model.has_record and given.keys() != set(names):
        if evidence := evidence_of(model.session):
            found = find_state(evidence, _as_pairs(given))
        else:  # the file may be gone, and a trial of an unread model may take its random draws
            found = find_state(_declared(model), _as_pairs(given), left_out=list(names))
    pairs = output_names(found) | dict(given)
    return {name: pairs[name] for name in names if pairs.get(name) in model.output_names}


def _declared(model: StreamModel) -> Evidence:
    """Return what the session's getters alone show."""

    def ports(declared: Iterable[Any]) -> dict[str, Port]:
        return {
            port.name: Port(
                port.type, tuple(d if isinstance(d, int) else None for d in port.shape) or None
            )
            for port in declared
        }

    inputs, outputs = ports(model.ports.values()), ports(model.session.get_outputs())
    return Evidence(inputs, outputs, None, model.optional)


def pairs_from_trial(
    model: StreamModel,
    inputs: Mapping[str, Any],
    state: Arrays,
    outputs: Mapping[str, Any],
    known: dict[str, str],
) -> dict[str, str]:
    """Return the output for each state, now that the real shapes are known too."""
    if known.keys() == state.keys():
        return known
    feeds = {**inputs, **state}
    in_order = {name: feeds[name] for name in model.ports if name in feeds}
    in_graph = None if model.has_record else evidence_of(model.session)
    evidence = evidence_of_run(in_order, outputs, in_graph, model.optional, model.has_record)
    pairs = output_names(find_state(evidence, _as_pairs(known), left_out=list(state)))
    free = [output for output in outputs if output not in pairs.values()]
    for name in state:
        if name in pairs:
            continue
        alike = [output for output in free if evidence.outputs[output] == evidence.inputs[name]]
        if alike:
            reason = f"no output is clearly its next value; the candidates are {alike}"
        else:
            reason = f"none of the outputs {free} has its shape and type"
        raise UnclearState(
            f"the step lacks input {name!r}, and {reason}. "
            "Give it in the step, or pass state={output: input}"
        )
    return pairs


def _as_pairs(outputs: Mapping[str, str]) -> dict[str, StatePair]:
    return {name: StatePair(output) for name, output in outputs.items()}
