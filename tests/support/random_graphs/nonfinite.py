"""Infinities and NaN in the input, through layers and cells.

There is no Max, Min or MaxPool, in which stock keeps or skips a NaN by its position. No value that
has been rounded multiplies another, since zero and nearly zero differ against an infinity.
"""

import numpy as np

from random_graphs.cells import add_cell
from random_graphs.forms import recurrence

ACTIVATIONS = [
    *("Abs", "Atan", "Elu", "Erf", "HardSigmoid", "LeakyRelu", "Neg", "Relu", "Selu", "Sigmoid"),
    *("Sin", "Softplus", "Softsign", "Tanh"),
]


def _layer(dice, b, x, width):
    def sparse(*shape):
        return dice.normal(*shape, scale=0.4) * dice.among([0, 1, 1], *shape)

    return dice.call(
        lambda: dice.op(b, *ACTIVATIONS)(x),
        lambda: dice.op(b, *ACTIVATIONS)(x),
        lambda: b.MatMul(x, dice.pick(sparse(width, width), np.eye(width, dtype=np.float32))),
        lambda: b.Conv(x, sparse(1, 1, 3), pads=[1, 1]),
        lambda: b.Mul(x, dice.pick(0.0, -1.0, sparse(width))),
        lambda: b.Add(x, dice.normal(width)),
        lambda: b.Sub(x, x),
        lambda: b.Clip(x, -2.0, 2.0),
        lambda: b.Where(dice.op(b, "IsNaN", "IsInf")(x), 0.25, x),
        lambda: b.Add(x, b.ReduceMean(x, axes=[-1])),
        lambda: b.AveragePool(x, kernel_shape=[3], pads=[1, 1]),
        lambda: b.Softmax(x),
    )


def draw(dice):
    width = dice.pick(3, 8, 19)
    shape = 1, 1, width

    def step(b, position, x, h, c):
        y = dice.call(
            lambda: b.Add(x, h),
            lambda: b.Where(b.Not(dice.op(b, "Less", "GreaterOrEqual")(x, 0.0)), x, h),
        )
        for _ in range(dice.number(1, 3)):
            y = _layer(dice, b, y, width)
        if dice.chance(0.35):
            return *add_cell(dice, b, y, width, width, (h, c))[1:], y
        return b.Mul(b.Tanh(dice.pick(y, c)), 0.5), b.Tanh(h), y

    def entries():
        x = dice.normal(*shape)
        for _ in range(dice.pick(0, 0, 0, 1, 1, 2)):
            x[0, 0, dice.number(0, width - 1)] = dice.pick(np.nan, np.inf, -np.inf)
        return [x]

    return recurrence(dice, step, entries, [dice.normal(*shape, scale=0.4) for _ in "hc"])
