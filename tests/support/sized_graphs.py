"""Seeded graphs whose work follows from free sizes. Each maker returns a model and many feeds."""

import math

import numpy as np

from graphs import Graph

SIZES = 0, 1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 19, 24, 31, 32, 33, 47, 70
END = 2**63 - 1
CALLS = 10


def _stepped(dice, step, shape, draw_entry):
    """Return a Scan of ``step(b, x)``, which a policy of profit does not leave to ORT."""
    g = Graph()
    x = g.input("x", np.zeros((), np.float32), ["steps", *shape])
    _, y = g.scan(lambda b, h, x: [b.Sin(h), step(b, x)], [dice.normal(1)], [x])
    feed_sets = []
    for _ in range(CALLS):
        entry = draw_entry()
        feed_sets.append({"x": np.stack([entry, -entry, entry / 2][: dice.pick(1, 1, 1, 2, 3)])})
    return g.model(y, opset=19), feed_sets


def _activated(dice, b, x):
    return dice.call(
        lambda: x,
        lambda: b.Relu(x),
        lambda: b.LeakyRelu(x, alpha=0.25),
        lambda: b.Clip(x, dice.pick(0.0, -0.5), dice.pick(6.0, 0.25)),
        lambda: b.HardSwish(x),
        lambda: b.Div(b.Mul(x, b.Clip(b.Add(x, 3.0), 0.0, 6.0)), 6.0),
    )


