"""Working out a stream's state from a session: its sizes, and which output feeds which input."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from ort_recurrent.state_metadata import StatePair, name_stem

Arrays = dict[str, NDArray[Any]]


def dtype_of(port: ort.NodeArg) -> np.dtype[Any]:
    name = port.type.removeprefix("tensor(").removesuffix(")")
    try:
        return np.dtype({"float": "float32", "string": "object"}.get(name, name))
    except TypeError:
        raise ValueError(f"{port.name!r} is of type {port.type}, which NumPy cannot hold") from None


def pair_states(
    states: Arrays,
    outputs: Mapping[str, Any],
    known: Mapping[str, str],
    recorded: Mapping[str, StatePair],
) -> dict[str, str]:
    """Return the output for each state, given a step's results and the caller's own pairs."""
    pairs = {
        name: pair.output
        for name, pair in recorded.items()
        if name in states and pair.output in outputs
    }
    pairs |= known
    fits = {
        name: [
            output
            for output, value in outputs.items()
            if isinstance(value, np.ndarray)
            and (value.shape, value.dtype) == (state.shape, state.dtype)
            and output not in pairs.values()
        ]
        for name, state in states.items()
        if name not in pairs
    }
    named = {
        name: [o for o in found if name_stem(o) == name_stem(name)] for name, found in fits.items()
    }
    for name, found in fits.items():
        for rule in (fits, named):
            if len(rule[name]) == 1 and list(rule.values()).count(rule[name]) == 1:
                pairs[name] = rule[name][0]
                break
        else:
            raise ValueError(
                f"input {name!r} was left out, so it is state, but its output is not clear: "
                + (
                    f"the candidates are {found}"
                    if found
                    else f"none of {list(outputs)} has its shape and type"
                )
                + ". Give it in the step, or pass state={output: input}"
            )
    return pairs


def multiple_in(dim: object) -> tuple[int, str] | None:
    """Return (2, "batch") for an axis named "2*batch"."""
    found = re.fullmatch(r"([1-9][0-9]{0,5})\*(.+)", dim) if isinstance(dim, str) else None
    return (int(found[1]), found[2]) if found else None


def _sized(dim: Any, named: Mapping[str, int]) -> Any:
    times, name = multiple_in(dim) or (1, dim)
    return times * named[name] if name in named else named.get(dim, dim)


def zero_states(
    session: ort.InferenceSession,
    names: Collection[str],
    feeds: Mapping[str, Any],
    given: Arrays,
    run: Callable[[Mapping[str, Any]], dict[str, Any]],
    pair: Callable[[Arrays, Mapping[str, Any]], dict[str, str]],
) -> tuple[Arrays, dict[str, str]]:
    """Return the first state and its pairs.

    A free axis takes its size from an input's axis of the same name. Failing that, it takes the
    size that the model accepts and gives back, which is found by trying.
    """
    ports = {
        port.name: port for port in (*session.get_inputs(), *session.get_overridable_initializers())
    }
    sizes: dict[str | None, set[int]] = {}
    for name, value in {**feeds, **given}.items():
        for dim, size in zip(ports[name].shape, np.shape(value), strict=False):
            if not isinstance(dim, int):
                sizes.setdefault(dim, set()).add(size)
    named = {dim: min(found) for dim, found in sizes.items() if dim and len(found) == 1}
    shapes = {
        name: [_sized(dim, named) for dim in ports[name].shape]
        for name in names
        if name not in given
    }
    unsized = [
        name for name, shape in shapes.items() if not all(isinstance(dim, int) for dim in shape)
    ]

    def zeros(size: int) -> Arrays:
        sized = {
            name: [dim if isinstance(dim, int) else size for dim in shape]
            for name, shape in shapes.items()
        }
        return given | {
            name: np.zeros(shape, dtype_of(ports[name])) for name, shape in sized.items()
        }

    if not unsized:
        return zeros(1), pair(zeros(1), run({**feeds, **zeros(1)}))
    has_unit_axis = any(1 in np.shape(value) for value in feeds.values())
    candidates = sorted(set([1] * has_unit_axis).union(*sizes.values()) - {0})
    accepted, failure = [], None
    for size in candidates:
        try:
            state = zeros(size)
            outputs = run({**feeds, **state})
            pairs = pair(state, outputs)
            if all(np.shape(outputs[pairs[name]]) == state[name].shape for name in unsized):
                accepted.append((state, pairs))
        except Exception as error:
            failure = error
        # A batch of one broadcasts, so a model would accept it with any other size too.
        if size == 1 and accepted:
            break
    if len(accepted) != 1:
        raise ValueError(
            f"the size of the state {unsized[0]!r}, of shape {ports[unsized[0]].shape}, "
            "is not clear: "
            f"of the candidates {candidates}, the model keeps {len(accepted)}. "
            "Pass initial={input: array}"
            + (f", or fix this: {failure}" if failure and not accepted else "")
        ) from failure
    return accepted[0]
