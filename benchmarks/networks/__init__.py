"""Random networks of the kinds and sizes that people deploy round a recurrence.

A seed alone decides the network. The families take the seeds in turn.
"""

import itertools
from collections.abc import Collection, Iterator

from networks import caches, loops, pictures, policies, sequences, vocoders
from networks.builder import Builder
from networks.network import Network, draw_sizes

# A maker fills a builder with one network, and returns a few words on it.
FAMILIES = {
    "pictures": pictures.MAKERS,
    "vocoders": vocoders.MAKERS,
    "sequences": sequences.MAKERS,
    "policies": policies.MAKERS,
    "caches": caches.MAKERS,
    "loops": loops.MAKERS,
}


def family_of(seed: int) -> str:
    return list(FAMILIES)[seed % len(FAMILIES)]


def seeds_from(first: int, count: int, families: Collection[str]) -> Iterator[int]:
    """Yield the first ``count`` seeds of these families."""
    wanted = (seed for seed in itertools.count(first) if family_of(seed) in families)
    return itertools.islice(wanted, count if families else 0)


def generate(seed: int) -> Network:
    """Return a seed's network. One that is too slow at most sizes is drawn again."""
    family = family_of(seed)
    make = Builder(seed).pick(*FAMILIES[family])
    for attempt in itertools.count(1):
        g = Builder([seed, attempt])
        description = f"{make(g)}, opset {g.opset}"
        if sizes := draw_sizes(g, g.free_sizes, g.work):
            return Network(seed, family, description, g.model(), g.inputs, *sizes)
