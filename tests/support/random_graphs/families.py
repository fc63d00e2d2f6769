"""The generators by name. Each takes `Dice` and returns a `Case`."""

from random_graphs import (
    bodies,
    branches,
    cancelling,
    control,
    exact,
    float16,
    frames,
    guarded,
    integers,
    layers,
    nonfinite,
    pictures,
    positions,
    ranks,
    sequences,
    short,
    spectra,
)

# A family's share of the graphs. Those whose graphs take long to check have less.
SHARES = {
    bodies: 2,
    branches: 2,
    cancelling: 3,
    control: 1,
    exact: 6,
    float16: 3,
    frames: 1,
    guarded: 5,
    integers: 5,
    layers: 2,
    nonfinite: 3,
    pictures: 2,
    positions: 1,
    ranks: 2,
    sequences: 5,
    short: 3,
    spectra: 2,
}
FAMILIES = {module.__name__.rpartition(".")[2]: module.draw for module in SHARES}
_TURNS = [name for name, share in zip(FAMILIES, SHARES.values(), strict=True) for _ in range(share)]


def family_of(seed):
    return _TURNS[seed % len(_TURNS)]
