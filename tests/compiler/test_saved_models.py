"""Streaming a model whose layers ORT has fused, and one whose samples are small integers."""

import numpy as np
import pytest

from graphs import Graph, ops_in
from random_graphs.oracle import saved_by_ort
from streamed_layers import check_streams


def recogniser(g, image):
    """The image is too large for a program, so its convolutions are left to ORT."""
    rows = g.Reshape(g.Transpose(image, perm=[2, 0, 1, 3]), [0, 1, 128])
    return g.model(
        *g.GRU(rows, g.weights(1, 24, 128), g.weights(1, 24, 8), hidden_size=8, outputs=2)
    )


def image_input(g):
    return g.input("x", g.random(1, 32, 12, 4, scale=0.1), [1, 32, None, 4])


@pytest.mark.parametrize("pads", [[2, 1, 0, 1], [1, 1, 1, 1], [0, 1, 0, 1]])
def test_a_fused_convolution_loses_its_padding_over_time(pads):
    g = Graph()
    layer = g.Relu(
        g.Conv(image_input(g), g.random(32, 32, 3, 3, scale=0.1), g.weights(32), pads=pads)
    )
    model = saved_by_ort(recogniser(g, layer))
    assert "FusedConv" in ops_in(model)
    check_streams(model, g.feeds)


@pytest.mark.parametrize("late", ["addend", "input"])
def test_a_fused_residual_keeps_its_delay(late):
    g = Graph()
    x = image_input(g)
    ahead = g.Conv(x, g.random(32, 32, 3, 3, scale=0.1), pads=[1, 1, 1, 1])
    data, addend = (x, ahead) if late == "addend" else (ahead, x)
    fused = g.FusedConv(
        data,
        g.weights(32, 32, 1, 1),
        g.weights(32),
        addend,
        activation="Relu",
        domain="com.microsoft",
    )
    check_streams(recogniser(g, fused), g.feeds)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16, np.int32])
@pytest.mark.parametrize("looks_ahead", [False, True])
def test_integer_samples_with_a_stride(dtype, looks_ahead):
    g = Graph()
    x = g.input("x", g.rng.integers(0, 100, (1, 1, 24)).astype(dtype), [1, 1, None])
    if looks_ahead:
        x = g.Concat(x, np.zeros((1, 1, 2), dtype), axis=2)
    pads = [0 if looks_ahead else 2, 0]
    frames = g.Conv(g.Cast(x, to=1), g.random(4, 1, 4, scale=0.02), strides=[2], pads=pads)
    steps = g.Transpose(frames, perm=[2, 0, 1])
    y = g.GRU(steps, g.weights(1, 24, 4), g.weights(1, 24, 8), hidden_size=8)
    check_streams(g.model(y, opset=13), g.feeds)
