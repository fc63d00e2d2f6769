"""Whole numbers through layers that keep them exact, ahead of ops that show any error.

Sums and products stay far below 2**24, with few bits after the point, so that every order of
operations gives the same. A quotient is exact, or far from any step of the op that reads it.
"""

import numpy as np

from random_graphs.forms import recurrence

MAGIC = 1.5 * 2**23  # adding this rounds to a whole number


class Exact:
    """Each method takes and gives [1, channels, length]."""

    def __init__(self, dice):
        self.dice, self.channels, self.length = dice, dice.pick(1, 2, 3, 7), dice.pick(3, 7, 12, 16)

    def per_channel(self, options):
        shape = self.dice.pick((), (), (self.channels, 1), (self.length,))
        return self.dice.among(options, *shape)

    def filters(self, inputs, size):
        taps = self.dice.whole(self.channels, inputs, size, most=2)
        mirrored = taps[..., ::-1]
        return self.dice.pick(taps, taps + mirrored, taps - mirrored, np.ones_like(taps))

    def product(self, b, x):
        dice, channels, length, size = (
            self.dice,
            self.channels,
            self.length,
            self.dice.pick(1, 3, 7),
        )
        matrix, pads = dice.whole(length, length, most=2), [size - 1, 0]
        bias = [dice.whole(channels)] * dice.number(0, 1)

        def gemm():
            rows = b.Gemm(b.Squeeze(x, [0]), matrix, dice.whole(length), alpha=dice.pick(1.0, 3.0))
            return b.Unsqueeze(rows, [0])

        return dice.call(
            lambda: b.MatMul(x, matrix),
            lambda: b.MatMul(dice.whole(channels, channels, most=2), x),
            lambda: b.Conv(x, self.filters(channels, size), *bias, pads=pads),
            lambda: b.Conv(x, self.filters(1, size), *bias, pads=pads, group=channels),
            lambda: b.ConvTranspose(x, self.filters(channels, 3), *bias, pads=[1, 1]),
            gemm,
        )

    def affine(self, b, x):
        dice = self.dice
        return dice.call(
            lambda: b.Mul(x, self.per_channel([3, 5, -7, 0.5, 0.25, -1, 0])),
            lambda: b.Div(x, self.per_channel([2, 4, -2])),
            lambda: dice.op(b, "Add", "Sub")(x, self.per_channel([1, -3, 0.5, 10])),
            lambda: b.Sub(self.per_channel([1, 0, 0.5]), x),
            lambda: dice.op(b, "Relu", "Neg", "Abs")(x),
        )

    def spread(self, b, value, x):
        return b.Expand(value, b.Shape(x))

    def quotient(self, b, x):
        dice, size = self.dice, self.dice.pick(3, 5, 6, 7)
        divisor = self.per_channel([3, 7, 7, 10, 41, -6, 49])
        window = {"kernel_shape": [size], "pads": [size - 1, 0]}
        return dice.call(
            lambda: x,
            lambda: b.Div(x, divisor),
            lambda: b.Div(x, divisor),
            lambda: b.Add(b.Div(x, divisor), self.per_channel([1, -2, 0.5])),
            lambda: b.Div(b.Mul(x, divisor), divisor),
            lambda: b.Mean(x, b.Abs(x), dice.whole(self.length)),
            lambda: self.spread(b, b.ReduceMean(x, axes=[dice.pick(1, 2)]), x),
            lambda: self.spread(b, b.GlobalAveragePool(x), x),
            lambda: b.AveragePool(x, count_include_pad=dice.number(0, 1), **window),
        )

    def stepwise(self, b, x):
        dice, level = self.dice, self.per_channel([0, 0, 1, -1, 2])
        compare = dice.op(b, "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Equal")
        return dice.call(
            lambda: dice.op(b, "Floor", "Ceil")(x),
            lambda: dice.op(b, "Floor", "Ceil", "Round", "Sign")(x),
            lambda: b.Cast(b.Cast(x, to=dice.pick(6, 7)), to=1),
            lambda: b.Cast(compare(x, level), to=1),
            lambda: b.Where(compare(x, level), 3.0, -1.0),
            lambda: b.Sub(b.Add(x, MAGIC), MAGIC),
            lambda: b.Floor(b.Sqrt(b.Abs(x))),
        )

    def place_of_extreme(self, b, x):
        """Ties are common, and are exact ones: all entries have one divisor."""
        dice = self.dice
        place = dice.op(b, "ArgMax", "ArgMin")(
            b.Div(x, dice.pick(1.0, 3.0, 7.0)),
            axis=dice.pick(1, 2),
            select_last_index=dice.number(0, 1),
        )
        return self.spread(b, b.Cast(place, to=1), x)

    def sign_of_norm(self, b, x):
        centred = b.Sub(x, b.ReduceMean(x, axes=[-1]))
        squares = self.dice.call(lambda: b.Pow(centred, 2.0), lambda: b.Mul(centred, centred))
        y = b.Div(centred, b.Sqrt(b.Add(b.ReduceMean(squares, axes=[-1]), 1e-5)))
        if self.dice.chance(0.5):
            y = b.Mul(y, self.dice.among([1, 3, -2], self.length))
            y = b.Add(y, np.zeros(self.length, np.float32))
        return b.Sign(y)

    def stage(self, b, x):
        dice = self.dice
        for layer in dice.pick([], [self.affine]) + [self.product] * dice.pick(0, 1, 1, 1):
            x = layer(b, x)
        for _ in range(dice.pick(0, 0, 1, 2)):
            x = self.affine(b, x)
        if dice.chance(0.25):
            return dice.pick(self.place_of_extreme, self.sign_of_norm)(b, x)
        return self.stepwise(b, self.quotient(b, x))


def draw(dice):
    maker = Exact(dice)
    shape = 1, maker.channels, maker.length

    def step(b, position, x, h):
        y = maker.stage(b, b.Add(x, h))
        if dice.chance(0.3):
            y = maker.stage(b, b.Mod(y, 5.0, fmod=1))
        return b.Clip(y, -2.0, 2.0), y

    def entries():
        return [dice.whole(*shape, most=dice.pick(1, 4, 8))]

    return recurrence(dice, step, entries, [dice.whole(*shape, most=2)], tolerance=1e-6)
