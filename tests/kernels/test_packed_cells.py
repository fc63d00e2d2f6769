"""Tiny cells share vectors, and give the bits that each gives alone."""

import numpy as np
import pytest

import oracle
from graphs import Graph, ops_in
from helpers import assert_close, assert_identical, enabled, random_tensors, standard_model, stock
from ort_recurrent import rewrite

CELLS = [("LSTM", {}), ("GRU", {"linear_before_reset": 1}), ("RNN", {})]
DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}


@pytest.mark.parametrize("hidden", [1, 3, 4, 5, 8])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(("op", "attributes"), CELLS)
def test_rows_together_equal_each_alone(op, attributes, direction, hidden):
    rng = np.random.default_rng([hidden, len(op), len(direction)])
    attributes = attributes | {"hidden_size": hidden, "direction": direction}
    for steps, rows, inputs in (1, 7, 1), (2, 29, 9), (1, 64, 32), (13, 3, 6):
        optional = [name for name in ("B", "initial_h", "initial_c") if rng.random() < 0.7]
        sizes = steps, rows, inputs, hidden, DIRECTIONS[direction]
        tensors = random_tensors(rng, op, *sizes, optional)
        model, feeds = standard_model(op, tensors, **attributes)
        session = enabled(model)
        together = session.run(None, feeds)
        assert_close(together, oracle.run(op, tensors, attributes))
        for row in 0, rows - 1:  # with so few steps, one row is not worth packing
            alone = session.run(None, {name: value[:, [row]] for name, value in feeds.items()})
            assert_identical([value[..., [row], :] for value in together], alone)


@pytest.mark.parametrize("hidden", [2, 4, 7])
@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
@pytest.mark.parametrize("rows", [1, 5])
def test_two_layers_side_by_side_keep_a_nan_to_themselves(rows, direction, hidden):
    g, directions = Graph(), DIRECTIONS[direction]
    results = []
    for name in "ab":
        x = g.input(name, g.random(9, rows, 5), [9, rows, 5])
        h = g.input(f"h_{name}", g.random(directions, rows, hidden), [directions, rows, hidden])
        weights = [g.weights(directions, hidden, size) for size in (5, hidden)]
        results += g.RNN(x, *weights, "", "", h, hidden_size=hidden, direction=direction, outputs=2)
    g.feeds["b"][4, 0, 2] = np.nan
    model = g.model(*results)
    assert ops_in(rewrite(model)) == ["TensorIterator"]
    actual = enabled(rewrite(model)).run(None, g.feeds)
    assert_identical(actual, enabled(model).run(None, g.feeds))
    assert_close(actual[:2], stock(model).run(None, g.feeds)[:2])
    assert np.isnan(actual[2]).any()
