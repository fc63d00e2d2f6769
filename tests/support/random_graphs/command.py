"""Checks seeded random graphs against stock ORT, and exits with 1 if any fails."""

import argparse
import os
from collections import Counter, defaultdict

import onnx

from random_graphs.checking import OUTCOMES, check, draw
from random_graphs.families import FAMILIES, family_of
from random_graphs.workers import results_of

ENOUGH_TO_JUDGE = 30  # graphs of a family, of which some must then be compiled


def parse(arguments):
    legend = "\n".join(f"{name:>11}: {meaning}" for name, meaning in OUTCOMES.items())
    parser = argparse.ArgumentParser(
        "python tests/support/random_graphs",
        description=__doc__,
        epilog=f"outcomes:\n{legend}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--count", type=int, default=1, help="how many graphs (default: 1)")
    parser.add_argument("--seed", type=int, default=0, help="of the first graph; the rest count on")
    parser.add_argument("--family", choices=FAMILIES, help="default: all, in turn")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="default: all cores")
    parser.add_argument("--show", action="store_true", help="print each failing model, as drawn")
    parsed = parser.parse_args(arguments)
    if min(parsed.count, parsed.jobs) < 1 or parsed.seed < 0:
        parser.error("--count and --jobs must be positive, and --seed not negative")
    return parsed


def print_table(rows):
    print(f"\n{'':16}" + "".join(f"{outcome:>10}" for outcome in OUTCOMES))
    for name, counts in sorted(rows.items()):
        print(f"{name:16}" + "".join(f"{counts[outcome]:10}" for outcome in OUTCOMES))


def main(arguments=None, check=check):
    parsed = parse(arguments)
    seeds = range(parsed.seed, parsed.seed + parsed.count)
    tasks = [(parsed.family or family_of(seed), seed) for seed in seeds]
    families, transforms, failures = defaultdict(Counter), defaultdict(Counter), 0
    for result in results_of(check, tasks, parsed.jobs):
        labels = [result.transform] * bool(result.transform) + ["saved by ORT"] * result.is_saved
        families[result.family][result.outcome] += 1
        for label in labels:
            transforms[label][result.outcome] += 1
        if result.outcome == "failed":
            failures += 1
            where = f"--family {result.family} --seed {result.seed}"
            print(f"FAILED {where}:", *(f"{x}:" for x in labels), result.detail, flush=True)
            if parsed.show:
                print(onnx.printer.to_text(draw(result.family, result.seed)[0].model))
    print_table(families)
    print_table(transforms)
    untested = [
        name
        for name, counts in families.items()
        if counts.total() >= ENOUGH_TO_JUDGE and not counts["compiled"]
    ]
    for name in untested:
        print(f"FAILED --family {name}: none of its graphs was compiled")
    print(f"\n{failures} of {parsed.count} graphs failed")
    return 1 if failures or untested else 0
