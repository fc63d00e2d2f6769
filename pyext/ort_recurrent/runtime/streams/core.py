"""What `Stream` and `StreamPool` share: the first state, and the parts of a plain step.

A *plain step* checks its inputs, calls the session's `run`, and splits the results into the next
state and the caller's outputs. Once shapes repeat, the fast paths of `bound` take over, and
whatever does not fit their buffers comes back to a plain step.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import ArrayLike

from ort_recurrent.base.find_state import find_state
from ort_recurrent.base.interrupts import reraise_interrupt
from ort_recurrent.base.state_evidence import Evidence, Port, evidence_of_run
from ort_recurrent.base.state_metadata import StatePair, output_names
from ort_recurrent.runtime.streams.model import (
    Arrays,
    StreamModel,
    copies_of,
    dtype_of,
    multiple_in,
)
from ort_recurrent.runtime.streams.repeated import RepeatedSteps, Rows
from ort_recurrent.runtime.streams.source import evidence_of

_KEEP_THE_SHAPE = (
    "a state must keep its shape, so pass initial= at its full size, or carry a state that grows "
    "by hand"
)


class UnclearState(ValueError):
    """An input was left out, and nothing shows which output feeds it."""


class StreamCore:
    """A session, its state pairs and its initial state. Subclasses hold the present state."""

    def __init__(
        self,
        session: ort.InferenceSession,
        state: Mapping[str, str] | None,
        initial: Mapping[str, ArrayLike] | None,
        rows_are: str,
    ) -> None:
        self._model = StreamModel(session)
        self._repeated = RepeatedSteps(session, rows_are)
        self._initial = self._model.checked_state(initial or {})
        # The output that feeds each state input. It is complete once a step has succeeded.
        self._pairs = self._model.given_pairs(state)

    def _checked(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Return a step's inputs, with any OrtValue as an array. None of them may be state."""
        checked = {}
        for name, value in inputs.items():
            if name not in self._model.ports or name in (self._pairs or {}):
                raise ValueError(f"{name!r} is state, or is not an input of the model")
            checked[name] = value.numpy() if isinstance(value, ort.OrtValue) else value
        return checked

    def _rows_of(self, inputs: Mapping[str, Any]) -> Rows:
        """Return the checked inputs of many frames or callers."""
        return Rows(self._model, self._checked(inputs), self._repeated.axis_name)

    def _first_state(
        self, inputs: Mapping[str, Any], given: Arrays
    ) -> tuple[Arrays, dict[str, str]]:
        """Return the state that a first step starts from, zero unless ``given``, and its pairs."""
        names = state_names(self._model, inputs, given, self._pairs)
        return first_state(self._model, names, inputs, copies_of(given), self._pairs or {})


def next_state(
    state: Arrays,
    results: Mapping[str, Any],
    pairs: Mapping[str, str],
    copy: bool,
    advice: str | None = None,
) -> Arrays:
    """Return the state in a step's results. Raises ValueError if its shape changed."""
    new_state, convert = {}, np.array if copy else np.asarray
    for name, old in state.items():
        new = new_state[name] = convert(results[pairs[name]], old.dtype, order="C")
        if new.shape != old.shape:
            raise ValueError(
                f"the state {name!r} has shape {old.shape}, but this step makes it "
                f"{new.shape}; {advice or _KEEP_THE_SHAPE}"
            )
    return new_state


def state_names(
    model: StreamModel, inputs: Collection[str], given: Arrays, pairs: Mapping[str, str] | None
) -> list[str]:
    """Return the inputs that must be state, if a step has only ``inputs``."""
    left_out = [name for name in model.required if name not in inputs]
    names = list(dict.fromkeys([*(pairs or {}), *given, *left_out]))
    # `make_streamable` gives no state to a model whose windows do not overlap.
    needs_no_state = model.timing is not None and not model.recorded
    if not names and pairs is None and not needs_no_state:
        raise ValueError(
            "the step gives every input, so there is no state to keep. Leave out the inputs that "
            "are state, give the model some with make_streamable, or pass state={} to keep none"
        )
    for name in names:
        if name in inputs:
            raise ValueError(f"{name!r} has an initial state, so a step must not give it")
        if pairs is None or name in pairs:
            continue
        # A caller who names some state need not repeat what the model records.
        if not pairs or name not in model.recorded:
            raise ValueError(f"the step lacks input {name!r}, which is not state")
    return names


