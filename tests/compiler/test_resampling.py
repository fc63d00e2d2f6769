"""GridSample and Resize against stock ORT: in every mode and layout, and at the worst places."""

import itertools

import numpy as np
import onnxruntime
import pytest

from graphs import Graph, check_rewrite
from helpers import assert_close, assert_identical, enabled, stock
from internals import as_one_program
from node_cases import ORT_ERRORS
from ort_recurrent.compiler.graph.nodes import Declined

ALIGNMENTS = [
    "asymmetric",
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
]
WILD = [np.nan, np.inf, -np.inf, 3e38, -1e30, 2e18, 1e18, -1e18, 1e10, -1e9, 1e7, -1e7, 1e5 + 0.3]
every_grid_mode = pytest.mark.parametrize(
    ("mode", "padding_mode", "align_corners"),
    list(
        itertools.product(["linear", "nearest", "cubic"], ["zeros", "border", "reflection"], [0, 1])
    ),
)
needs_recent_ort = pytest.mark.skipif(
    tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 32),
    reason="earlier releases may treat wild coordinates and near ties otherwise",
)


def free(g, name, rank):
    return g.input(name, np.zeros([1] * rank, np.float32), [None] * rank)


def both(model):
    return enabled(as_one_program(model)), stock(model)


def sampler(channels_last=False, **settings):
    """Return both sessions, and a function that makes their feeds."""
    g = Graph()
    x, grid = free(g, "x", 4), free(g, "grid", 4)
    if channels_last:
        x, grid = g.Transpose(x, perm=[0, 3, 1, 2]), g.Transpose(grid, perm=[0, 2, 3, 1])

    def feeds(x, grid):
        if channels_last:
            x, grid = x.transpose(0, 2, 3, 1), grid.transpose(0, 3, 1, 2)
        return {"x": x.copy(), "grid": grid.copy()}

    return *both(g.model(g.GridSample(x, grid, **settings), opset=20)), feeds


@every_grid_mode
@pytest.mark.parametrize("channels_last", [False, True])
def test_grid_sample(mode, padding_mode, align_corners, channels_last):
    settings = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    ours, theirs, feeds = sampler(channels_last, **settings)
    g, sizes = Graph(), [((2, 2), (1, 1)), ((5, 9), (7, 23)), ((30, 20), (3, 2)), ((3, 4), (0, 2))]
    for channels, (picture, places) in itertools.product([1, 2, 3, 4, 7, 16, 35], sizes):
        x, grid = g.random(2, channels, *picture), g.random(2, *places, 2, scale=1.5)
        grid[0] = np.round(grid[0] * 4) / 4  # on entries, edges and ties
        x[0, 0, 0, 0] = np.inf
        given = feeds(x, grid)
        check = assert_identical if mode == "nearest" else assert_close
        check(ours.run(None, given), theirs.run(None, given))


@needs_recent_ort
@every_grid_mode
def test_wild_coordinates_give_what_stock_gives(mode, padding_mode, align_corners):
    ours, theirs, feeds = sampler(mode=mode, padding_mode=padding_mode, align_corners=align_corners)
    grid = np.float32(np.stack(np.meshgrid(*[[*WILD, 0.3]] * 2), -1))[None]
    for shape in [(1, 3, 5), (5, 7, 4), (2, 1, 1)]:
        given = feeds(Graph().random(1, *shape), grid)
        assert_close(ours.run(None, given), theirs.run(None, given))


@pytest.mark.parametrize(
    ("x", "grid"),
    [((1, 2, 0, 3), (1, 2, 2, 2)), ((1, 2, 3, 3), (2, 2, 2, 2)), ((1, 2, 3, 3), (1, 2, 2, 3))],
)
def test_a_grid_that_does_not_fit_is_an_error(x, grid):
    ours, _, feeds = sampler()
    with pytest.raises(ORT_ERRORS, match=r"does not fit|empty picture"):
        ours.run(None, feeds(Graph().random(*x), Graph().random(*grid)))


