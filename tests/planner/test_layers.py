"""Layers get the layouts and the kernels that suit them, and those are right at the edges."""

import re

import ml_dtypes
import numpy as np
import pytest

from graphs import Graph
from helpers import assert_close, assert_identical, enabled, stock
from internals import as_one_program
from ort_recurrent.cli.measuring.plans import trace_plans
from programs import floats, iterator_model, program, run_iterator


def checked_plan(g, *results):
    """Return the text of a graph's plan as one program, once that has agreed with stock."""
    model = g.model(*results)
    ours = as_one_program(model)
    assert_close(enabled(ours).run(None, g.feeds), stock(model).run(None, g.feeds), 1e-4)
    return trace_plans(ours, g.feeds)[0].text


@pytest.mark.parametrize(("channels", "lanes"), [(2, 131), (48, 48)])
def test_a_wide_image_has_its_channels_last_only_if_they_are_many(channels, lanes):
    g = Graph()
    y = g.input("x", g.random(1, channels, 5, 131))
    for _ in range(3):
        weights = g.random(channels, channels, 3, 3, scale=0.05)
        y = g.Tanh(g.Conv(y, weights, pads=[1] * 4))
    text = checked_plan(g, y)
    columns = re.findall(r"\| (\d+):1\] = (?:product|convolution)\(", text)
    assert set(columns) == {str(lanes)}


def attention(queries):
    g = Graph()
    x, past = g.input("x", g.random(queries, 32)), g.input("past", g.random(21, 32))
    cache = g.Concat(past, g.Tanh(x), axis=0)
    weights = g.Softmax(g.MatMul(x, g.Transpose(cache, perm=[1, 0])))
    return checked_plan(g, g.MatMul(weights, cache), cache)


def test_one_query_is_multiplied_along_the_depth():
    assert [" = dots(" in attention(queries) for queries in (1, 9)] == [True, False]


def test_a_cache_that_is_attended_to_and_returned_is_joined_once():
    assert attention(1).count("= copy(port1[") == 1


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("columns", [1, 3, 16, 37, 70001])
def test_softmax_of_masked_and_of_broken_rows(op, columns):
    x = floats(19, columns) * 5
    x[1, 1::2] = x[2] = -np.inf
    x[3, 0] = x[4, -1] = np.nan
    x[5, -1] = np.inf
    x[6] += 1e4
    x[7, 1:] = -3e38
    (y,) = run_iterator([x], 1, last_outputs=[0, 1], **program((op, [0], [1])))
    with np.errstate(invalid="ignore"):
        lowered = x.astype(np.float64) - x.max(1, keepdims=True)
        logarithm = lowered - np.log(np.exp(lowered).sum(1, keepdims=True))
    expected, floor = (np.exp(logarithm), 1e-37) if op == "Softmax" else (logarithm, 1e-6)
    np.testing.assert_allclose(y, expected, rtol=1e-5, atol=floor)


@pytest.mark.parametrize("shape", [(3, 0), (0, 3)])
def test_softmax_of_nothing(shape):
    (y,) = run_iterator([floats(*shape)], 1, last_outputs=[0, 1], **program(("Softmax", [0], [1])))
    assert y.shape == shape


@pytest.mark.parametrize("rows", [1, 50])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int16, np.int8])
def test_a_packed_product_takes_an_epilogue(dtype, rows):
    # Too large for L2, so that float32 is packed too, and deep enough for several blocks.
    weights, columns = (floats(1030, 2100) * 20).astype(dtype), 1030
    inputs = [floats(rows, 2100, seed=1), weights, floats(columns, seed=2)]
    if np.issubdtype(dtype, np.integer):
        inputs.append(np.full(columns, 0.5, np.float32))
    operands, product = list(range(len(inputs))), len(inputs)
    layers = program(("Linear", operands), ("Relu", [product]))
    plain, fused = (
        iterator_model(inputs, 1, operands[1:], last_outputs=[0, result], **layers)
        for result in (product, product + 1)
    )
    assert re.search(r"= packed_product\(.* then Relu", trace_plans(*fused)[0].text)
    (sums,), results = (enabled(model).run(None, feeds) for model, feeds in (plain, fused))
    assert_identical(results, [np.maximum(sums, 0)])
