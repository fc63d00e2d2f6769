"""Time the graph pass on models of growing size."""

import time

import onnx

import ort_recurrent
from from_tests import GROWING_MODELS
from report import Figures, Table, section
from settings import Settings


def count_nodes(graph: onnx.GraphProto) -> int:
    bodies = [each.g for node in graph.node for each in node.attribute if each.HasField("g")]
    return len(graph.node) + sum(map(count_nodes, bodies))


def run(settings: Settings) -> Figures:
    table = Table("The time of `rewrite`", "model", "nodes", "seconds", "ms a node")
    for make in GROWING_MODELS:
        name = make.__name__.replace("_", " ")
        if not settings.wants(name):
            continue
        ort_recurrent.rewrite(make(4))  # loads the modules
        for count in (50, 200):
            model, start = make(count), time.perf_counter()
            ort_recurrent.rewrite(model)
            seconds, nodes = time.perf_counter() - start, count_nodes(model.graph)
            table.add(name, nodes, f"{seconds:.2f}", f"{1000 * seconds / nodes:.2f}")
    return {"rewriting": section("rewriting", [table])}
