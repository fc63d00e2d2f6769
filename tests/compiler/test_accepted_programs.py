"""What the pass accepts, the op runs: at any size, and up to each of its limits."""

import re

import numpy as np
import pytest

import ort_recurrent
from graphs import Graph, branch, check_rewrite
from helpers import ROOT, assert_close, enabled, stock
from internals import as_one_program
from ort_recurrent import _core
from ort_recurrent.compiler.graph.nodes import Declined


def check_program(g, result, *changes, opset=19):
    model = g.model(result, opset=opset)
    ours, theirs = enabled(as_one_program(model)), stock(model)
    for feeds in (g.feeds | change for change in changes or [{}]):
        assert_close(ours.run(None, feeds), theirs.run(None, feeds))


def test_the_pass_is_told_of_every_limit():
    names = re.findall(r"kMax(\w+) =", (ROOT / "csrc/base/limits.h").read_text())
    exported = {name.replace("_", "") for name in dir(_core) if name.startswith("MAX_")}
    assert exported == {f"MAX{name.upper()}" for name in names}


@pytest.mark.parametrize("rank", [8, 9, 20])
def test_a_loop_over_a_tensor_of_high_rank(rank):
    g = Graph()
    shape = [2, *[1] * (rank - 3), 3]
    xs, h = (
        g.input("xs", g.random(3, *shape), [None, *shape]),
        g.input("h", g.random(*shape), shape),
    )
    model = g.model(*g.scan(lambda b, h, x: [b.Tanh(b.Add(h, x))] * 2, [h], [xs]))
    assert "Scan" not in check_rewrite(model, g.feeds)


def test_a_rank_past_the_limit_is_declined():
    g = Graph()
    x = g.input("x", g.random(3))
    wide = g.Unsqueeze(x, list(range(_core.MAX_RANK)))
    with pytest.raises(Declined, match=f"rank above {_core.MAX_RANK}"):
        as_one_program(g.model(g.ReduceSum(g.Neg(wide), keepdims=0)))


@pytest.mark.parametrize(
    "layer",
    [
        lambda g, x, n: g.Conv(x, g.weights(2, 1, 1), strides=[n]),
        lambda g, x, n: g.Conv(x, g.weights(2, 1, 2), dilations=[n], pads=[n, 0]),
        lambda g, x, n: g.MaxPool(x, kernel_shape=[2], strides=[n]),
    ],
)
def test_a_window_at_its_limit_runs_and_one_past_it_is_declined(layer):
    g = Graph()
    check_program(g, layer(g, g.input("x", g.random(1, 1, 5)), _core.MAX_WINDOW_SETTING))
    with pytest.raises(Declined, match="stride or padding above"):
        as_one_program(g.model(layer(g, "x", _core.MAX_WINDOW_SETTING + 1)))


def test_a_transposed_convolution_with_too_many_phases_is_declined():
    g = Graph()
    x = g.input("x", g.random(1, 1, 2, 2))
    with pytest.raises(Declined, match="tasks"):
        as_one_program(g.model(g.ConvTranspose(x, g.weights(1, 1, 1, 1), strides=[3000] * 2)))


def test_a_long_range():
    g = Graph()
    count = g.Mul(g.length(g.input("x", g.random(1, 1))), 1 << 10)
    total = g.ReduceMax(g.Range(0, count, 1))
    check_program(g, total, {}, {"x": np.zeros(((1 << 16) + 1, 1), np.float32)})


def test_padding_that_wraps_round_a_short_axis_many_times():
    g = Graph()
    x = g.input("x", g.random(2, 3), [2, None])
    check_program(g, g.Pad(x, [0, 2, 0, 5000], mode="wrap"), {}, {"x": g.random(2, 1)})


def test_sizes_are_still_known_when_the_constants_outgrow_a_plan():
    """Hundreds of tables by position use up the room for constants. The cut follows them."""
    g = Graph()
    x = g.input("x", g.random(1000, 64))
    table = g.Cast(g.Unsqueeze(g.Range(0, g.length(x), 1), [1]), to=1)
    for _ in range(150):
        table = g.Sin(g.Add(table, g.weights(64)))
    large = g.Mul(g.Cast(g.length(x), to=1), np.ones(5000, np.float32))
    end = g.Cast(g.Sub(g.ReduceMax(large), 1.0), to=7)
    y = g.Add(x, table)
    (chosen,) = branch(g, g.Greater(end, 5), lambda b: [b.Slice(y, [1], [99])], lambda b: [y])
    check_program(g, g.Slice(chosen, [0], end), {}, {"x": g.random(3, 64)})


@pytest.mark.parametrize("opset", [17, 19])
@pytest.mark.parametrize("pads", [[0, 0], [1, 0], [0, 1]])
def test_an_average_of_fewer_entries_than_its_window(opset, pads):
    g = Graph()
    x = g.input("x", g.random(1, 2, 2), [1, 2, None])
    pool = g.AveragePool(x, kernel_shape=[5], strides=[4], pads=pads, count_include_pad=1)
    check_program(g, pool, {}, {"x": g.random(1, 2, 9)}, opset=opset)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_transposed_convolution_of_an_empty_axis_gives_its_bias(stride):
    g = Graph()
    x = g.input("x", g.random(1, 2, 0), [1, 2, None])
    check_program(g, g.ConvTranspose(x, g.weights(2, 3, 3), g.weights(3), strides=[stride]))


@pytest.mark.parametrize("settings", [{"mode": "linear"}, {"nearest_mode": "ceil"}])
def test_an_empty_axis_is_resized(settings):
    g = Graph()
    x = g.input("x", g.random(1, 2, 0), [1, 2, None])
    resized = g.Resize(x, "", np.float32([1, 1, 2]), **settings)
    check_program(g, resized, *({"x": g.random(1, 2, size)} for size in (0, 1, 2, 9)))


def test_an_empty_batch_is_reflected_however_short_its_axis():
    g = Graph()
    x = g.input("x", g.random(2, 5), [None, None])
    check_program(g, g.Pad(x, [0, 2, 0, 2], mode="reflect"), {}, {"x": g.random(0, 2)})


def test_an_empty_batch_in_a_reshape_stands_for_the_inputs_size():
    g = Graph()
    x = g.input("x", g.random(5, 0, 4))
    rows = g.Reshape(x, g.Concat(g.Slice(g.Shape(x), [1], [2]), [-1], axis=0))
    check_program(g, g.Neg(rows), {}, {"x": g.random(5, 2, 4)})


def test_a_step_of_high_rank_can_be_repeated():
    g = Graph()
    shape = [1] * 7 + [3]
    x, h = (g.input(name, g.random(*shape), shape) for name in "xh")
    model = g.model(g.Neg(y := g.Tanh(g.Add(g.Sin(x), h))), y)
    for output in model.graph.output:
        output.type.CopyFrom(model.graph.input[0].type)
    repeated = ort_recurrent.over_streams(model, {model.graph.output[1].name: "h"})
    outputs = enabled(repeated).run(None, {name: value[None] for name, value in g.feeds.items()})
    assert_close([each[0] for each in outputs], stock(model).run(None, g.feeds))
