"""Seeded random nodes at awkward sizes, each as a program of its own, against stock ORT."""

from collections import Counter

import numpy as np
import pytest

from graphs import Graph
from helpers import assert_close, enabled, stock
from internals import as_one_program
from node_cases import ORT_ERRORS
from ort_recurrent.compiler.graph.nodes import Declined

SIZES = [1, 2, 3, 5, 7, 8, 17, 33]
CASES_OF_EACH = 80
MAKERS = []


def case(make):
    MAKERS.append(make)
    return make


class Sample(Graph):
    opset = 21

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def maybe(self):
        return bool(self.rng.integers(2))

    def numbers(self, count, low, high):
        return self.rng.integers(low, high + 1, count).tolist()

    def sizes(self, count, largest=33):
        return [self.pick(*(size for size in SIZES if size <= largest)) for _ in range(count)]

    def data(self, *shape, fixed=(), values=None):
        """Add an input. Each axis is free half of the time, unless it is among ``fixed``."""
        declared = [n if i in fixed or self.maybe() else None for i, n in enumerate(shape)]
        values = self.random(*shape, scale=1) if values is None else values
        return self.input(f"x{len(self.feeds)}", values, declared)

    def some(self, **attributes):
        return {name: value for name, value in attributes.items() if self.maybe()}

    def sliding(self, count):
        """Return a kernel's sizes, and the attributes that say how it moves."""
        kernel = self.numbers(count, 1, 5)
        moves = self.some(strides=self.numbers(count, 1, 3), dilations=self.numbers(count, 1, 3))
        pads = [int(self.rng.integers(size)) for size in kernel * 2]
        padding = self.pick("SAME_UPPER", "SAME_LOWER", "VALID")
        return kernel, moves | self.pick({}, {"pads": pads}, {"pads": pads}, {"auto_pad": padding})


def convolution(g, transposed):
    count, groups = g.pick(1, 2), g.pick(1, 1, 2, 3, 17)
    inputs, outputs = g.pick(1, 1, 2, 5, 9), g.pick(1, 1, 3, 8, 17)
    kernel, attributes = g.sliding(count)
    if "pads" in attributes and g.maybe():
        attributes["pads"] = g.numbers(2 * count, 0, 6)
    x = g.data(g.pick(1, 2, 5), groups * inputs, *g.sizes(count))
    leading = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    parameters = [g.weights(*leading, *kernel), g.pick("", g.weights(groups * outputs))]
    return [x, *parameters], attributes | {"group": groups}


@case
def conv(g):
    inputs, attributes = convolution(g, transposed=False)
    return g.Conv(*inputs, **attributes)


@case
def conv_transpose(g):
    inputs, attributes = convolution(g, transposed=True)
    if "strides" in attributes and g.maybe():
        attributes["output_padding"] = [int(g.rng.integers(s)) for s in attributes["strides"]]
    return g.ConvTranspose(*inputs, **attributes)


@case
def conv_transpose_to_a_shape(g):
    length, stride, size = g.pick(*SIZES), g.pick(1, 2, 3), g.pick(3, 4, 5)
    wanted = (length - 1) * stride + size - g.pick(0, 1, 2)
    attributes = g.some(auto_pad=g.pick("SAME_UPPER", "SAME_LOWER"))
    x, weights = g.data(2, 3, length, fixed=[2]), g.weights(3, 2, size)
    return g.ConvTranspose(x, weights, strides=[stride], output_shape=[wanted], **attributes)


def pool(g, op, **more):
    count = g.pick(1, 2)
    kernel, attributes = g.sliding(count)
    g.opset = g.pick(19, 22) if "dilations" in attributes else g.pick(11, 19, 22)
    x = g.data(g.pick(1, 3), g.pick(1, 5, 17), *g.sizes(count))
    return getattr(g, op)(x, kernel_shape=kernel, **attributes, **g.some(ceil_mode=1, **more))


@case
def max_pool(g):
    return pool(g, "MaxPool")


@case
def average_pool(g):
    return pool(g, "AveragePool", count_include_pad=1)


@case
def global_pool(g):
    return g.pick(g.GlobalAveragePool, g.GlobalMaxPool)(g.data(*g.sizes(g.pick(3, 4, 5), 8)))


@case
def pad(g):
    shape = g.sizes(g.pick(1, 2, 3), 17)
    axes = g.rng.permutation(len(shape))[: g.pick(1, 2, 3)] - g.pick(0, len(shape))
    pads = g.numbers(2 * len(axes), g.pick(0, 0, -2), g.pick(1, 2, 9))
    mode = g.pick("constant", "reflect", "edge", "wrap")
    return g.Pad(g.data(*shape), pads, g.pick("", 1.5), axes, mode=mode)


