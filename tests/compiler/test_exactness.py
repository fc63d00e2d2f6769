"""Each program pass keeps exact what stock ORT gives exactly, and still runs where it may."""

import numpy as np
import onnxruntime as ort
import pytest

from graphs import Graph, ops_in
from helpers import assert_close, assert_identical, enabled, options, rewritten, stock
from internals import as_one_program
from ort_recurrent import rewrite

MAGIC = 12582912.0  # adding it rounds a float32 to a whole number


def whole_numbers(g, *shape, name="x", most=50):
    return g.input(name, g.rng.integers(-most, most, shape).astype(np.float32), list(shape))


def as_written(model):
    """ORT's optimiser makes a multiplication of a division that follows a MatMul."""
    plain = options()
    plain.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), plain)


def compiled(g, *results, opset=17):
    """Return our outputs, stock's, and the names of the program's instructions."""
    model = g.model(*results, opset=opset)
    ours = as_one_program(model)
    (names,) = (a.strings for a in ours.graph.node[0].attribute if a.name == "instructions")
    outputs = (each.run(None, g.feeds) for each in (enabled(ours), as_written(model)))
    return *outputs, [name.decode() for name in names]


def check_exact(g, *results, opset=17):
    ours, theirs, names = compiled(g, *results, opset=opset)
    assert_identical(ours, theirs)
    return names


def check_close(g, *results):
    ours, theirs, names = compiled(g, *results)
    assert_close(ours, theirs, 1e-4)
    return names


STEPS = {
    "Floor": lambda g, x: g.Floor(x),
    "Ceil": lambda g, x: g.Ceil(x),
    "Cast": lambda g, x: g.Cast(x, to=7),
    "Equal": lambda g, x: g.Equal(x, 3.0),
    "through others": lambda g, x: g.Floor(g.Relu(g.Neg(g.Transpose(x)))),
    "through a square": lambda g, x: g.Floor(g.Mul(x, x)),
    "a root of a difference": lambda g, x: g.Sqrt(g.Sub(4.0, g.Mul(x, x))),
    "an output": lambda g, x: x,
}
PRODUCTS = {
    "MatMul": lambda g, w: g.MatMul(whole_numbers(g, 400, 7), w(7, 3)),
    "Conv": lambda g, w: g.Conv(whole_numbers(g, 1, 1, 900), w(1, 1, 7)),
    "ConvTranspose": lambda g, w: g.ConvTranspose(
        whole_numbers(g, 1, 2, 400), w(2, 2, 4), strides=[2]
    ),
}


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("step", STEPS)
def test_a_division_of_whole_sums_is_not_folded(product, step):
    g = Graph()
    assert "Div" in check_exact(g, STEPS[step](g, g.Div(PRODUCTS[product](g, ones), 7.0)))


@pytest.mark.parametrize("product", PRODUCTS)
def test_a_power_of_two_is_folded_ahead_of_a_floor(product):
    g = Graph()
    assert "Div" not in check_exact(g, g.Floor(g.Div(PRODUCTS[product](g, ones), 8.0)))


@pytest.mark.parametrize("product", PRODUCTS)
def test_a_division_is_folded_into_trained_weights(product):
    g = Graph()
    assert "Div" not in check_close(g, g.Div(PRODUCTS[product](g, g.weights), 7.0))


def test_a_division_is_folded_ahead_of_trained_weights():
    g = Graph()
    mean = g.Div(PRODUCTS["MatMul"](g, ones), 7.0)
    assert "Div" not in check_close(g, g.MatMul(g.Relu(mean), g.weights(3, 2)))


def test_silence_gives_the_same_bits_through_a_folded_scale():
    g = Graph()
    y = g.Gemm(g.input("x", np.zeros((2, 9), np.float32)), g.weights(9, 64), g.weights(64))
    assert "Div" not in check_exact(g, g.Add(g.Div(y, g.weights(64)), g.weights(64)))


@pytest.mark.parametrize("scale", [1.0, 256.0])
def test_shifts_that_round_are_not_merged(scale):
    g = Graph()
    y = g.Mul(g.MatMul(whole_numbers(g, 50, 16), g.random(16, 16).round(2)), scale)
    ours, _, _ = compiled(g, g.Sub(g.Add(y, MAGIC), MAGIC))
    assert_identical(ours, [ours[0].round()])


def test_a_bias_that_rounds_sees_the_whole_of_a_joined_sum():
    g = Graph()
    halves = np.full((2, 1), 0.5, np.float32)

    def step(b, h, x):
        total = b.Gemm(b.Concat(x, h, axis=1), halves, np.array([MAGIC], np.float32))
        return b.Neg(h), b.Sub(total, MAGIC)

    xs, h = g.input("xs", ones(3, 1, 1)), g.input("h", ones(1, 1), [1, 1])
    model = g.model(g.scan(step, [h], [xs])[1])
    assert_identical(rewritten(model).run(None, g.feeds), stock(model).run(None, g.feeds))


@pytest.mark.parametrize("step", ["Sqrt", "Sign", "Reciprocal"])
def test_equal_products_cancel_in_a_multiply_add(step):
    g = Graph()
    values = g.random(99)
    x, z = g.input("x", values), g.input("z", values)
    assert "MulAdd" in check_exact(g, getattr(g, step)(g.Add(g.Mul(x, x), g.Neg(g.Mul(z, z)))))


def spelled_out_norm(g, x):
    centred = g.Sub(x, g.ReduceMean(x, axes=[-1]))
    variance = g.ReduceMean(g.Mul(centred, centred), axes=[-1])
    return g.Div(centred, g.Sqrt(g.Add(variance, 1e-12)))


