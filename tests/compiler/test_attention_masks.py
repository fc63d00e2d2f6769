"""A compiled Attention reads its mask as ORT does."""

import numpy as np
import pytest

from graphs import Graph
from helpers import assert_close, enabled, stock
from internals import as_one_program


@pytest.mark.parametrize("is_causal", [0, 1])
@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min, -1e38])
def test_a_query_whose_keys_are_all_masked(hidden, is_causal):
    g = Graph()
    mask = np.array([[hidden, 0, 0], [hidden] * 3, [0, hidden, 0]], np.float32)
    inputs = [g.input(name, g.random(1, 2, 3, 4), [1, 2, 3, 4]) for name in "qkv"]
    y = g.Attention(*inputs, g.input("mask", mask, [3, 3]), is_causal=is_causal)
    model = g.model(y, opset=23)
    actual = enabled(as_one_program(model)).run(None, g.feeds)
    assert_close(actual, stock(model).run(None, g.feeds), 1e-5)
