"""Time generated networks against stock ORT, with a line for each, or save one of them."""

import argparse
import sys
from pathlib import Path

import numpy as np
import onnx

import networks
from generated_networks import tables_of
from network_race import Result, race
from networks.network import Network, size_text
from report import micros


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, families = parser.add_argument, list(networks.FAMILIES)
    add("--seed", type=int, default=0, help="the first seed (default 0)")
    add("--count", type=int, default=1, help="the number of networks (default 1)")
    add("--family", nargs="+", choices=families, default=families, help="skip the others' seeds")
    add("--threads", nargs="+", type=int, default=[1])
    add("--effort", type=float, default=1.0, help="multiplies the time at each fixed size")
    add("--save", type=Path, metavar="FOLDER", help="write the first network, and time nothing")
    given = parser.parse_args()
    if given.seed < 0 or given.effort <= 0 or min(given.count, *given.threads) < 1:
        parser.error("--count, --effort and --threads must be positive, and --seed not negative")
    return given


def save(network: Network, folder: Path) -> None:
    """Write the model, and its inputs at the small, the usual and the large size."""
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(network.model, folder / "model.onnx")
    print(f"{network.seed} {network.family}: {network.description}")
    for name, size in zip(("small", "inputs", "large"), network.fixed_sizes, strict=True):
        np.savez(folder / f"{name}.npz", **network.feeds(size))
        print(f"{folder / name}.npz: {size_text(size)}")


def line_of(result: Result, threads: int) -> str:
    start = f"{result.seed} {result.family} [{threads}t] {result.description}"
    if result.fault:
        return f"{start} | FAULT: {result.fault}"
    fixed = [
        f"{size}: {micros(result.fixed[size]['ORT'])} us {ratio:.2f}x"
        for size, ratio in result.fixed_speedups.items()
    ]
    verdict = ["SLOWER"] if result.margin < 1 else []
    return " | ".join([start, *fixed, f"new sizes {result.new_speedup:.2f}x", *verdict])


def main() -> int:
    given = parse_arguments()
    seeds = list(networks.seeds_from(given.seed, given.count, given.family))
    if given.save:
        save(networks.generate(seeds[0]), given.save)
        return 0
    results = {threads: [] for threads in given.threads}
    for network in map(networks.generate, seeds):
        for threads, own in results.items():
            own.append(race(network, threads, given.effort))
            print(line_of(own[-1], threads), flush=True)
    if len(seeds) > 1:
        for threads, own in results.items():
            tables_of(own, threads)
    return int(any(each.fault for own in results.values() for each in own))


if __name__ == "__main__":
    sys.exit(main())