def test_a_norm_of_whole_numbers_stays_a_division():
    g = Graph()
    x = g.input("x", np.arange(1, 200, dtype=np.float32)[:, None] * np.float32([1, -1]))
    assert "LayerNorm" not in check_exact(g, g.Floor(spelled_out_norm(g, x)))


def test_a_norm_node_divides_ahead_of_a_step():
    g = Graph()
    x = g.input("x", np.arange(1, 200, dtype=np.float32)[:, None] * np.float32([1, -1]))
    norm = g.LayerNormalization(x, 3 * ones(2), ones(2), epsilon=1e-12)
    assert "LayerNorm" not in check_exact(g, g.Floor(norm))


def test_a_batch_norm_cancels_its_mean():
    g = Graph()
    means = g.random(64, scale=9)
    x = g.input("x", means[None])
    check_exact(g, g.BatchNormalization(x, g.random(64), 0 * means, means, 3 * ones(64)))


def test_a_mean_of_many_inputs():
    g = Graph()
    check_exact(g, g.Floor(g.Mean(*[whole_numbers(g, 99)] * 41)))


CELLS = {
    "a divided sum": lambda b, x, h: b.Relu(b.Div(b.Add(x, h), 41.0)),
    "a divided product": lambda b, x, h: b.Relu(b.Add(b.Div(x, 41.0), h)),
    "a divided clip": lambda b, x, h: b.Div(b.Clip(b.Add(x, h), 0.0, 41.0), 41.0),
}


def scanned_cell(g, cell, weights):
    def step(b, h, x):
        return [cell(b, b.MatMul(x, weights(2, 2)), b.MatMul(h, weights(2, 2)))] * 2

    xs = g.input("xs", np.arange(200, dtype=np.float32).repeat(2).reshape(1, 200, 2))
    return g.model(g.Floor(g.scan(step, [g.input("h", 0 * ones(200, 2))], [xs])[1]))


@pytest.mark.parametrize("cell", CELLS)
def test_a_cell_takes_a_scale_only_into_trained_weights(cell):
    g = Graph()
    model = scanned_cell(g, CELLS[cell], lambda *shape: np.eye(*shape, dtype=np.float32))
    assert_identical(rewritten(model).run(None, g.feeds), as_written(model).run(None, g.feeds))
    g = Graph()
    assert "RNNSequence" in ops_in(rewrite(scanned_cell(g, CELLS[cell], g.random)))


def test_a_norm_beside_trained_weights_is_fused():
    g = Graph()
    x = whole_numbers(g, 9, 8)
    assert "LayerNorm" in check_close(g, spelled_out_norm(g, g.MatMul(x, g.weights(8, 8))))
    assert "LayerNorm" in check_close(g, g.MatMul(spelled_out_norm(g, x), g.weights(8, 8)))


def test_the_zeros_of_a_fourier_basis_stay_zeros():
    g = Graph()
    spectrum = np.fft.rfft(np.eye(128)).round(12)
    basis = np.concatenate([spectrum.real, spectrum.imag], axis=1).astype(np.float32)
    check_exact(g, g.Sign(g.MatMul(g.input("impulses", np.eye(128, dtype=np.float32)), basis)))


@pytest.mark.parametrize("length", [16, 256])
def test_a_transform_of_a_real_signal_has_no_imaginary_mean(length):
    g = Graph()
    spectrum = g.DFT(whole_numbers(g, 9, length, 1), onesided=1)
    check_exact(g, g.Gather(spectrum, 0, axis=1))


def test_symmetric_filters_of_whole_numbers():
    g = Graph()
    filters = g.rng.integers(-3, 4, (64, 65)).astype(np.float32)
    filters += np.float32([[1], [-1]] * 32) * filters[:, ::-1]
    y = g.Conv(whole_numbers(g, 1, 1, 300), filters[:, None])
    assert "Conv" not in check_exact(g, y)


def test_convolutions_in_their_cheaper_forms():
    g = Graph()
    x = whole_numbers(g, 1, 3, 20)

    def weights(*shape):
        return g.rng.integers(-3, 4, shape).astype(np.float32)

    padded = g.Conv(g.Pad(x, [0, 0, 2, 0, 0, 1]), weights(3, 3, 3))
    transposed = g.ConvTranspose(x, weights(3, 2, 3), weights(2))
    scaled = g.Conv(x, weights(3, 1, 1), weights(3), group=3)
    windows = g.Gather(x, np.arange(3)[:, None] + np.arange(18), axis=2)
    unfolded = g.Conv(g.Reshape(windows, [1, 9, 18]), weights(2, 9, 1))
    names = check_exact(g, padded, transposed, scaled, unfolded)
    assert not {"Pad", "ConvTranspose", "Gather", "Window"} & set(names)


def test_squares_prelus_and_constants():
    g = Graph()
    x = g.input("x", g.random(99))
    prelu = g.Where(g.Greater(x, 0.0), x, g.Mul(x, g.weights(99)))
    by_constant = g.Div(x, g.Sqrt(g.Add(g.Abs(g.weights(99)), 1.0)))
    assert "PRelu" in check_exact(g, g.Pow(x, 2.0), prelu, by_constant)


@pytest.mark.parametrize("alpha", [0.2, 1 / 6, 0.1, 0.7, 1 / 3])
def test_a_hard_sigmoid_reaches_its_ends(alpha):
    g = Graph()
    ends = np.float32([-0.5, 0.5]) / np.float32(alpha)
    check_exact(g, g.HardSigmoid(g.input("x", ends), alpha=alpha))