@case
def channel_normalization(g):
    groups, each = g.pick(1, 2, 3), g.pick(1, 2, 7)
    channels, op = groups * each, g.pick("Instance", "Group", "Batch")
    x = g.data(g.pick(1, 3), channels, *g.sizes(g.pick(1, 2), 17), fixed=[1] * (op == "Group"))
    scale, bias, mean = (g.weights(channels) for _ in range(3))
    if op == "Instance":
        return g.InstanceNormalization(x, scale, bias, epsilon=0.01)
    if op == "Group":
        return g.GroupNormalization(x, scale, bias, num_groups=groups, epsilon=0.01)
    return g.BatchNormalization(x, scale, bias, mean, np.abs(g.random(channels)), epsilon=0.01)


@case
def layer_normalization(g):
    shape, g.opset = g.sizes(g.pick(1, 2, 3)), 23
    axis = int(g.rng.integers(len(shape)))
    x, scale = g.data(*shape, fixed=range(axis, 3)), g.weights(*shape[axis:])
    if g.maybe():
        return g.RMSNormalization(x, scale, axis=axis, epsilon=0.01)
    bias = g.pick([], [g.weights(*shape[axis:])])  # ORT crashes on an empty name here
    return g.LayerNormalization(x, scale, *bias, axis=axis, epsilon=0.01, outputs=g.pick(1, 3))


@case
def lp_normalization(g):
    shape = g.sizes(2)
    values = g.random(*shape) * (g.random(shape[0], 1) > 0)
    return g.LpNormalization(g.data(*shape, values=values), axis=g.pick(0, -1), p=g.pick(1, 2))


@case
def resize(g):
    shape, factors = [2, 3, *g.sizes(2, 17)], [1, 1, *g.numbers(2, 1, 5)]
    mode = g.pick("nearest", "linear")
    g.opset = g.pick(9, 10, 13, 19, 19, 19)
    x, scales = g.data(*shape), np.array(factors, np.float32)
    if g.opset < 11:
        return (g.Upsample if g.opset == 9 else g.Resize)(x, scales, mode=mode)
    attributes = g.some(
        nearest_mode=g.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
        coordinate_transformation_mode=g.pick(
            "asymmetric", "pytorch_half_pixel", "align_corners", "half_pixel_symmetric"
        ),
    )
    target = g.pick([scales], ["", g.Mul(g.Shape(x), factors)])
    return g.Resize(x, "", *target, mode=mode, **attributes)


@case
def resize_to_any_size(g):
    g.opset, count = g.pick(11, 13, 19), g.pick(1, 2)
    shape, sizes = [2, 3, *g.sizes(count)], g.numbers(count, 2, 40)
    x = g.data(*shape, fixed=range(2, len(shape)))
    attributes = g.some(
        mode="linear",
        nearest_mode=g.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
        coordinate_transformation_mode=g.pick("asymmetric", "pytorch_half_pixel", "align_corners"),
    )
    wanted, none = g.Concat(g.Slice(g.Shape(x), [0], [2]), sizes, axis=0), g.weights(0)
    return g.Resize(x, none, none, wanted, **attributes)


@case
def scatter_block(g):
    shape = g.sizes(g.pick(1, 2, 3), 8)
    depth = int(g.rng.integers(len(shape))) + 1
    spans = [np.arange(*sorted(g.rng.choice(n + 1, 2, replace=False))) for n in shape[:depth]]
    indices = np.stack(np.meshgrid(*spans, indexing="ij"), -1)
    indices = g.pick(indices, indices - shape[:depth], indices.reshape(-1, depth))
    updates = g.data(*indices.shape[:-1], *shape[depth:], fixed=range(indices.ndim - 1))
    return g.ScatterND(g.data(*shape, fixed=range(depth)), indices, updates)


@case
def scatter_anywhere(g):
    shape = g.sizes(g.pick(1, 2, 3), 8)
    depth = int(g.rng.integers(len(shape))) + 1
    points = g.rng.permutation(np.argwhere(np.ones(shape[:depth])))[: g.pick(1, 2, 5, 99)]
    updates = g.data(len(points), *shape[depth:], fixed=[0])
    indices = g.pick(points, points - shape[:depth])
    return g.ScatterND(g.data(*shape, fixed=range(depth)), indices, updates)


@case
def scatter_elements(g):
    shape = g.sizes(g.pick(1, 2, 3), 8)
    axis, every = int(g.rng.integers(-len(shape), len(shape))), range(len(shape))
    size = shape[axis]
    places = g.pick(np.arange(size), g.rng.permutation(size), np.arange(-size, 0))
    places = places[g.rng.integers(size) :][: g.pick(1, 2, 9)]
    indices = np.moveaxis(np.tile(places, (*np.delete(shape, axis), 1)), -1, axis)
    # The last two do not write whole entries.
    indices = g.pick(*[indices] * 6, indices[..., :1], g.rng.permuted(indices, axis=axis))
    x, updates = g.data(*shape, fixed=every), g.data(*indices.shape, fixed=every)
    return g.ScatterElements(x, indices.astype(g.pick(np.int32, np.int64)), updates, axis=axis)


