"""Attention to a cache of inputs projects its few queries, and not the cache."""

import itertools
import re

import pytest

from graphs import Graph
from helpers import assert_close, stock
from internals import as_one_program
from many_sizes import check_like_exact_plans
from ort_recurrent.cli.measuring.plans import trace_plans

HEADS, SIZE = 3, 16
WIDTH = HEADS * SIZE


def attention(inputs=WIDTH, has_bias=True, is_time_first=False):
    """Return a model, and a function from the batch, queries and entries to its feeds."""
    g = Graph()

    def draw(batch, queries, entries):
        rows = (entries, batch) if is_time_first else (batch, entries)
        return {"q": g.random(batch, HEADS, queries, SIZE), "cache": g.random(*rows, inputs)}

    q = g.input("q", draw(1, 1, 1)["q"], [None, HEADS, None, SIZE])
    cache = g.input("cache", draw(1, 1, 1)["cache"])

    def projected(*order):
        y = g.MatMul(cache, g.weights(inputs, WIDTH))
        y = g.Reshape(g.Add(y, g.weights(WIDTH)) if has_bias else y, [0, 0, HEADS, SIZE])
        return g.Transpose(y, perm=[1 - a if is_time_first and a < 2 else a for a in order])

    # Unlike a softmax, this leaves the biases a part in the result.
    weights = g.Sigmoid(g.MatMul(q, projected(0, 2, 3, 1)))
    return g.model(g.MatMul(weights, projected(0, 2, 1, 3))), draw


def projections_of_the_cache(model, feeds):
    (plan,) = trace_plans(as_one_program(model), feeds)
    return len(re.findall(r"\bLinear\b", plan.text))


FORMS = [{}, {"inputs": 37}, {"has_bias": False}, {"is_time_first": True}]


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize(("queries", "projections"), [(1, 0), (3, 0), (60, 2)])
def test_the_cache_is_projected_only_for_many_queries(form, queries, projections):
    model, draw = attention(**form)
    assert projections_of_the_cache(model, draw(2, queries, 70)) == projections


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_it_equals_stock_at_every_size(form, threads):
    model, draw = attention(**form)
    feed_sets = [draw(*sizes) for sizes in itertools.product((2, 1), (3, 1, 5, 20), (70, 33, 1, 5))]
    outcomes = check_like_exact_plans(as_one_program(model), feed_sets, threads)
    session = stock(model)
    for feeds, outcome in zip(feed_sets, outcomes, strict=True):
        assert_close(outcome, session.run(None, feeds), 1e-4)
