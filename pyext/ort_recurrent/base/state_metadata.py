"""How a model says which outputs feed which inputs: in its metadata, or by their names."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

from ort_recurrent.base.interrupts import reraise_interrupt

KEY = "ort_recurrent.state"


# Words that say which end of a state a tensor is, not which state.
_EARLIER = {"init", "initial", "old", "past", "prev", "previous", "start"}
_LATER = {"final", "last", "new", "next", "present", "updated", "n"}
_ENDS = {"in", "input", "out", "output", *_EARLIER, *_LATER}


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub(r":\d+$", "", name)).lower()
    spaced = re.sub(r"(?<![a-z])([hc])[0n](?![a-z])", r"\1 ", spaced)
    return re.findall(r"[a-z]+|\d+", spaced)


def name_stem(name: str) -> list[str]:
    """Return ["h", "1"] for each of "h1_in", "newH1", "h01" and "hn1"."""
    return [word for word in _words(name) if word not in _ENDS]


def names_match(state: str, output: str) -> bool:
    """Return whether the names say that the output is the input's next value."""
    stem = name_stem(state)
    if stem != name_stem(output):
        return False
    # "past.0" is followed by "present.0", but "input_0" and "output_0" are only numbered alike.
    return any(word.isalpha() for word in stem) or not _EARLIER.isdisjoint(_words(state))


@dataclass(frozen=True)
class StatePair:
    output: str
    batch_axis: int | None = None
    # The model runs a step at a time, but another output may be the next value. Never recorded.
    is_doubtful: bool = False


def write_pairs(pairs: Mapping[str, StatePair]) -> str:
    entries = {}
    for name, pair in pairs.items():
        if not pair.is_doubtful:
            entries[name] = {"output": pair.output, "batch_axis": pair.batch_axis}
    return json.dumps(entries)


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
