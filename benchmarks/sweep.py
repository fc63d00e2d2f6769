"""Look for cliffs between the listed shapes, and check how time and memory grow."""

import argparse
import ctypes
import dataclasses
import itertools
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnxruntime as ort

import ort_recurrent
import runtimes
from ort_recurrent.timing import time_in_turns
from runtimes import print_header, print_row, summary
from shapes import Shape, workloads

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from helpers import resident_bytes

HIDDEN = (1, 4, 8, 17, 33, 56, 100, 134, 200, 257, 400, 520)
STEPS_AND_BATCH = ((1, 1), (1, 7), (1, 64), (4, 2), (25, 1), (25, 3), (25, 13), (10, 100), (300, 1))


def speedup(
    shape: Shape,
    threads: int,
    seconds: float,
    feeds: dict[str, np.ndarray] | None = None,
    **how: bool,
) -> float:
    model, feeds = shape.model(**how), shape.feeds | (feeds or {})
    calls = {
        "ORT": runtimes.stock(model, feeds, threads),
        "ours": runtimes.enabled(model, feeds, threads),
    }
    times = runtimes.race(calls, threads, seconds, rounds=3)
    return times["ORT"] / times["ours"]


def grid(threads: int, seconds: float) -> None:
    print(f"\nLeast speed-up of LSTM, GRU and RNN, with I = H, on {threads} thread(s)\n")
    print_header("H", *(f"T={steps} N={batch}" for steps, batch in STEPS_AND_BATCH))
    ratios = []
    for hidden in HIDDEN:
        row = [
            [
                speedup(Shape(op, steps, batch, hidden, hidden), threads, seconds)
                for op in ("LSTM", "GRU", "RNN")
            ]
            for steps, batch in STEPS_AND_BATCH
        ]
        ratios += itertools.chain(*row)
        print_row(hidden, *(f"{min(cell):.2f}" for cell in row))
    print("\nAll:", summary(ratios))


def special_cases(threads: int, seconds: float) -> Iterator[tuple[str, float]]:
    for steps, batch in ((1, 1), (1, 4), (3, 2), (8, 1), (100, 1), (20, 16)):
        for shape in (Shape("LSTM", steps, batch, 256, 256), Shape("GRU", steps, batch, 40, 40)):
            yield (
                f"{shape}, run-time weights",
                speedup(shape, threads, seconds, shape.weights, constant_weights=False),
            )
    shape = Shape("LSTM", 100, 16, 128, 128, 2)
    lengths = {"lengths": np.array([100, *[10] * 15], np.int32)}
    yield f"{shape}, one long row", speedup(shape, threads, seconds, lengths, lengths=True)
    for shape in (
        Shape("LSTM", 200, 1, 1024, 64),
        Shape("GRU", 200, 2, 2048, 16),
        Shape("LSTM", 200, 1, 8, 256),
    ):
        yield str(shape), speedup(shape, threads, seconds)


def scratch_bytes(shape: Shape) -> int:
    """Return how much a first call adds to the process, when its outputs are only the states."""
    model = shape.model()
    model.graph.node[0].output[0] = ""
    del model.graph.output[0]
    call = runtimes.enabled(model, shape.feeds, 1)
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse what loading left behind
    before = resident_bytes()
    call()
    return resident_bytes() - before


def weight_bytes(shape: Shape, make: Callable[..., runtimes.Call]) -> int:
    """Return how much each further session adds to the process."""
    model = shape.model()
    calls = [make(model, shape.feeds, 1) for _ in range(3)]
    before = resident_bytes()
    calls += [make(model, shape.feeds, 1) for _ in range(8)]
    return (resident_bytes() - before) // 8


def growth(seconds: float) -> None:
    print("\nTime and scratch memory at ten times the length or the batch\n")
    print_header(
        "shape", "10 T: time", "10 N: time", "subnormal: time", "scratch KiB", "10 T: scratch KiB"
    )
    for shape in (Shape("LSTM", 1000, 2, 64, 64), Shape("GRU", 300, 8, 256, 256, 2)):
        longer = dataclasses.replace(shape, steps=10 * shape.steps)
        subnormal = dataclasses.replace(shape)
        for array in subnormal.weights.values():
            array *= 1e-38
        cases = shape, longer, dataclasses.replace(shape, batch=10 * shape.batch), subnormal
        calls = {
            str(i): runtimes.enabled(case.model(), case.feeds, 1) for i, case in enumerate(cases)
        }
        base, *times = (t.median for t in time_in_turns(calls, seconds=seconds, rounds=5).values())
        scratch = [in_new_process(scratch_bytes, case) // 1024 for case in (shape, longer)]
        print_row(shape, *(f"{time / base:.2f}" for time in times), *scratch)


def in_new_process(function: Callable[..., int], *arguments: object) -> int:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def sessions(seconds: float) -> None:
    print("\nCreating a session, and the memory that it holds\n")
    print_header("shape", "time / ORT's", "weights MiB", "ORT MiB", "ours MiB")
    for shape in workloads():
        data = shape.model().SerializeToString()
        calls = {
            "ORT": lambda data=data: ort.InferenceSession(data, runtimes.options(1)),
            "ours": lambda data=data: ort.InferenceSession(
                data, ort_recurrent.enable(runtimes.options(1))
            ),
        }
        times = time_in_turns(calls, seconds=seconds, rounds=5)
        sizes = [
            len(data),
            *(
                in_new_process(weight_bytes, shape, make)
                for make in (runtimes.stock, runtimes.enabled)
            ),
        ]
        print_row(
            shape,
            f"{times['ours'].median / times['ORT'].median:.2f}",
            *(f"{size / 2**20:.1f}" for size in sizes),
        )


def main() -> None:
    parts = ["grid", "special", "growth", "sessions"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=0.03, help="for each runtime and shape")
    arguments = parser.parse_args()
    for threads in arguments.threads:
        if "grid" in arguments.parts:
            grid(threads, arguments.seconds)
        if "special" in arguments.parts:
            print(f"\nOther cases on {threads} thread(s)\n")
            print_header("case", "speed-up")
            for name, ratio in special_cases(threads, arguments.seconds):
                print_row(name, f"{ratio:.2f}")
    if "growth" in arguments.parts:
        growth(arguments.seconds)
    if "sessions" in arguments.parts:
        sessions(arguments.seconds)


if __name__ == "__main__":
    main()
