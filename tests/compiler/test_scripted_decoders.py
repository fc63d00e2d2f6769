"""What TorchScript makes of a decoder that keeps only some of its symbols."""

import numpy as np
import pytest

import ort_recurrent
from graphs import Graph, branch, check_rewrite

WORDS = ([0, 3, 3, 0, 7, 1], [0, 0], [5], [])


def collector(first, keeps, also=lambda b, kept: []):
    """Return a model that joins on each word for which ``keeps`` holds, and feeds for it."""

    def step(b, i, kept):
        word = b.Unsqueeze(b.Gather(words, i), [0])
        (longer,) = branch(
            b, keeps(b, i, word), lambda t: [t.Concat(kept, word, axis=0)], lambda e: [kept]
        )
        return [True, longer, *also(b, longer)]

    g = Graph()
    words = g.input("words", np.array(WORDS[0]), [None])
    start = g.input("start", np.array(first, np.int64), [None])
    stacked = len(also(Graph(), "kept"))
    model = g.model(*g.loop(step, g.length(words), [start], stacked, types=[np.int64]))
    return model, [g.feeds | {"words": np.array(each, np.int64)} for each in WORDS]


def is_no_blank(b, i, word):
    return b.Greater(word, 0)


@pytest.mark.parametrize("first", [[], [9, 8]])
def test_a_tensor_that_some_steps_lengthen(first):
    model, feeds = collector(first, is_no_blank)
    assert "Loop" not in check_rewrite(model, *feeds)


def test_a_growing_tensor_that_the_loop_reads_stays():
    model, feeds = collector([1], is_no_blank, lambda b, kept: [b.ReduceSum(kept)])
    assert "Loop" in check_rewrite(model, *feeds[:3])


def test_a_growing_tensor_in_a_loop_that_stays_for_another_reason():
    def keeps(b, i, word):
        return b.Greater(b.Tan(b.Cast(word, to=1)), 0.0)

    model, feeds = collector([], keeps)
    g = Graph()
    g.GRU(g.input("x", g.random(3, 1, 2)), g.weights(1, 6, 2), g.weights(1, 6, 2), hidden_size=2)
    other = g.model(g.nodes[0].output[0]).graph
    for field in ("node", "input", "output", "initializer"):
        getattr(model.graph, field).extend(getattr(other, field))
    ops = check_rewrite(model, *(each | g.feeds for each in feeds))
    assert {"Loop", "GRUSequence"} <= set(ops)


def test_a_condition_whose_sides_differ_in_shape():
    def keeps(b, i, word):
        (both,) = branch(b, b.Greater(i, 1), lambda t: [t.Greater(word, 0)], lambda e: [False])
        return b.Cast(both, to=9)

    model, feeds = collector([], keeps)
    assert "Loop" not in check_rewrite(model, *feeds)


def test_a_choice_of_shape_that_is_returned_stays():
    g = Graph()
    results = branch(g, g.input("c", [True], [1]), lambda t: [[True]], lambda e: [False])
    y = g.GRU(
        g.input("x", g.random(3, 1, 2)), g.weights(1, 6, 2), g.weights(1, 6, 2), hidden_size=2
    )
    model = g.model(*results, y)
    check_rewrite(model, g.feeds, g.feeds | {"c": np.array([False])})
    assert ort_recurrent.rewrite(model) != model
