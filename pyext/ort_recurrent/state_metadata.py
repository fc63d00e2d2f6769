"""How a model says which outputs feed which inputs: in its metadata, or by their names."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass

KEY = "ort_recurrent.state"


# Words that say which end of a state a tensor is, not which state.
_ENDS = {
    *("in", "input", "init", "initial", "old", "past", "prev", "previous", "start"),
    *("out", "output", "final", "last", "new", "next", "present", "updated", "n"),
}


def name_stem(name: str) -> list[str]:
    """Return ["h", "1"] for each of "h1_in", "newH1", "h01" and "hn1"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub(r":\d+$", "", name)).lower()
    spaced = re.sub(r"(?<![a-z])([hc])[0n](?![a-z])", r"\1 ", spaced)
    return [word for word in re.findall(r"[a-z]+|\d+", spaced) if word not in _ENDS]


@dataclass(frozen=True)
class StatePair:
    output: str
    batch_axis: int | None = None


def write_pairs(pairs: Mapping[str, StatePair]) -> str:
    return json.dumps({name: asdict(pair) for name, pair in pairs.items()})


def read_pairs(metadata: Mapping[str, str]) -> dict[str, StatePair]:
    """Return the recorded pairs by input name."""
    try:
        pairs = {
            name: StatePair(**entry) for name, entry in json.loads(metadata.get(KEY, "{}")).items()
        }
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"the model's metadata entry {KEY} is damaged: {error}") from None
    if not all(
        isinstance(p.output, str) and isinstance(p.batch_axis, int | None) for p in pairs.values()
    ):
        raise ValueError(f"the model's metadata entry {KEY} is damaged")
    return pairs