def _window_layer(dice, b, x, channels, rank):
    """Return a convolution or a pool of x, and its channels."""
    op = dice.pick("Conv", "Conv", "Conv", "ConvTranspose", "MaxPool", "AveragePool")
    kernel = [dice.pick(1, 2, 3, 3, 3, 5, 9, *[70] * (rank == 1)) for _ in range(rank)]
    kernel = [9] * rank if dice.chance(0.05) else kernel
    attributes = {"kernel_shape": kernel, "strides": [dice.pick(1, 1, 2, 3) for _ in kernel]}
    if dice.chance(0.25):
        attributes["auto_pad"] = dice.pick("SAME_UPPER", "SAME_LOWER", "VALID")
    else:
        beyond = 1 if op == "Conv" else -1
        attributes["pads"] = [dice.pick(k // 2, dice.number(0, k + beyond)) for k in kernel * 2]
        attributes["dilations"] = [dice.pick(1, 1, 2, 3) for _ in kernel]
    if op.endswith("Pool"):
        attributes["ceil_mode"] = dice.number(0, 1) * ("pads" in attributes)
        if op == "AveragePool":
            attributes["count_include_pad"] = dice.number(0, 1)
        return getattr(b, op)(x, **attributes), channels
    groups = dice.pick(1, 1, channels, math.gcd(channels, 4))
    inputs = channels // groups
    outputs = dice.pick(1, 1, 1, 2) if inputs == 1 < groups else dice.pick(1, 3, 8, 16, 19)
    sizes = (groups * outputs, inputs) if op == "Conv" else (channels, outputs)
    weights = dice.normal(*sizes, *kernel, scale=(inputs * math.prod(kernel)) ** -0.5)
    bias = [dice.normal(groups * outputs)] * dice.number(0, 1)
    return getattr(b, op)(x, weights, *bias, group=groups, **attributes), groups * outputs


def windows(dice):
    """Convolutions and pools with activations, on pictures that may hold NaN or infinity."""
    rank, first = dice.number(1, 2), dice.pick(1, 3, 4, 8, 9, 16, 20)

    def step(b, x):
        channels = first
        for _ in range(dice.number(1, 3)):
            x, channels = _window_layer(dice, b, x, channels, rank)
            x = _activated(dice, b, x)
        return x

    def entry():
        lengths = [dice.pick(*SIZES, first, *[150, 301] * (rank == 1)) for _ in range(rank)]
        x = dice.normal(dice.pick(1, 1, 1, 2, 3), first, *lengths)
        if x.size and dice.chance(0.2):
            x.flat[dice.number(0, x.size - 1)] = dice.pick(np.nan, np.inf, -np.inf)
        return x

    return _stepped(dice, step, ["rows", first, *["height", "width"][:rank]], entry)


def _number_from_sizes(dice, b, x, depth=2):
    """Return an int64 of shape [1]."""
    axis = dice.number(0, 1)
    size = b.Shape(x, start=axis, end=axis + 1)
    if depth == 0 or dice.chance(0.2):
        return size
    n, k = _number_from_sizes(dice, b, x, depth - 1), [dice.pick(1, 2, 3, 4, 7, -2, -3)]
    return dice.call(
        lambda: dice.op(b, "Add", "Sub", "Div", "Mod", "Min", "Max")(n, k),
        lambda: dice.op(b, "Add", "Sub", "Min", "Max")(n, size),
        lambda: dice.op(b, "Div", "Mod")(b.Mul(n, k), b.Add(size, [1])),
        lambda: dice.op(b, "Neg", "Abs")(n),
        lambda: b.Where(dice.op(b, "Less", "Equal", "Greater")(n, size), n, k),
        lambda: b.Cast(b.Ceil(b.Mul(b.Cast(n, to=1), 0.75)), to=7),
        lambda: b.Cast(b.Cast(n, to=6), to=7),
    )


def _moved(dice, b, x):
    """Return another matrix. Its arguments follow from the sizes of x."""
    axis = dice.number(0, 1)

    def number():
        return _number_from_sizes(dice, b, x)

    def padded():
        amounts = b.Concat(b.Mod(number(), [5]), b.Mod(number(), [3]), axis=0)
        return b.Pad(x, amounts, "", [axis], mode=dice.pick("constant", "constant", "edge"))

    def folded():
        width = [dice.pick(2, 3, 4)]
        missing = b.Mod(b.Neg(b.Shape(x, start=1)), width)
        whole = b.Pad(x, b.Concat([0, 0, 0], missing, axis=0))
        return b.Reshape(whole, [-1, *width])

    def ramp():
        return b.Range(0, b.length(x, 1), 1)

    return dice.call(
        lambda: b.Slice(x, number(), [END], [axis], [dice.pick(1, 1, 2)]),
        lambda: b.Slice(x, [dice.number(-3, 1)], number(), [axis]),
        lambda: b.Slice(x, number(), number(), [axis], [dice.pick(1, -1, 3, -2)]),
        padded,
        folded,
        lambda: b.Reshape(x, b.Gather(b.Shape(x), [1, 0])),
        lambda: b.Transpose(x),
        lambda: b.Concat(x, b.Slice(x, [0], number(), [axis]), axis=axis),
        lambda: b.Add(x, b.Sin(b.Cast(ramp(), to=1))),
        lambda: b.Where(b.Less(ramp(), number()), x, 0.5),
        lambda: b.Gather(x, b.Range(0, b.Squeeze(number()), 2), axis=axis),
        lambda: b.Gather(x, number(), axis=axis),
        lambda: b.Add(x, b.Sin(b.Cast(number(), to=1))),
        lambda: b.Clip(b.MatMul(x, b.Transpose(x)), -2.0, b.Cast(b.length(x), to=1)),
        lambda: b.Expand(b.ReduceSum(x, [0]), b.Concat(b.Abs(number()), [1], axis=0)),
        lambda: b.Sub(x, dice.op(b, "ReduceMean", "ReduceMax")(x, [axis])),
        lambda: b.Softmax(x, axis=axis),
        lambda: b.CumSum(x, axis),
    )


def moves(dice):
    """Slices, pads, reshapes, ranges and casts whose arguments follow from sizes."""

    def step(b, x):
        for _ in range(dice.number(1, 4)):
            x = _moved(dice, b, x)
        return x

    def entry():
        return dice.normal(dice.pick(*SIZES), dice.pick(*SIZES))

    return _stepped(dice, step, ["rows", "columns"], entry)


def attend(b, x, cache):
    weights = b.Softmax(b.MatMul(x, b.Transpose(cache, perm=[1, 0])))
    return b.Tanh(b.MatMul(weights, cache))


def growing(dice):
    """A loop that attends to a state which grows, maybe up to a limit or in an inner loop too."""
    width, g = dice.pick(1, 3, 16, 20), Graph()
    xs = g.input("xs", dice.normal(1), ["steps", "rows", width])
    start = g.input("start", dice.normal(1), ["past", width])

    def grown(b, cache, x):
        joined = b.Concat(*[cache, x][:: dice.pick(1, 1, -1)], axis=0)
        return dice.call(
            lambda: joined,
            lambda: joined,
            lambda: b.Slice(joined, [-dice.pick(1, 4, 9)], [END], [0]),
            lambda: b.Slice(joined, [0], [dice.pick(3, 8)], [0]),
            lambda: b.Slice(joined, [1], [END], [0]),
            lambda: b.Pad(b.Sin(joined), [0, 0, 1, 0]),
        )

    def step(b, i, cache):
        x = b.Gather(xs, i)
        cache = grown(b, cache, x)
        if dice.chance(0.25):
            (cache,) = b.loop(lambda c, _, kept: [True, grown(c, kept, x)], 2, [cache], 0)
        goes_on = b.Less(b.length(cache), 14) if dice.chance(0.25) else True
        return goes_on, cache, b.ReduceSum(attend(b, x, cache), [0], keepdims=0)

    cache, ys = g.loop(step, g.length(xs), [start])
    # These fold to wrong constants if the compiler takes the state to keep its shape.
    sizes = g.Concat(g.Shape(cache), g.Sub(g.Shape(cache), g.Shape(start)), axis=0)
    feed_sets = [
        {
            "xs": dice.normal(dice.pick(0, 1, 2, 3, 7, 20), dice.pick(1, 1, 2, 3), width),
            "start": dice.normal(dice.pick(0, 1, 2, 3, 9, width), width),
        }
        for _ in range(CALLS)
    ]
    return g.model(cache, ys, sizes, g.Sin(g.Concat(cache, start, axis=0))), feed_sets


MAKERS = {"windows": windows, "moves": moves, "growing": growing}
