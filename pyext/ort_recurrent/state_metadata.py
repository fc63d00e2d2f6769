"""The entry in a model's metadata that tells `Stream` which outputs feed which inputs."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

KEY = "ort_recurrent.state"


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
