"""Small loops, and checks of what the graph pass makes of them."""

import numpy as np

import ort_recurrent
from graphs import Graph, check_rewrite


def smooth(g, h, x):
    return g.Add(g.Mul(h, 0.5), g.Sin(x))


def start(steps=6):
    g = Graph()
    return g, g.input("x", g.random(steps, 2, 3)), g.input("h", g.random(2, 3))


def lifted(model, *feed_sets):
    ops = check_rewrite(model, *feed_sets)
    assert not {"Loop", "Scan"} & set(ops), ort_recurrent.explain(model)
    return ops


def declined(model, feeds, reason):
    assert "Loop" in check_rewrite(model, feeds)
    (decision,) = (each for each in ort_recurrent.explain(model) if each.op == "Loop")
    assert (decision.node, decision.becomes) == ("loop", None)
    assert reason in decision.reason


FLOAT, INT, BOOL = np.float32, np.int64, np.bool_


FOREVER = 2**63 - 1