def first_state(
    model: StreamModel,
    names: Collection[str],
    inputs: Mapping[str, Any],
    given: Arrays,
    known_pairs: Mapping[str, str],
) -> tuple[Arrays, dict[str, str]]:
    """Return the state, which is zero unless it is ``given``, and the output for each.

    A free axis takes its size from an input's axis of the same name. Failing that, it takes the
    size that the model accepts and gives back, which is found by trying.
    """
    known = _pairs_without_running(model, names, known_pairs)
    seen = sizes_of_free_axes(model, {**inputs, **given})
    shapes = {}
    for name in names:
        if name not in given:
            shapes[name] = [size_by_name(dim, seen) for dim in model.ports[name].shape]
    unsized = [name for name, shape in shapes.items() if None in shape]

    def attempt(size: int) -> tuple[Arrays, dict[str, str]]:
        state = dict(given)
        for name, shape in shapes.items():
            sizes = [size if dim is None else dim for dim in shape]
            state[name] = np.zeros(sizes, dtype_of(model.ports[name]))
        if not unsized and known.keys() == state.keys():
            return state, known
        outputs = model.run_trial({**inputs, **state})
        pairs = _pairs_from_trial(model, inputs, state, outputs, known)
        for name in unsized:
            if np.shape(outputs[pairs[name]]) != state[name].shape:
                raise ValueError(f"a step changes the shape of {name!r}")
        return state, pairs

    if not unsized:
        return attempt(1)

    candidates = {size for sizes in seen.values() for size in sizes if size}
    if any(1 in np.shape(value) for value in inputs.values()):
        candidates.add(1)
    accepted = []
    failure = None
    for size in sorted(candidates):
        try:
            accepted.append(attempt(size))
        except Exception as error:  # ORT's errors have no narrower base
            reraise_interrupt(error)
            if not isinstance(failure, UnclearState):
                failure = error
        # A batch of one broadcasts, so a model would accept it with any other size too.
        if size == 1 and accepted:
            break
    if len(accepted) == 1:
        return accepted[0]
    if not accepted and isinstance(failure, UnclearState):
        raise failure
    message = (
        f"the size of the state {unsized[0]!r}, of shape {model.ports[unsized[0]].shape}, is not "
        f"clear: of the candidates {sorted(candidates)}, the model keeps {len(accepted)}. "
        "Give it in the step if it is not state, or pass initial={input: array}"
    )
    if failure and not accepted:
        message += f", or fix this: {failure}"
    raise ValueError(message) from failure


def sizes_of_free_axes(model: StreamModel, feeds: Mapping[str, Any]) -> dict[str | None, set[int]]:
    """Return the sizes that the feeds give to each name of an axis; None stands for no name."""
    sizes = defaultdict(set)
    for name, value in feeds.items():
        for dim, size in zip(model.ports[name].shape, np.shape(value), strict=False):
            if not isinstance(dim, int):
                sizes[dim].add(size)
    return dict(sizes)


def size_by_name(dim: int | str | None, seen: Mapping[str | None, set[int]]) -> int | None:
    """Return a declared axis's size, or None: "2*batch" is 6 if every "batch" seen is 3."""
    if isinstance(dim, int):
        return dim
    if not dim:
        return None
    for times, name in (multiple_in(dim) or (1, dim), (1, dim)):
        if len(seen.get(name, ())) == 1:
            return times * min(seen[name])
    return None


def _pairs_without_running(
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


def _pairs_from_trial(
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
