"""Each pass from program to program, by the reference interpreter and on the op."""

import itertools

import numpy as np
import onnx_ir as ir
import pytest

from ort_recurrent.compiler.graph.geometry import END, Sweep
from ort_recurrent.compiler.program.builder import Builder
from ort_recurrent.compiler.program.instructions.moves import PadMode
from ort_recurrent.compiler.program.passes import optimize
from ort_recurrent.compiler.program.ports import (
    BackEdge,
    ConcatenatedOutput,
    LastOutput,
    SlicedInput,
)
from ort_recurrent.compiler.program.registers import FLOAT, INT64
from programs import execute
from reference_programs import interpret

VIEWS = {"Slice", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Window"}


class Case(Builder):
    def __init__(self):
        super().__init__()
        self.rng, self.feeds = np.random.default_rng(0), {}

    def weights(self, *shape):
        return self.rng.normal(size=shape).astype(np.float32)

    def x(self, *shape, free=()):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = self.weights(*shape)
        declared = [None if axis in free else size for axis, size in enumerate(shape)]
        return self.input(ir.Value(name=name), FLOAT, declared)

    def stored_bytes(self):
        return sum(r.constant.nbytes for r in self.program.inputs() if r.constant is not None)

    def optimized(self, *results, spoilers=(np.nan, np.inf)):
        """Check that `optimize` keeps the outputs, and return the instructions' names."""
        self.program.outputs += map(LastOutput, results)
        trials = [self.feeds]
        for value, place in itertools.product(spoilers, (0, 0.5, 0.99)):
            x = self.feeds["x0"].copy()
            x.flat[int(place * x.size)] = value
            trials.append(self.feeds | {"x0": x})
        expected, size = [interpret(self.program, feeds) for feeds in trials], self.stored_bytes()
        optimize(self.program)
        assert self.stored_bytes() <= size + 64
        for feeds, outputs in zip(trials, expected, strict=True):
            runs = interpret(self.program, feeds), execute(self.program, feeds), outputs
            for got, executed, want in zip(*runs, strict=True):
                scale = np.abs(want[np.isfinite(want)]).max(initial=1)
                np.testing.assert_allclose(got, want, rtol=0, atol=1e-6 * scale, strict=True)
                np.testing.assert_allclose(executed, want, rtol=0, atol=1e-5 * scale)
        return [instruction.operation.name for instruction in self.program.instructions]

    def work(self, *results, **options):
        return [name for name in self.optimized(*results, **options) if name not in VIEWS]

    def made_by(self, name):
        return next(i for i in self.program.instructions if i.operation.name == name)

    def loop(self, rows=2, width=3):
        x, h = self.x(5, rows, width), self.x(rows, width)
        x.shape = x.shape[1:]
        self.program.sliced_inputs.append(SlicedInput(x, 0))
        return x, h

    def close_loop(self, h, new):
        self.program.back_edges.append(BackEdge(h, new))
        self.program.outputs.append(ConcatenatedOutput(new, 0))


@pytest.fixture
def b():
    return Case()


# Dead code, common subexpressions, moves and constants


def test_dead_states_go_and_one_sliced_input_stays(b):
    x, h = b.loop()
    unused = b.x(2, 3)
    b.program.back_edges.append(BackEdge(unused, b.elementwise("Add", unused, x)))
    b.close_loop(h, b.elementwise("Tanh", h))
    assert b.optimized() == ["Tanh"]
    assert (len(b.program.back_edges), len(b.program.sliced_inputs)) == (1, 1)


def test_equal_work_is_shared(b):
    x, w = b.x(2, 3), b.weights(4, 3)
    assert b.optimized(b.linear(x, w), b.linear(x, w.copy())) == ["Linear"]


def test_the_two_zeros_are_not_shared(b):
    x = b.x(3)
    products = [b.elementwise("Mul", x, zero) for zero in (0.0, -0.0)]
    products += [b.elementwise("Affine", x, alpha=zero, beta=zero) for zero in (0.0, -0.0)]
    assert len(b.optimized(*products)) == 4


def test_moves_that_change_nothing_go(b):
    y = b.transpose(b.transpose(b.x(2, 1, 3, free=[0]), [2, 0, 1]), [1, 2, 0])
    y = b.unsqueeze(b.squeeze(b.slice(y, 0, 0, END), [1]), [1])
    y = b.cast(b.concat([b.pad(b.expand(y, [3]), [(2, 0, 0)])], 0), FLOAT)
    assert b.optimized(b.choose(True, y, b.elementwise("Neg", y))) == []


def test_moves_that_keep_only_the_shape_stay(b):
    x = b.x(3, 3)
    moved = b.transpose(x, [1, 0]), b.slice(x, 0, -1, -END, -1), b.pad(x, [(0, 1, -1)])
    assert b.optimized(*moved) == ["Transpose", "Slice", "Pad"]


def test_a_reshape_that_checks_a_free_size_stays(b):
    assert b.optimized(b.reshape(b.reshape(b.x(6, free=[0]), [2, 3]), [-1])) == ["Reshape"] * 2


def test_reshapes_merge(b):
    assert b.optimized(b.reshape(b.unsqueeze(b.reshape(b.x(12), [3, 4]), [0]), [2, 6])) == [
        "Reshape"
    ]


def test_slices_merge():
    bounds = [(1, 9, 2), (-2, -END, -1), (8, 0, -3), (-99, -END, -1), (0, END, 3), (0, 1, END)]
    for first, second in itertools.product(bounds, repeat=2):
        b = Case()
        y = b.slice(b.slice(b.x(11), 0, *first), 0, *second)
        assert len(b.optimized(y)) == 1 or y.shape == (0,)


def test_constants_fold_unless_they_grow(b):
    x = b.x(40, 40)
    column = b.unsqueeze(b.elementwise("Sqrt", abs(b.weights(40))), [1])
    square = b.elementwise("Mul", b.weights(40, 1), b.weights(40))
    size = b.gather(b.shape(x), 1, 0)
    results = b.elementwise("Max", x, column), b.elementwise("Min", x, square), size
    assert b.optimized(*results) == ["Mul", "Max", "Min"]


# Element by element


def test_multiply_add_fuses_only_floats_with_one_reader(b):
    x, y = b.x(4), b.x(4)
    shared, whole = b.elementwise("Mul", x, x), b.cast(y, INT64)
    results = [
        b.elementwise("Add", y, b.elementwise("Mul", x, y)),
        *(b.elementwise("Add", shared, y), shared),
        b.elementwise("Add", b.elementwise("Mul", whole, whole), whole),
    ]
    assert sorted(b.optimized(*results)) == ["Add", "Add", "Cast", "Mul", "Mul", "MulAdd"]


def test_a_product_that_can_be_hoisted_stays_apart(b):
    x, h = b.loop()
    b.close_loop(h, b.elementwise("Add", b.elementwise("Mul", x, x), h))
    assert b.optimized() == ["Mul", "Add"]


def test_a_linear_of_input_and_state_is_split(b):
    x, h = b.loop()
    y = b.elementwise("Add", b.linear(b.concat([h, x], -1), b.weights(3, 6)), b.weights(3))
    b.close_loop(h, b.elementwise("Tanh", y))
    assert b.optimized() == ["Linear", "Linear", "Add", "Tanh"]
    assert b.made_by("Linear").operands[0] is x


@pytest.mark.parametrize(
    ("exponent", "name"), [(2.0, "Mul"), (2, "Mul"), (3.0, "Pow"), (np.full((1, 1), 2, "f"), "Pow")]
)
def test_squares(b, exponent, name):
    assert b.optimized(b.elementwise("Pow", b.x(5), exponent)) == [name]


@pytest.mark.parametrize("comparison", ["Greater", "GreaterOrEqual", "Less", "LessOrEqual"])
@pytest.mark.parametrize(("limit", "is_swapped"), [(0.0, False), (0.5, False), (0.0, True)])
def test_prelu(b, comparison, limit, is_swapped):
    x = b.x(3, 9)
    sides = [x, b.elementwise("Mul", b.weights(3, 1), x)]
    if comparison.startswith("Less") != is_swapped:
        sides.reverse()
    y = b.elementwise("Where", b.elementwise(comparison, x, limit), *sides)
    assert (b.optimized(y) == ["PRelu"]) == (limit == 0 and not is_swapped)


def spelled_out_gate(b, x, shift=3.0, low=0.0, high=6.0):
    return b.elementwise("Clip", b.elementwise("Add", x, shift), low, high)


@pytest.mark.parametrize("division", [("Div", 6.0), ("Mul", 1 / 6)])
@pytest.mark.parametrize("is_swish", [False, True])
def test_hard_sigmoid(b, division, is_swish):
    x = b.linear(b.x(9, 4), 3 * b.weights(5, 4))
    y = b.elementwise("Mul", x, spelled_out_gate(b, x)) if is_swish else spelled_out_gate(b, x)
    y = b.elementwise(division[0], y, division[1])
    assert b.optimized(y) == ["Linear", "HardSigmoid", *["Mul"] * is_swish]


@pytest.mark.parametrize(
    "change", [{"shift": 100.0}, {"low": -1.0}, {"high": 5.0}, {"shift": np.arange(5, dtype="f")}]
)
def test_other_clips_are_no_hard_sigmoid(b, change):
    y = spelled_out_gate(b, b.linear(b.x(9, 4), b.weights(5, 4)), **change)
    assert "HardSigmoid" not in b.optimized(b.elementwise("Div", y, 6.0))


@pytest.mark.parametrize("reason", ["an exact input", "a step", "another reader"])
def test_a_hard_sigmoid_stays_spelled_out_for(b, reason):
    x = b.x(9, 4)
    clipped = spelled_out_gate(b, x if reason == "an exact input" else b.linear(x, b.weights(5, 4)))
    y = b.elementwise("Div", clipped, 6.0)
    results = {"a step": [b.elementwise("Floor", y)], "another reader": [y, clipped]}
    assert "HardSigmoid" not in b.optimized(*results.get(reason, [y]))


def spelled_out_norm(b, x, axes, variance_axes):
    mean = b.reduce("ReduceMean", x, axes)
    square = b.elementwise("Pow", b.elementwise("Sub", x, mean), 2.0)
    variance = b.elementwise("Add", b.reduce("ReduceMean", square, variance_axes), 0.01)
    return b.elementwise("Div", b.elementwise("Sub", x, mean), b.elementwise("Sqrt", variance))


@pytest.mark.parametrize("axes", [[-1], [-2, -1], [1]])
def test_layer_norm(b, axes):
    y = spelled_out_norm(b, b.linear(b.x(2, 3, 4, free=[0]), b.weights(4, 4)), axes, axes)
    y = b.elementwise("Add", b.weights(4), b.elementwise("Mul", y, b.weights(3, 4)))
    assert b.optimized(y) == ["Linear", "LayerNorm"]


def test_layer_norm_takes_no_other_axes_and_no_scale_after_its_bias(b):
    x = b.linear(b.x(3, 4), b.weights(4, 4))
    shifted = b.elementwise("Add", spelled_out_norm(b, x, [0], [0]), b.weights(4))
    scaled = b.elementwise("Mul", shifted, b.weights(4))
    names = b.optimized(scaled, spelled_out_norm(b, x, [1], [0]))
    assert names[1:3] == ["LayerNorm", "Mul"]
    assert names[-1] == "Div"


# Products


def product(b, name):
    if name == "Linear":
        return b.linear(b.x(2, 6, 4), b.weights(6, 4)), (6,)
    x, sweeps = b.x(2, 4, 11), [Sweep(2, 1, 1, 0)]
    if name == "Conv":
        return b.conv(x, b.weights(6, 2, 2), b.weights(6), sweeps, groups=2), (6, 1)
    return b.conv_transpose(x, b.weights(4, 3, 3), None, sweeps, groups=2), (6, 1)


@pytest.mark.parametrize("name", ["Linear", "Conv", "ConvTranspose"])
def test_channel_scales_fold(b, name):
    y, shape = product(b, name)
    for function in ("Sub", "Div", "Mul", "Add"):
        y = b.elementwise(function, y, b.weights(*shape))
    y = b.elementwise("MulAdd", y, b.weights(*shape), b.weights(*shape))
    assert b.optimized(b.elementwise("Affine", y, alpha=-2, beta=1)) == [name]


@pytest.mark.parametrize(
    "scale", [np.ones((6, 1), "f") * 2, np.ones((1, 1, 1, 6), "f"), 0.0, np.inf]
)
def test_other_scales_stay(b, scale):
    y, _ = product(b, "Linear")
    assert b.optimized(b.elementwise("Mul", y, scale)) == ["Linear", "Mul"]


@pytest.mark.parametrize(
    ("weight", "scale", "names"), [(1e-30, 1e-20, ["Linear"]), (1e-10, 1e-37, ["Linear", "Mul"])]
)
def test_only_the_tiny_weights_of_a_dead_channel_may_vanish(b, weight, scale, names):
    weights, scales = b.weights(6, 4), b.weights(6)
    weights[2], scales[2] = [weight, -weight, weight, -weight], -scale
    # An infinite input must still give an infinity of the same sign, and not NaN.
    assert b.optimized(b.elementwise("Mul", b.linear(b.x(3, 4), weights), scales)) == names


def test_shared_weights_are_not_scaled(b):
    w = b.constant(b.weights(8, 8))
    y = b.linear(b.elementwise("Mul", b.linear(b.x(8), w), 3.0), w)
    assert b.optimized(y) == ["Linear", "Mul", "Linear"]


def test_a_depthwise_conv_of_one_tap_is_elementwise(b):
    y = b.conv(b.x(2, 3, 4, 5), b.weights(3, 1, 1, 1), b.weights(3), [Sweep()] * 2, groups=3)
    assert b.optimized(y) == ["MulAdd"]


@pytest.mark.parametrize(
    ("sweep", "name"),
    [
        (Sweep(1, 2, 4, 1), "Conv"),
        (Sweep(1, 1, 0, -1), "Conv"),
        (Sweep(1, 1, 3, 0), "ConvTranspose"),
        (Sweep(2), "ConvTranspose"),
    ],
)
def test_conv_transpose_of_stride_one(b, sweep, name):
    x = b.x(2, 4, 6, 5, free=[2])
    y = b.conv_transpose(x, b.weights(4, 3, 3, 2), b.weights(6), [sweep, Sweep()], groups=2)
    assert b.optimized(y) == [name]


@pytest.mark.parametrize(
    ("pad", "folds"),
    [
        ({"borders": [(0, 0, 0), (-1, 2, 1)], "fill": 0.0}, True),
        ({"borders": [(2, 2, 1)], "fill": 1.0}, False),
        ({"borders": [(2, 2, 1)], "mode": PadMode.REFLECT}, False),
        ({"borders": [(2, -1, 1)]}, False),
        ({"borders": [(0, 1, 1)]}, False),
    ],
)
def test_zero_padding_folds(b, pad, folds):
    y = b.conv(b.pad(b.x(1, 2, 9), **pad), b.weights(3, 2, 3), None, [Sweep(2, 1, 1, 0)])
    assert ("Pad" not in b.optimized(y)) == folds


# Gathers and unfolds


@pytest.mark.parametrize(
    ("indices", "is_view"),
    [
        (-1, True),
        ([[2]], True),
        ([1, 4, 7], True),
        ([-5, 2, 0], True),
        ([[1, 2, 3], [3, 4, 5]], True),
        ([[[0, 3]], [[2, 5]], [[4, 7]]], True),
        ([1, 1], False),
        ([0, 1, 3], False),
        ([[2, 1], [3, 2]], False),
    ],
)
def test_evenly_spaced_gathers_are_views(b, indices, is_view):
    assert (b.work(b.gather(b.x(2, 9, 3), np.array(indices), 1)) == []) == is_view


@pytest.mark.parametrize("index", [0, 2, -1, -3])
def test_one_index_into_a_free_axis_is_a_view_that_checks_its_range(b, index):
    assert b.work(b.gather(b.x(3, 2, free=[0]), index, 0)) == []
    too_short = b.weights(index if index >= 0 else -index - 1, 2)
    with pytest.raises(ValueError, match="squeeze"):
        interpret(b.program, {"x0": too_short})


def unfolded(b, x, kernel, order=(0, 1, 2, 4, 3, 5)):
    """The nodes that PyTorch exports for an unfold with padding of the last axis."""
    x = b.pad(x, [(3, 1, 1)])
    counts = [n - size + 1 for n, size in zip(x.shape[2:], kernel, strict=True)]
    channels = x.shape[1] * kernel[0] * kernel[1]
    for axis, size, count in zip((2, 4), kernel, counts, strict=True):
        x = b.gather(x, np.arange(size)[:, None] + np.arange(count), axis)
    return b.reshape(b.transpose(x, order), [x.shape[0], channels, *counts])


@pytest.mark.parametrize(("height", "kernel"), [(1, (1, 3)), (5, (1, 3)), (6, (2, 3))])
@pytest.mark.parametrize("order", [(0, 1, 2, 4, 3, 5), (0, 2, 4, 1, 3, 5)])
@pytest.mark.parametrize("batch", [1, 2])
def test_an_unfold_folds_into_a_conv(b, height, kernel, order, batch):
    x = unfolded(b, b.x(batch, 4, height, 9), kernel, order)
    y = b.conv(x, b.weights(5, x.shape[1], 1, 1), b.weights(5), [Sweep(), Sweep(2)])
    assert b.optimized(y) == ["Conv"]


@pytest.mark.parametrize(("taps", "sweep"), [(2, Sweep()), (1, Sweep(before=1))])
def test_an_unfold_stays_before_a_wider_conv(b, taps, sweep):
    x = unfolded(b, b.x(1, 4, 1, 9), (1, 3))
    assert "Window" in b.optimized(b.conv(x, b.weights(5, 12, 1, taps), None, [Sweep(), sweep]))


# Parts that nothing reads


@pytest.mark.parametrize(("start", "end"), [(1, END), (0, 2), (2, 4), (7, 8)])
def test_positions_that_are_sliced_away_are_not_computed(b, start, end):
    x = b.elementwise("Mul", b.x(2, 3, 13, free=[0]), b.weights(13))
    y = b.conv(x, b.weights(4, 3, 3), None, [Sweep(2, 2, 2, 4)])
    y = b.transpose(b.elementwise("Max", y, b.weights(4, 1)), [0, 2, 1])
    halves = [b.slice(b.slice(y, 2, first, first + 2), 1, start, end) for first in (0, 2)]
    b.optimized(*halves)
    if start < 7:  # the last position meets only padding
        assert b.made_by("Conv").result.shape[2] == halves[0].shape[1]
    assert b.made_by("Max").result.shape[2] == halves[0].shape[1]


def test_narrowed_instructions_still_name_their_nodes(b):
    product = b.linear(b.x(9, 4), b.weights(3, 4))
    y = b.elementwise("Tanh", product)
    product.instruction.origins, y.instruction.origins = ("dense",), ("tanh",)
    b.optimized(b.slice(y, 0, 1, 3))
    assert b.made_by("Linear").origins == ("dense",)
    assert b.made_by("Tanh").origins == ("tanh",)


def test_what_any_reader_needs_is_computed(b):
    y = b.elementwise("Tanh", b.linear(b.x(9, 4), b.weights(3, 4)))
    b.optimized(b.slice(y, 0, 1, 3), b.slice(y, 0, 5, 7))
    assert b.made_by("Linear").result.shape == (6, 3)


# What the weights hold


def fourier_basis(n, bins, sign=-1, is_interleaved=False):
    angles = 2 * np.pi * np.outer(np.arange(bins), np.arange(n)) / n
    basis = np.stack([np.cos(angles), sign * np.sin(angles)], axis=int(is_interleaved))
    return basis.reshape(-1, n).astype("f") * np.hanning(n + 1)[:n].astype("f")


@pytest.mark.parametrize(("n", "bins"), [(256, 129), (128, 65), (200, 101), (255, 128), (512, 80)])
@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize("is_interleaved", [False, True])
def test_a_fourier_basis_is_factored(b, n, bins, sign, is_interleaved):
    basis = fourier_basis(n, bins, sign, is_interleaved)
    x = b.x(2, 1, 2 * n, free=[0, 2])
    y = b.conv(x, basis[:, None], b.weights(2 * bins), [Sweep(n // 2, 1, 3, 5)])
    names = b.work(b.elementwise("Mul", y, y))
    assert names.count("MatMul") == 2
    assert "Conv" not in names


@pytest.mark.parametrize("reader", ["Sign", "Reciprocal", "Floor", "Sqrt", "Abs"])
def test_a_basis_stays_if_its_zeros_may_matter(b, reader):
    """Even a harmless Abs leaves the program, and anything may follow."""
    y = b.linear(b.x(3, 256), fourier_basis(256, 129))
    b.program.outputs.append(LastOutput(b.elementwise(reader, y)))
    assert [each.operation.name for each in optimize(b.program).instructions] == ["Linear", reader]


def test_a_basis_is_factored_ahead_of_trained_weights(b):
    y = b.elementwise("Relu", b.linear(b.x(3, 256), fourier_basis(256, 129)))
    assert b.work(b.linear(y, b.weights(4, 258)), spoilers=[np.nan]).count("MatMul") == 2


@pytest.mark.parametrize(("n", "error"), [(256, 1e-5), (256, np.nan), (32, 0), (251, 0)])
def test_a_basis_that_is_off_or_does_not_pay_stays(b, n, error):
    basis = fourier_basis(n, n // 2 + 1)
    basis[-3, 7] += error
    y = b.linear(b.x(n), basis)
    assert b.optimized(b.elementwise("Mul", y, y)) == ["Linear", "Mul"]


def mirrored(b, signs, taps):
    filters = b.weights(len(signs), taps)
    return filters + np.array(signs, "f")[:, None] * filters[:, ::-1]


@pytest.mark.parametrize("taps", [64, 251])
@pytest.mark.parametrize("signs", [[1] * 32, [-1] * 40 + [1] * 40, [1, -1] * 32])
def test_symmetric_filters_fold(b, taps, signs):
    x = b.x(2, 1, 301, free=[0, 1, 2])
    y = b.conv(x, mirrored(b, signs, taps)[:, None], b.weights(len(signs)), [Sweep(10)])
    assert b.work(y, spoilers=[np.nan]).count("Linear") == len(set(signs))
    assert b.made_by("Linear").operands[1].shape[1] == (taps + 1) // 2


def test_a_nan_on_a_middle_tap_of_zero_is_passed_on(b):
    assert b.work(b.linear(b.x(65), mirrored(b, [-1] * 32, 65))) == ["Sub", "Linear"]


@pytest.mark.parametrize(("count", "taps", "error"), [(8, 99, 0), (40, 9, 0), (40, 99, 1e-6)])
def test_filters_that_are_few_short_or_not_exact_stay(b, count, taps, error):
    filters = mirrored(b, [1] * count, taps)
    filters[3, 2] += error
    assert b.optimized(b.linear(b.x(taps), filters)) == ["Linear"]
