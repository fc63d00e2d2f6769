"""Fit the prices of the compiler's cost model to pieces of generated networks, and print them."""

import argparse
import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper
from scipy.optimize import nnls

import networks
import runtimes
from from_tests import analyse, as_one_program
from networks.network import Network
from ort_recurrent.compiler import costs
from ort_recurrent.compiler.graph.nodes import Declined
from runtimes import Call, Feeds

MOST_NODES = 40
UNPRICED = {"LSTM", "GRU", "RNN", "Loop", "Scan", "If"}
ROUNDS, SECONDS_A_ROUND = 3, 0.001
ONLY_IN_A_PROGRAM = "regions", "edges"


class Sample(NamedTuple):
    """A piece's work, and its nanoseconds in each place."""

    work: costs.Work
    in_ort: float
    in_a_program: float


def model_of(
    like: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], arrays: Feeds
) -> tuple[onnx.ModelProto, Feeds]:
    """Return some of a model's nodes as a model of fixed sizes, with its inputs."""
    made = [name for node in nodes for name in node.output if name]
    read = dict.fromkeys(name for node in nodes for name in node.input if name)
    constants = [each for each in like.graph.initializer if each.name in read]
    given = {name: arrays[name] for name in read if name in arrays and name not in made}
    feeds = {name: x for name, x in given.items() if x.dtype == np.float32 and x.ndim}
    constants += [numpy_helper.from_array(x, k) for k, x in given.items() if k not in feeds]

    def declared(name: str) -> onnx.ValueInfoProto:
        kind = helper.np_dtype_to_tensor_dtype(arrays[name].dtype)
        return helper.make_tensor_value_info(name, kind, arrays[name].shape)

    outputs = [declared(name) for name in made if name not in read]
    graph = helper.make_graph(nodes, "piece", list(map(declared, feeds)), outputs, constants)
    model = helper.make_model(graph, opset_imports=like.opset_import, ir_version=like.ir_version)
    return model, feeds


def pieces_of(network: Network, count: int) -> Iterator[tuple[onnx.ModelProto, Feeds]]:
    """Yield runs of a network's nodes, from single layers to whole blocks, at one of its sizes."""
    rng, nodes = np.random.default_rng(network.seed), list(network.model.graph.node)
    feeds = network.feeds(network.fixed_sizes[rng.integers(2)])
    names = [name for node in nodes for name in node.output if name]
    values = runtimes.intermediates(network.model, feeds, names)
    arrays = feeds | dict(zip(names, values, strict=True))
    for first in rng.permutation(len(nodes))[:count]:
        run = nodes[first : first + int(MOST_NODES ** rng.random())]
        touched = [arrays.get(name) for node in run for name in (*node.input, *node.output)]
        has_list = any(isinstance(each, list) for each in touched)
        if not has_list and UNPRICED.isdisjoint(node.op_type for node in run):
            yield model_of(network.model, run, arrays)


def nanoseconds(*calls: Call) -> list[float]:
    """Return the least time of each call, in this thread's own time."""
    best = [math.inf] * len(calls)
    for _ in range(ROUNDS):
        for index, call in enumerate(calls):
            call()
            count, start = 0, time.thread_time()
            while (spent := time.thread_time() - start) < SECONDS_A_ROUND:
                call()
                count += 1
            best[index] = min(best[index], 1e9 * spent / max(count, 1))
    return best


def measure(model: onnx.ModelProto, feeds: Feeds) -> Sample | None:
    """Return a piece's sample, or None if it is no program or only works out constants."""
    analysed, facts = analyse(model)
    results = list(analysed.graph.outputs)
    if not feeds or any(facts(value).elements is not None for value in results):
        return None
    try:
        program = as_one_program(model)
    except Declined:
        return None
    nodes = [node for node in analysed.graph if facts(node.outputs[0]).elements is None]
    times = nanoseconds(runtimes.stock(model, feeds, 1), runtimes.enabled(program, feeds, 1))
    return Sample(costs.work_of_region(facts, nodes, results), *times)


def cost_of_a_run() -> float:
    """Return the nanoseconds of `session.run` for a model with no nodes."""
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1])
    graph, opsets = helper.make_graph([], "empty", [x], [x]), [helper.make_opsetid("", 17)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    return nanoseconds(runtimes.stock(model, {"x": np.zeros(1, np.float32)}, 1))[0]


def fit(counts: np.ndarray, times: np.ndarray, overhead: float) -> np.ndarray:
    """Return the prices, none below zero, with the least relative errors."""
    scaled = counts / times[:, None]
    norms = np.maximum(np.linalg.norm(scaled, axis=0), 1e-30)
    prices = nnls(scaled / norms, 1 - overhead / times)[0] / norms
    # Relative errors favour low guesses, and more so for the side whose times scatter more.
    return prices * np.exp(np.log(times / (counts @ prices + overhead)).mean())


def _rounded(price: float) -> str:
    return np.format_float_positional(price, 3, fractional=False, trim="-")


def report(samples: Sequence[Sample], overhead: float) -> None:
    works, in_ort, in_a_program = map(np.array, zip(*samples, strict=True))
    in_both = [name not in ONLY_IN_A_PROGRAM for name in costs.Work._fields]
    places = {"IN_ORT": (works * in_both, in_ort), "IN_A_PROGRAM": (works, in_a_program)}
    predicted = []
    for name, (counts, times) in places.items():
        prices = fit(counts, times, overhead)
        predicted.append(counts @ prices + overhead)
        pairs = zip(costs.Work._fields, prices, strict=True)
        print(f"{name} = Work({', '.join(f'{k}={_rounded(v)}' for k, v in pairs if v)})")
    expected, measured = predicted[0] / predicted[1], in_ort / in_a_program
    median, worst = np.exp(np.percentile(np.abs(np.log(expected / measured)), [50, 90]))
    print(f"{len(samples)} pieces. The predicted speed-up is within a factor of {median:.2f}")
    print(f"of the measured one for half of them, and within {worst:.2f} for nine in ten.")
    choices = {"all": True, "as predicted": expected > 1, "with hindsight": measured > 1}
    for name, is_taken in choices.items():
        gains = np.where(is_taken, measured, 1)
        mean = np.exp(np.log(gains).mean())
        print(f"Taking {name}: {mean:.2f}x, with {(gains < 0.95).sum()} below 0.95x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first seed (default 0)")
    parser.add_argument("--count", type=int, default=300, help="networks (default 300)")
    parser.add_argument("--pieces", type=int, default=12, help="of each network (default 12)")
    given = parser.parse_args()
    samples = [
        sample
        for seed in range(given.seed, given.seed + given.count)
        for piece in pieces_of(networks.generate(seed), given.pieces)
        if (sample := measure(*piece))
    ]
    report(samples, cost_of_a_run())


if __name__ == "__main__":
    main()
