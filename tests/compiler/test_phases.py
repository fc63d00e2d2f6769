"""A strided ConvTranspose as Convs whose channels are its phases."""

import itertools

import numpy as np
import pytest

from graphs import Graph
from helpers import enabled, stock
from internals import as_one_program


def transposed(lengths, kernel, inputs=3, outputs=2, is_free=True, **attributes):
    g, shape = Graph(), [2, inputs, *lengths]
    declared = [None, inputs, *[None] * len(lengths)] if is_free else shape
    x = g.input("x", g.random(*shape), declared)
    bias = g.random(outputs * attributes.get("group", 1))
    return g, g.model(g.ConvTranspose(x, g.random(inputs, outputs, *kernel), bias, **attributes))


def instructions_after_checking(model, *inputs):
    compiled = as_one_program(model)
    ours, theirs = enabled(compiled), stock(model)
    for x in inputs:
        (got,), (want,) = (session.run(None, {"x": x}) for session in (ours, theirs))
        np.testing.assert_allclose(got, want, atol=1e-4, strict=True)
    (node,) = compiled.graph.node
    return [s.decode() for a in node.attribute if a.name == "instructions" for s in a.strings]


@pytest.mark.parametrize(("size", "stride"), [(2, 2), (3, 2), (4, 2), (7, 3), (16, 4)])
@pytest.mark.parametrize("inputs", [1, 48])
def test_every_padding_in_one_dimension(size, stride, inputs):
    for before, after, extra in itertools.product((0, 1, size + 1), (0, 1, size), (0, stride - 1)):
        g, model = transposed(
            [9], [size], inputs, strides=[stride], pads=[before, after], output_padding=[extra]
        )
        names = instructions_after_checking(model, g.feeds["x"], g.random(1, inputs, 14))
        assert "ConvTranspose" not in names
        assert names.count("Conv") == (2 if size % stride else 1)


@pytest.mark.parametrize("is_free", [False, True])
@pytest.mark.parametrize(
    ("kernel", "strides", "count"), [([4, 4], [2, 2], 1), ([3, 5], [2, 3], 4), ([3, 3], [1, 2], 2)]
)
def test_pictures_keep_their_infinities_in_place(kernel, strides, count, is_free):
    g, model = transposed([4, 5], kernel, is_free=is_free, strides=strides, pads=[1, 0, 0, 1])
    spoiled = g.feeds["x"].copy()
    spoiled[0, 1, 2, 2] = np.inf
    others = [g.random(1, 3, 1, 1), g.random(3, 3, 7, 2)] if is_free else []
    assert instructions_after_checking(model, spoiled, *others).count("Conv") == count


def test_an_empty_batch_keeps_its_other_sizes():
    _, model = transposed([4, 5], [3, 4], strides=[2, 2])
    (y,) = enabled(as_one_program(model)).run(None, {"x": np.zeros((0, 3, 4, 5), np.float32)})
    assert y.shape == (0, 2, 9, 12)


@pytest.mark.parametrize(
    "options",
    [{"group": 3}, {"dilations": [2]}, {"strides": [5]}, {"outputs": 200}],
    ids=["groups", "dilation", "short kernel", "many outputs"],
)
def test_others_stay_transposed(options):
    g, model = transposed([6], [4], **{"strides": [2]} | options)
    assert instructions_after_checking(model, g.feeds["x"]) == ["ConvTranspose"]


def test_a_long_stride_does_not_multiply_the_bias():
    _, model = transposed([6], [512], inputs=1, strides=[512])
    assert as_one_program(model).ByteSize() < model.ByteSize() + 2000
