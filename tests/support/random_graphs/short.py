"""Steps over inputs that are shorter than their windows, or have an empty axis or batch."""

import numpy as np

from random_graphs.forms import recurrence

CHANNELS = 3


def _pool(dice, b, x):
    size = dice.number(2, 5)
    window = {"kernel_shape": [size], "strides": [dice.pick(1, 2, size)]}
    window["ceil_mode"] = dice.pick(0, 0, 1)
    if dice.chance(0.4):
        window["pads"] = [dice.number(0, size - 1), dice.number(0, size - 1)]
    if dice.chance(0.3):
        return b.MaxPool(x, **window)
    return b.AveragePool(x, count_include_pad=dice.number(0, 1), **window)


def _layer(dice, b, x):
    """It takes and gives [rows, CHANNELS, any length]."""
    filters, bias = dice.normal(CHANNELS, CHANNELS, 3, scale=0.3), dice.normal(CHANNELS)
    return dice.call(
        lambda: _pool(dice, b, x),
        lambda: _pool(dice, b, x),
        lambda: _pool(dice, b, x),
        lambda: b.Conv(x, filters, bias, pads=[dice.number(0, 2), dice.number(0, 2)]),
        lambda: b.ConvTranspose(x, filters, bias, strides=[dice.number(1, 2)]),
        lambda: b.Slice(x, [dice.number(-2, 2)], [dice.pick(-1, 2, 99)], [2]),
        lambda: b.Pad(x, [0, 0, dice.number(0, 2), 0, 0, dice.number(0, 1)]),
        lambda: b.Concat(x, b.Neg(x), axis=dice.pick(0, 2)),
        lambda: b.Reshape(x, dice.pick([0, CHANNELS, -1], [-1, CHANNELS, 1], [0, 0, 0])),
        lambda: b.Reshape(b.Flatten(x), b.Shape(x), allowzero=dice.number(0, 1)),
        lambda: b.Softmax(x, axis=dice.number(0, 2)),
        lambda: b.ReduceSum(x, [dice.pick(0, 2)]),
        lambda: dice.op(b, "ReduceMean", "ReduceMax", "ReduceL2")(x, axes=[dice.pick(0, 2)]),
        lambda: b.Mul(b.MatMul(x, b.Transpose(x, perm=[0, 2, 1])), 0.2),
        lambda: b.Add(x, b.Sin(b.Cast(b.Range(0, b.length(x, 2), 1), to=1))),
    )


def draw(dice):
    def step(b, position, x, h):
        y = b.Tanh(b.Add(x, h))
        following = b.Tanh(b.Mul(b.ReduceSum(y, [0, 2]), 0.03))
        for _ in range(dice.number(1, 3)):
            y = _layer(dice, b, y)
        return following, y

    sizes = [(2, 9), (1, 1), (1, 2), (2, 3), (1, 4), (0, 5), (2, 0)]
    variants = [{"shape": (rows, CHANNELS, length)} for rows, length in sizes]
    state = np.full((1, CHANNELS, 1), 0.25, np.float32)
    return recurrence(dice, step, lambda shape: [dice.normal(*shape)], [state], variants=variants)
