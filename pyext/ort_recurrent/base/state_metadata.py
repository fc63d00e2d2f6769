"""State pairs, and the metadata entry in which a model records them.

Inside the package, pairs are always keyed by the input. Users write them the other way round.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass

from ort_recurrent.base.interrupts import reraise_interrupt

KEY = "ort_recurrent.state"


@dataclass(frozen=True)
class StatePair:
    """The output that feeds a state input, and the state's batch axis if that is known."""

    output: str
    batch_axis: int | None = None


def output_names(pairs: Mapping[str, StatePair]) -> dict[str, str]:
    """Return the name of each state's output."""
    return {name: pair.output for name, pair in pairs.items()}


def from_user(
    state: Mapping[str, str], inputs: Collection[str], outputs: Collection[str], option: str
) -> dict[str, str]:
    """Check the ``{output: input}`` that a user gave as ``option``, and key it by the input."""
    pairs = {}
    for output, name in state.items():
        if name not in inputs or output not in outputs:
            raise ValueError(
                f"{option} pairs output {output!r} with input {name!r}, but the model's outputs "
                f"are {list(outputs)} and its inputs {list(inputs)}"
            )
        if name in pairs:
            raise ValueError(f"{option} feeds one input from two outputs")
        pairs[name] = output
    return pairs


def for_user(pairs: Mapping[str, str]) -> dict[str, str]:
    """Return the pairs as ``{output: input}``."""
    return {output: name for name, output in pairs.items()}


def write_pairs(pairs: Mapping[str, StatePair]) -> str:
    """Return the text of the metadata entry that records these pairs."""
    return json.dumps({name: asdict(pair) for name, pair in pairs.items()})


def read_pairs(metadata: Mapping[str, str]) -> dict[str, StatePair]:
    """Return the recorded pairs by input name."""
    try:
        pairs = {
            name: StatePair(**entry) for name, entry in json.loads(metadata.get(KEY, "{}")).items()
        }
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        reraise_interrupt(error)
        raise ValueError(f"the model's metadata entry {KEY} is damaged: {error}") from None
    if not all(
        isinstance(p.output, str) and isinstance(p.batch_axis, int | None) for p in pairs.values()
    ):
        raise ValueError(f"the model's metadata entry {KEY} is damaged")
    return pairs
