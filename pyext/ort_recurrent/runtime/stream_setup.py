"""Working out a stream's state from a session: its inputs, their sizes, and their outputs."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ort_recurrent.base.state_metadata import names_match
from ort_recurrent.runtime.stream_model import Arrays, StreamModel, dtype_of, multiple_in


class UnclearState(ValueError):
    """An input was left out, and nothing shows which output feeds it."""


def given_pairs(model: StreamModel, state: Mapping[str, str]) -> dict[str, str]:
    """Return the caller's ``state=`` turned around: the output for each state input."""
    pairs = {}
    for output, name in state.items():
        if name not in model.ports or output not in model.output_names:
            raise ValueError(
                f"state= pairs output {output!r} with input {name!r}, but the model's outputs "
                f"are {model.output_names} and its inputs {model.required}"
            )
        if name in pairs:
            raise ValueError("state= feeds one input from two outputs")
        pairs[name] = output
    return pairs


def state_names(
    model: StreamModel, inputs: Collection[str], given: Arrays, pairs: Mapping[str, str] | None
) -> list[str]:
    """Return the inputs that must be state, if a step has only ``inputs``."""
    left_out = [name for name in model.required if name not in inputs]
    names = list(dict.fromkeys([*(pairs or {}), *given, *left_out]))
    if not names and pairs is None:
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
        outputs = model.run_trial({**inputs, **state})
        pairs = _pair_states(model, inputs, state, outputs, known_pairs)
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
        except Exception as error:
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
    if isinstance(dim, int):
        return dim
    if not dim:
        return None
    for times, name in (multiple_in(dim) or (1, dim), (1, dim)):
        if len(seen.get(name, ())) == 1:
            return times * min(seen[name])
    return None


def _are_alike(value: Any, state: Any) -> bool:
    if not isinstance(value, np.ndarray):
        return False
    return bool(value.shape == state.shape and value.dtype == state.dtype)


def _pair_states(
    model: StreamModel,
    inputs: Mapping[str, Any],
    state: Arrays,
    outputs: Mapping[str, Any],
    known_pairs: Mapping[str, str],
) -> dict[str, str]:
    """Return the output for each state, given the results of a step."""
    pairs = {}
    for name, recorded in model.recorded.items():
        if name in state and recorded.output in outputs:
            pairs[name] = recorded.output
    pairs.update(known_pairs)

    unpaired = [name for name in state if name not in pairs]
    unclaimed = [output for output in outputs if output not in pairs.values()]
    for name in unpaired:
        alike = [output for output in unclaimed if _are_alike(outputs[output], state[name])]
        named = [output for output in alike if names_match(name, output)]
        if len(named) == 1 and named[0] not in pairs.values():
            pairs[name] = named[0]
        elif len(alike) == 1 and _shape_is_enough(model, inputs, state, alike[0]):
            pairs[name] = alike[0]
        elif alike:
            raise _unclear(name, f"no output is clearly its next value; the candidates are {alike}")
        else:
            raise _unclear(name, f"none of the outputs {unclaimed} has its shape and type")

    # With "audio_in" forgotten, the names would make state of "audio_out" too.
    for name in unpaired:
        if name in model.required[:1] and set(outputs) <= set(pairs.values()):
            raise _unclear(name, "as state it would leave the step no output")
    return pairs


def _shape_is_enough(
    model: StreamModel, inputs: Mapping[str, Any], state: Arrays, output: str
) -> bool:
    """Return whether the one output of a state's shape is its own, though no name says so.

    Any forgotten input may happen to have an output's shape. So this must be the only state of a
    model that records none, like no other input, and neither the first input nor the first output.
    """
    if model.has_record or len(state) > 1 or output == model.output_names[0]:
        return False
    ((name, value),) = state.items()
    if name in model.required[:1]:
        return False
    return not any(_are_alike(other, value) for other in inputs.values())


def _unclear(name: str, reason: str) -> UnclearState:
    return UnclearState(
        f"the step lacks input {name!r}, and {reason}. "
        "Give it in the step, or pass state={output: input}"
    )