@case
def triangle(g):
    shape = g.sizes(g.pick(2, 3, 4), 8)
    values = g.random(*shape, scale=9)
    x = g.data(*shape, values=g.pick(values, values.astype(np.int64), values > 0))
    return g.Trilu(x, *g.pick([], g.numbers(1, -4, 4)), **g.some(upper=g.pick(0, 1)))


@case
def short_time_transform(g):
    length, step = g.pick(2, 4, 7, 16, 20, 128, 256), g.pick(1, 3, 16, 160)
    shape = [g.pick(1, 3), length + g.pick(0, 1, 40, 330), *g.pick([], [1])]
    x, window = g.data(*shape, fixed=[2], values=g.random(*shape, scale=0.02)), g.weights(length)
    framing = g.pick([window], [window, length], ["", length])
    return g.STFT(x, step, *framing, **g.some(onesided=g.pick(0, 1)))


@case
def fourier_transform(g):
    g.opset, length = g.pick(17, 20), g.pick(2, 4, 7, 16, 20, 128, 256)
    inverse, onesided = g.pick(0, 1), g.pick(0, 1)
    shape = [*g.sizes(g.pick(2, 3), 3), 1 + inverse if onesided else g.pick(1, 2)]
    axis = int(g.rng.integers(len(shape) - 1))
    shape[axis] = length // 2 + 1 if inverse and onesided else length + g.pick(0, 0, -1, 3)
    values = g.random(*shape, scale=1 if inverse else 0.01)
    x = g.data(*shape, fixed=[axis, len(shape) - 1], values=values)
    given, axis = g.pick(length, length, ""), g.pick(axis, axis - len(shape))
    if g.opset < 20:
        return g.DFT(x, given, axis=axis, inverse=inverse, onesided=onesided)
    return g.DFT(x, given, axis, inverse=inverse, onesided=onesided)


@case
def gather(g):
    shape = g.sizes(g.pick(1, 2, 3), 17)
    axis = int(g.rng.integers(len(shape)))
    size = shape[axis]
    scattered = g.rng.integers(-size, size, g.pick((), (1,), (4,), (2, 3)))
    indices = g.pick(scattered, np.arange(size)[:: g.pick(1, 2, -1)], np.arange(-1, size))
    return g.Gather(g.data(*shape), indices, axis=axis)


EQUATIONS = [
    *("btgi,gih->btgh", "i, j -> i j", "bij,bjk->bik", "ij,jk", "...ij,...jk->...ik", "bi,bi->b"),
    *("ijk->kj", "ij->", "bhd,bhde->bhe", "ab,bc,cd->da", "abc,cb->a", "i,i", "ab,cd->db", "bA"),
    *("gih,bgi->hgb", "bgij,gijhk->bghk", "ij,ij->ij", "...i,i->..."),
]


@case
def einsum(g):
    equation = g.pick(*EQUATIONS)
    terms = equation.replace(" ", "").replace("...", "XY").partition("->")[0].split(",")
    sizes = {letter: g.pick(1, 2, 3, 5, 9) for letter in sorted(set("".join(terms)))}
    shapes = [[1 if g.rng.random() < 0.1 else sizes[c] for c in term] for term in terms]
    variable = g.rng.integers(len(terms))
    inputs = [
        (g.data if index == variable or g.maybe() else g.weights)(*shape)
        for index, shape in enumerate(shapes)
    ]
    return g.Einsum(*inputs, equation=equation)


@case
def product_of_depth_one(g):
    left, right = [*g.sizes(g.pick(1, 2), 8), 1], [1, g.pick(*SIZES)]
    return g.MatMul(g.data(*left), g.pick(g.data, g.weights)(*right))


@case
def tile(g):
    shape = g.sizes(g.pick(1, 2, 3), 7)
    x = g.data(*shape)
    return g.Tile(x, g.pick(g.numbers(len(shape), 1, 3), g.Shape(x)))


@case
def blocks(g):
    side, (rows, channels, height, width) = g.pick(1, 2, 3), g.sizes(4, 5)
    if g.maybe():
        return g.SpaceToDepth(g.data(rows, channels, height * side, width * side), blocksize=side)
    x = g.data(rows, channels * side * side, height, width)
    return g.DepthToSpace(x, blocksize=side, mode=g.pick("DCR", "CRD"))