@pytest.mark.parametrize("step", [-1, -2, 3])
@pytest.mark.parametrize("axis", [1, 2, 3])
def test_views_with_any_strides_are_read(axis, step):
    g = Graph()
    start, end = (0, 99) if step > 0 else (-1, -99)
    x = g.Slice(g.input("x", g.random(2, 3, 9, 21)), [start], [end], [axis], [step])
    warped = g.GridSample(x, g.input("grid", g.random(2, 4, 9, 2)))
    resized = g.Resize(x, "", np.float32([1, 1, 1.5, 0.8]), mode="linear")
    ours, theirs = both(g.model(warped, resized))
    assert_close(ours.run(None, g.feeds), theirs.run(None, g.feeds))


def resizing_modes():
    for alignment in ALIGNMENTS:
        yield "linear", alignment, "floor"
    for alignment in [*ALIGNMENTS, "tf_half_pixel_for_nn"]:
        for rounding in ("floor", "ceil"):
            yield "nearest", alignment, rounding
        for rounding in ("round_prefer_floor", "round_prefer_ceil"):
            yield pytest.param("nearest", alignment, rounding, marks=needs_recent_ort)


@pytest.mark.parametrize(("mode", "alignment", "rounding"), list(resizing_modes()))
def test_resize_along_free_axes(mode, alignment, rounding):
    settings = {"mode": mode, "coordinate_transformation_mode": alignment, "nearest_mode": rounding}
    check = assert_identical if mode == "nearest" else assert_close
    for scales in [None, (0.5, 0.25), (2, 3), (0.7, 1.05), (1.5, 1 / 3), (1, 300), (1.01, 1.01)]:
        g = Graph()
        x, like = free(g, "x", 4), free(g, "like", 4)
        target = [np.float32([1, 1, *scales])] if scales else ["", g.Shape(like)]
        last = g.Transpose(free(g, "last", 4), perm=[0, 3, 1, 2])
        results = [g.Resize(each, "", *target, **settings) for each in (x, last)]
        ours, theirs = both(g.model(*results, opset=19))
        for _ in range(12):
            channels, (height, new_height) = g.rng.choice([1, 3, 17]), g.rng.integers(1, 15, 2)
            width, new_width = g.rng.integers(1, g.rng.choice([4, 40, 300]), 2)
            picture = g.random(1, channels, height, width)
            feeds = {"x": picture, "last": picture.transpose(0, 2, 3, 1).copy()}
            feeds["like"] = g.random(1, channels, new_height, new_width)
            check(ours.run(None, feeds), theirs.run(None, feeds))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("opset", "scale"), [(10, 0.4), (10, 2.5), (13, 1 / 300), (13, 300)])
def test_resize_of_a_signal(mode, opset, scale):
    g = Graph()
    roi = [""] if opset > 10 else []
    y = g.Resize(free(g, "x", 3), *roi, np.float32([1, 1, scale]), mode=mode)
    ours, theirs = both(g.model(y, opset=opset))
    for length in (0, 1, 7, 600, 2100):
        feeds = {"x": g.random(1, 9, length)}
        assert_close(ours.run(None, feeds), theirs.run(None, feeds))


