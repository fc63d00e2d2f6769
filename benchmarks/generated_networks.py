"""A thousand generated networks against stock ORT, at fixed sizes and at new ones."""

from collections.abc import Sequence
from statistics import geometric_mean

import networks
from network_race import LEAST_AT_A_FIXED_SIZE, LEAST_AT_NEW_SIZES, Result, race
from report import Figures, Table, WrongAnswers, headline, on_threads, section
from settings import Settings

COUNT = 1000
FIRST_SEED = 1_000_000  # far from the seeds that `fuzz.py` starts at, to which the code is tuned
WORST_SHOWN = 5


def _speedups(results: Sequence[Result]) -> tuple[list[float], list[float]]:
    """Return the speed-ups at fixed sizes, and those at new sizes."""
    fixed = [ratio for each in results for ratio in each.fixed_speedups.values()]
    return fixed, [each.new_speedup for each in results]


def _family_row(results: Sequence[Result]) -> list[object]:
    figures = [figure(ratios) for ratios in _speedups(results) for figure in (geometric_mean, min)]
    return [len(results), *(f"{figure:.2f}" for figure in figures)]


def tables_of(results: Sequence[Result], threads: int) -> list[Table]:
    """Return the figures for each family, and the worst networks."""
    timed = [each for each in results if not each.fault]
    columns = "networks", "fixed size, mean", "least", "new sizes, mean", "least"
    families = Table(f"The speed-up over stock ORT {on_threads(threads)}", "family", *columns)
    for family in [*networks.FAMILIES, "all"]:
        if own := [each for each in timed if family in (each.family, "all")]:
            families.add(family, *_family_row(own))
    families.note(
        f"Below {LEAST_AT_A_FIXED_SIZE} at a fixed size, or {LEAST_AT_NEW_SIZES} at new sizes: "
        f"{sum(each.margin < 1 for each in timed)} of {len(timed)}."
    )
    worst = Table("The worst", "network", "seed", "worst fixed size", "speed-up", "at new sizes")
    for each in results:
        if each.fault:
            worst.add(each.description, each.seed, each.fault, "", "")
    for each in sorted(timed, key=lambda each: each.margin)[:WORST_SHOWN]:
        size, ratio = min(each.fixed_speedups.items(), key=lambda item: item[1])
        worst.add(each.description, each.seed, size, f"{ratio:.2f}", f"{each.new_speedup:.2f}")
    return [families, worst]


def run(settings: Settings) -> Figures:
    families = list(filter(settings.wants, networks.FAMILIES))
    count = max(len(families), round(COUNT * min(1, settings.effort)))
    results = {threads: [] for threads in settings.threads}
    for seed in networks.seeds_from(FIRST_SEED, count, families):
        network = networks.generate(seed)
        for threads, own in results.items():
            own.append(race(network, threads, settings.effort))
    tables = [table for threads, own in results.items() for table in tables_of(own, threads)]
    figures = {"generated_networks": section("generated_networks", tables)}
    if timed := [each for each in results.get(1, ()) if not each.fault]:
        figures["headline-networks"] = headline(*_speedups(timed))
    if wrong := sorted({each.seed for own in results.values() for each in own if each.fault}):
        raise WrongAnswers(f"our answers are not stock's for the seeds {wrong}", figures)
    return figures
