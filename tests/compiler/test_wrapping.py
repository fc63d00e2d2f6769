"""Integers wrap as they do in stock ORT, though the pass reasons with symbols that do not."""

import numpy as np
import pytest

from graphs import Graph, check_rewrite
from helpers import assert_identical, enabled, rewritten, stock
from internals import as_one_program

TYPES = [np.int32, np.int64]


def check(model, *feed_sets):
    ours, theirs = rewritten(model), stock(model)
    for feeds in feed_sets:
        assert_identical(ours.run(None, feeds), theirs.run(None, feeds))
    assert {"TensorIterator", "TypedTensorIterator"} & set(check_rewrite(model))


def near_the_top(dtype, below):
    return np.array(np.iinfo(dtype).max - below, dtype)


QUESTIONS = {
    "less": lambda g, n, step: g.Less(g.Add(n, step), n),
    "widened": lambda g, n, step: g.Sub(g.Cast(g.Add(n, step), to=7), g.Cast(n, to=7)),
    "narrowed": lambda g, n, step: g.Equal(g.Cast(g.Cast(n, to=6), to=7), g.Cast(n, to=7)),
    "divided": lambda g, n, step: g.Equal(g.Div(g.Mul(n, step), step), n),
    "as floats": lambda g, n, step: g.Less(g.Cast(g.Add(n, step), to=1), g.Cast(n, to=1)),
}


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("step", [2, 700_000_000])
@pytest.mark.parametrize("question", QUESTIONS)
def test_a_state_that_overflows(dtype, step, question):
    g = Graph()
    x, n = g.input("x", g.random(1, 4)), g.input("n_in", near_the_top(dtype, 1)[None])
    step = np.array(step, dtype)
    answer = g.Cast(QUESTIONS[question](g, n, step), to=1)
    model = g.model(g.Neg(g.Mul(x, answer)), g.Add(n, step))
    ours, theirs = enabled(as_one_program(model)), stock(model)
    for feeds in (g.feeds, g.feeds | {"n_in": np.array([5], dtype)}):
        assert_identical(ours.run(None, feeds), theirs.run(None, feeds))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("step", [1, 3, 700_000_000])
@pytest.mark.parametrize("is_given", [False, True])
def test_a_counter_that_overflows(dtype, step, is_given):
    g = Graph()
    xs, first = g.input("xs", g.random(9, 4)), near_the_top(dtype, 4)[None]

    def body(b, i, n):
        following = b.Add(n, np.array(step, dtype))
        scaled = b.Mul(b.Gather(xs, i), b.Cast(following, to=1))
        return True, following, scaled, b.Cast(n, to=7), b.Less(following, n)

    start = g.input("first", first) if is_given else first
    check(g.model(*g.loop(body, g.length(xs), [start], 3, types=[dtype])), g.feeds)


@pytest.mark.parametrize(
    ("dtype", "factor"), [(np.int32, 1), (np.int32, 60_000), (np.int64, 6364136223846793005)]
)
def test_a_power_of_the_step_number(dtype, factor):
    g = Graph()
    xs = g.input("xs", g.random(1500, 1))

    def body(b, i):
        n = b.Cast(i, to=6 if dtype == np.int32 else 7)
        power = b.Mul(b.Mul(b.Mul(n, np.array(factor, dtype)), n), n)
        is_minus_one = b.Equal(b.Sub(b.Cast(power, to=7), 1), -1)
        return (
            True,
            b.Cast(power, to=7),
            b.Less(power, np.array(0, dtype)),
            is_minus_one,
            b.Gather(xs, i),
        )

    check(g.model(*g.loop(body, g.length(xs), [], 4)), g.feeds)


def test_a_power_of_a_size():
    g = Graph()
    xs = g.input("xs", g.random(1500, 1))

    def body(b, x):
        n = b.Cast(b.length(xs), to=6)
        cube = b.Mul(b.Mul(n, n), n)
        return [b.Mul(x, b.Cast(cube, to=1)), b.Mul(x, b.Cast(b.Cast(cube, to=7), to=1))]

    check(g.model(*g.scan(body, [], [xs], 2)), g.feeds)