@case
def arg_extreme(g):
    shape, axis = g.sizes(3, 8), g.pick(0, 1, 2)
    values = g.rng.choice(np.array([-np.inf, -1, 0, 0, 2, np.inf], np.float32), shape)
    attributes = g.some(keepdims=0, select_last_index=1)
    x = g.data(*shape, fixed=[axis], values=values)
    return g.pick(g.ArgMax, g.ArgMin)(x, axis=axis, **attributes)


@case
def integer_arithmetic(g):
    dtype, count = g.pick(np.int32, np.int64), g.pick(*SIZES)
    largest = np.iinfo(dtype).max
    a = g.data(count, values=g.rng.integers(-largest, largest, count, dtype))
    divisors = g.rng.integers(2, g.pick(9, largest), count, dtype) * g.pick(1, -1)
    b = g.data(count, values=divisors)
    op = g.pick("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Less", "Equal")
    return getattr(g, op)(g.pick(g.Neg, g.Abs, g.Identity)(a), b)


@case
def atan_and_fmod(g):
    shape = g.sizes(2)
    x = g.data(*shape, values=g.random(*shape, scale=g.pick(0.01, 1, 1000)))
    return g.pick(g.Atan(x), g.Mod(x, g.data(shape[1]), fmod=1))


@case
def shape_arithmetic(g):
    x = g.data(*g.sizes(3, 8))
    first, second, third = (g.Gather(g.Shape(x), [axis]) for axis in range(3))
    half, longer = g.Div(g.Add(third, 1), 2), g.Max(first, second)
    options = [
        lambda: g.Reshape(x, g.Concat(g.Mul(first, third), second, axis=0)),
        lambda: g.Reshape(x, g.Concat([0], [-1], g.Sub(g.Mul(third, 2), third), axis=0)),
        lambda: g.Slice(x, g.Sub(half, 1), g.Add(third, 3), [2]),
        lambda: g.Slice(x, g.Mod(g.Shape(x), 2), g.Min(g.Shape(x), 4)),
        lambda: g.Slice(x, g.Sub(third, 1), g.Neg(half), [-1], [-1]),
        lambda: g.Expand(x, g.Concat(longer, [1], [1], [1], axis=0)),
        lambda: g.Concat(x, g.ConstantOfShape(g.Concat(first, second, half, axis=0)), axis=2),
        lambda: g.Add(x, g.Cast(g.Range(0, g.Squeeze(third, [0]), 1), to=1)),
        lambda: g.Div(x, g.Cast(g.Size(x), to=1)),
    ]
    return g.pick(*options)()


def outcome(g, model):
    try:
        expected = stock(model).run(None, g.feeds)
    except ORT_ERRORS:
        return "not valid"
    try:
        compiled = as_one_program(model)
    except Declined:
        return "declined"
    actual = enabled(compiled).run(None, g.feeds)
    assert [array.dtype for array in actual] == [array.dtype for array in expected]
    if expected[0].dtype == np.float32:
        assert_close(actual, expected)
    else:
        np.testing.assert_array_equal(actual[0], expected[0], strict=True)
    return "equal"


@pytest.mark.parametrize("make", MAKERS)
def test_it_equals_stock_or_is_declined(make):
    counts, faults = Counter(), []
    for seed in range(CASES_OF_EACH):
        g = Sample(seed)
        results = make(g)
        last = g.nodes[-1]
        model = g.model(*([results] if isinstance(results, str) else results), opset=g.opset)
        try:
            counts[outcome(g, model)] += 1
        except (AssertionError, *ORT_ERRORS) as error:
            attributes = {a.name: list(a.ints) or a.s or a.i for a in last.attribute}
            shapes = [value.shape for value in (*g.feeds.values(), *g.constants.values())]
            faults.append(f"seed {seed}: opset {g.opset}, {attributes}, {shapes}: {error}")
    assert not faults, "\n".join(faults)
    assert counts["equal"] >= max(CASES_OF_EACH / 2, 2 * counts["declined"]), counts


@pytest.mark.parametrize(
    ("layer", "length"),
    [
        (lambda g, x: g.GlobalAveragePool(x), 0),
        (lambda g, x: g.GlobalMaxPool(x), 0),
        (lambda g, x: g.LayerNormalization(x, g.weights(4)), 1),
        (lambda g, x: g.LayerNormalization(x, g.weights(1), g.weights(4)), 1),
        (lambda g, x: g.STFT(g.Flatten(x), 2, "", 8), 2),
    ],
)
def test_a_free_size_that_stock_refuses_is_refused(layer, length):
    g = Graph()
    model = g.model(layer(g, g.input("x", g.random(2, 3, length), [2, 3, None])))
    for session in (stock(model), enabled(as_one_program(model))):
        with pytest.raises(ORT_ERRORS):
            session.run(None, g.feeds)
