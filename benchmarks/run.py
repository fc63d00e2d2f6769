"""Run the benchmarks, and write their figures into the README and the docs."""

import argparse
import importlib
import sys
import time
from pathlib import Path

import platformdirs

import report
from ort_recurrent.base.interrupts import reraise_interrupt
from settings import ROOT, CannotRun, Settings

# Each is a module here, with a function `run(settings)` that returns its figures.
BENCHMARKS = [
    "models",
    "cliffs",
    "step",
    "many",
    "streamed",
    "layers",
    "loops",
    "decoders",
    "never_slower",
    "generated_networks",
    "found",
    "encoders",
    "attention",
    "small_weights",
    "weight_types",
    "agreement",
    "grid",
    "growth",
    "sessions",
    "starting",
    "libraries",
    "hosts",
    "rewriting",
]
THREADS = [1, 2]


def parse_arguments() -> tuple[list[str], Settings]:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}; by default all")
    add("--data", type=Path, default=ROOT.parent / "shared", help="holds the models and cases")
    add("--cache", type=Path, default=platformdirs.user_cache_path("ort-recurrent-benchmarks"))
    add("--only", nargs="+", default=[], metavar="TEXT", help="rows whose names hold any of these")
    add("--threads", nargs="+", type=int, default=THREADS)
    add("--no-peers", action="store_true", help="compare with stock ORT alone")
    add("--effort", type=float, default=1.0, help="multiplies the time for each measurement")
    add("--print", action="store_true", help="leave the docs alone, as any narrowed run does")
    add("--into", type=Path, help="write into this copy of the docs, even from a narrowed run")
    given = parser.parse_args()
    if unknown := [name for name in given.names if name not in BENCHMARKS]:
        parser.error(f"{unknown[0]} is not one of {', '.join(BENCHMARKS)}")
    if given.effort <= 0 or min(given.threads) < 1:
        parser.error("--effort and --threads must be positive")
    is_narrowed = given.only or given.no_peers or given.threads != THREADS or given.effort < 1
    return given.names or BENCHMARKS, Settings(
        data=given.data,
        cache=given.cache,
        pages=given.into or (None if is_narrowed or given.print else ROOT),
        only=tuple(given.only),
        threads=tuple(given.threads),
        peers=not given.no_peers,
        effort=given.effort,
    )


def main() -> int:
    names, settings = parse_arguments()
    failures = []
    for name in names:
        print(f"\n## {name}", flush=True)
        start = time.perf_counter()
        try:
            figures = importlib.import_module(name).run(settings)
        except report.WrongAnswers as error:
            failures.append(f"{name}: {error}")
            figures = error.figures
        except (CannotRun, AssertionError) as error:
            reraise_interrupt(error)
            failures.append(f"{name} has no figures: {error}")
            print(failures[-1])
            continue
        if settings.pages:
            report.write(figures, settings.pages)
        outcome = "written into the docs" if settings.pages else "not written"
        print(f"\n({name}: {time.perf_counter() - start:.0f} s, {outcome})")
    for failure in failures:
        print(failure, file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