@pytest.mark.parametrize("target", [[np.float32([1.5, 0.5])], ["", [7, 3]]])
def test_resize_of_listed_axes(target):
    g = Graph()
    y = g.Resize(free(g, "x", 4), "", *target, axes=[3, 2], mode="linear")
    ours, theirs = both(g.model(y, opset=19))
    feeds = {"x": g.random(2, 3, 8, 5)}
    assert_close(ours.run(None, feeds), theirs.run(None, feeds))


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (lambda g, x: g.GridSample(g.Unsqueeze(x, [0]), g.random(1, 2, 2, 2, 3)), "rank 4"),
        (lambda g, x: g.GridSample(x, g.random(1, 2, 2, 2), mode="bilinear"), "its opset lacks"),
        (lambda g, x: g.Resize(x, "", "", [1, 1, 4, 4], mode="cubic"), "mode 'cubic'"),
        (lambda g, x: g.Resize(x, "", "", [1, 1, 4, 4], mode="linear", antialias=1), "antialias"),
        (
            lambda g, x: g.Resize(x, "", "", [1, 1, 4, 4], keep_aspect_ratio_policy="not_larger"),
            "aspect ratio",
        ),
        (lambda g, x: g.Resize(x, "", g.input("s", np.ones(4, "f"))), "not known in advance"),
    ],
)
def test_what_is_not_compiled_says_why(layer, reason):
    g = Graph()
    with pytest.raises(Declined, match=reason):
        as_one_program(g.model(layer(g, free(g, "x", 4)), opset=20))


def conv_gru(g, x, h, channels):
    def convolved(a, b, outputs):
        filters = g.random(outputs, 2 * channels, 3, 3, scale=0.1)
        return g.Conv(g.Concat(a, b, axis=1), filters, g.random(outputs), pads=[1] * 4)

    r, z = g.Split(g.Sigmoid(convolved(x, h, 2 * channels)), axis=1, outputs=2)
    return g.Add(g.Mul(g.Sub(1.0, z), h), g.Mul(z, g.Tanh(convolved(x, g.Mul(r, h), channels))))


def test_a_loop_that_refines_a_flow_is_one_program():
    g = Graph()
    picture, start = (
        g.input("picture", g.random(1, 8, 6, 9)),
        g.input("start", g.random(1, 2, 6, 9)),
    )

    def step(b, i, flow, h):
        warped = b.GridSample(picture, b.Transpose(flow, perm=[0, 2, 3, 1]), align_corners=1)
        h = conv_gru(b, warped, h, 8)
        return True, b.Add(flow, b.Conv(h, b.random(2, 8, 1, 1, scale=0.05))), h

    flow, _ = g.loop(step, 5, [start, g.Tanh(picture)], stacked=0)
    ops = check_rewrite(g.model(flow), g.feeds)
    assert "TensorIterator" in ops
    assert not {"Loop", "GridSample", "Conv"} & set(ops)


def test_a_video_step_whose_state_starts_as_one_value_is_one_program():
    g = Graph()
    frame, state = g.input("frame", g.random(1, 3, 12, 18), [None, 3, None, None]), free(g, "r", 4)
    small = g.Resize(frame, "", np.float32([1, 1, 0.5, 0.5]), mode="linear")
    features = g.Conv(small, g.random(4, 3, 1, 1))
    h = conv_gru(g, features, g.Expand(state, g.Shape(features)), 4)
    sizes = g.Concat(g.Slice(g.Shape(h), [0], [2]), g.Slice(g.Shape(frame), [2], [4]), axis=0)
    model = g.model(g.Sigmoid(g.Resize(h, "", "", sizes, mode="linear")), h)
    later = {"frame": g.random(2, 3, 21, 9), "r": g.random(2, 4, 10, 4)}
    assert check_rewrite(model, g.feeds, later) == ["TensorIterator"]


def test_a_step_of_a_convolutional_lstm_is_one_program():
    g = Graph()
    x, h, c = (g.input(name, g.random(1, 4, 6, 9), [None, 4, None, None]) for name in "xhc")
    gates = g.Conv(g.Concat(x, h, axis=1), g.random(16, 8, 3, 3, scale=0.1), pads=[1] * 4)
    i, f, o, n = g.Split(gates, axis=1, outputs=4)
    c = g.Add(g.Mul(g.Sigmoid(f), c), g.Mul(g.Sigmoid(i), g.Tanh(n)))
    h = g.Mul(g.Sigmoid(o), g.Tanh(c))
    model = g.model(g.Conv(h, g.random(1, 4, 1, 1)), h, c)
    assert check_rewrite(model, g.feeds) == ["TensorIterator"]
