"""Seeded random nodes at awkward sizes, each as a program of its own, against stock ORT."""

from collections import Counter

import numpy as np
import pytest

import stateful_cases
from graphs import Graph
from helpers import assert_close, enabled, stock
from internals import as_one_program
from node_cases import ORT_ERRORS
from ort_recurrent.compiler.graph.nodes import Declined
from samples import SIZES, Sample

CASES_OF_EACH = 80
MAKERS = []


def case(make):
    MAKERS.append(make)
    return make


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


@case
def linear_attention(g):
    g.opset, domain = g.pick((27, {}), (21, stateful_cases.ORTS))
    return stateful_cases.linear_attention(g, domain)


@case
def causal_conv(g):
    g.opset, domain = g.pick((27, {}), (21, stateful_cases.ORTS))
    return stateful_cases.causal_conv(g, domain)


def by_heads(g, is_packed, batch, heads, tokens, size):
    if is_packed:
        return g.data(batch, tokens, heads * size, fixed=[2])
    return g.data(batch, heads, tokens, size, fixed=[1, 3])


@case
def attention(g):
    g.opset = g.pick(23, 24, 25)
    batch, groups, queries, keys = g.pick(1, 2), g.pick(1, 2), g.pick(1, 3, 9), g.pick(1, 3, 9)
    heads, size, width, is_packed = groups * g.pick(1, 3), g.pick(4, 16), g.pick(3, 16), g.maybe()
    inputs = [by_heads(g, is_packed, batch, heads, queries, size)]
    inputs += [by_heads(g, is_packed, batch, groups, keys, each) for each in (size, width)]
    earlier = g.pick(None, None, 0, 1, 20)
    total = keys + (earlier or 0)
    shape = g.pick((), (g.pick(1, heads),), (g.pick(1, batch), g.pick(1, heads)))
    mask = g.random(*shape, queries, total)
    mask = g.pick(None, mask, mask > -0.2, np.where(mask > -0.2, mask, -np.inf).astype("f"))
    inputs.append("" if mask is None else g.data(*mask.shape, values=mask))
    if earlier is not None:
        inputs += [by_heads(g, False, batch, groups, earlier, each) for each in (size, width)]
    elif g.opset > 23 and g.maybe():
        inputs += ["", "", g.data(batch, values=g.rng.integers(0, keys + 1, batch))]
    attributes = g.some(is_causal=1, scale=0.3, softcap=2.0)
    attributes |= {"q_num_heads": heads, "kv_num_heads": groups} if is_packed else {}
    return g.Attention(*inputs, outputs=1 if earlier is None else 3, **attributes)


@case
def rotary_embedding(g):
    g.opset = 23
    batch, heads, tokens, size = g.pick(1, 2), g.pick(1, 3), g.pick(1, 4), g.pick(2, 8, 36)
    is_packed, turned = g.maybe(), g.pick(size, 2)
    attributes = g.some(interleaved=1) | ({"num_heads": heads} if is_packed else {})
    attributes |= {"rotary_embedding_dim": turned} if turned < size else {}
    inputs = [by_heads(g, is_packed, batch, heads, tokens, size)]
    if g.maybe():
        inputs += [g.data(batch, tokens, turned // 2, fixed=[2]) for _ in "cs"]
    else:
        inputs += [g.weights(9, turned // 2) for _ in "cs"]
        inputs.append(g.data(batch, tokens, values=g.rng.integers(0, 9, (batch, tokens))))
    return g.RotaryEmbedding(*inputs, **attributes)


@case
def tensor_scatter(g):
    g.opset, shape = 24, g.sizes(g.pick(2, 3, 4), 8)
    axis, mode = int(g.rng.integers(1, len(shape))), g.pick("linear", "circular")
    count = int(g.rng.integers(1, shape[axis] + 1))
    inputs = [g.data(*shape), g.data(*shape[:axis], count, *shape[axis + 1 :])]
    if g.pick(0, 1, 1):
        last = shape[axis] - count if mode == "linear" else 30
        inputs.append(g.data(shape[0], values=g.rng.integers(0, last + 1, shape[0])))
    return g.TensorScatter(*inputs, axis=g.pick(axis, axis - len(shape)), mode=mode)


@case
def scatter_at_run_time(g):
    shape = g.sizes(g.pick(1, 2, 4), 8)
    depth, order = int(g.rng.integers(1, len(shape) + 1)), g.rng.permutation(len(shape))
    places = g.rng.permutation(np.prod(shape[:depth]))[: g.pick(0, 1, 5)]
    indices = np.stack(np.unravel_index(places, shape[:depth]), -1) - g.maybe() * np.array(
        shape[:depth]
    )
    x = g.Transpose(g.data(*np.array(shape)[np.argsort(order)].tolist()), perm=order.tolist())
    given = g.data(*indices.shape, fixed=[1], values=indices)
    return g.ScatterND(x, given, g.data(len(places), *shape[depth:]))


@case
def gather_runs(g):
    rows, size, length = g.pick(1, 5), 40, g.pick(8, 17, 40)
    indices = g.rng.integers(0, size - length + 1, (rows, 1)) + np.arange(length)
    indices[-1, -1] -= g.pick(0, 0, 1, size)  # then it is no run
    x = (
        g.Transpose(g.data(size, rows, fixed=[0, 1]))
        if g.maybe()
        else g.data(rows, size, fixed=[0, 1])
    )
    return g.GatherElements(x, indices, axis=1)


@case
def narrow_transpose(g):
    shape = g.pick([g.pick(2, 3), g.pick(7, 16, 37)], [g.pick(7, 16, 37), g.pick(2, 3)])
    return g.Transpose(g.data(g.pick(1, 2), *shape), perm=[0, 2, 1])


@case
def log_add_exp(g):
    a, b = (g.data(*shape, values=g.random(*shape, scale=12)) for shape in [(3, 17), (17,)])
    powers = g.Exp(g.Neg(g.Abs(g.Sub(*g.pick((a, b), (b, a), (a, a))))))
    return g.Add(g.Max(a, b), g.Log(g.Add(g.pick(1.0, 1.0, 2.0), powers)))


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
