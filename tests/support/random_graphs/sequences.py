"""Whole-sequence models, causal or with look-ahead, in opsets 11 to 21."""

import numpy as np

from random_graphs.case import Case
from random_graphs.cells import add_cell
from random_graphs.forms import finished
from random_graphs.layers import activation
from streamed_layers import RandomLayers

PLANES, BANDS = 32, 2  # with this many channels, ORT keeps a 2-D convolution


class Stack(RandomLayers):
    """Each layer takes and gives [rows, 4, time]."""

    def __init__(self, dice):
        super().__init__(dice.number(0, 2**31))
        self.dice, self.opset = dice, dice.number(11, 21)
        self.period = 1  # a multiple of the total stride, while `has_whole_strides`

    def Squeeze(self, x, axes):
        squeeze = self.__getattr__("Squeeze")
        return squeeze(x, axes) if self.opset >= 13 else squeeze(x, axes=axes)

    def weights(self, *shape):
        return self.name_of(self.random(*shape, scale=0.25))

    def window(self, x, stride, keeps_length):
        self.period *= stride
        return super().window(x, stride, keeps_length)

    def recurrent(self, x, op=None):
        y, h, _ = add_cell(self.dice, self, self.Transpose(x, perm=[2, 0, 1]), 4, 4)
        return self.Transpose(self.Squeeze(y, [1]), perm=[1, 2, 0]), h

    def activated(self, x):
        return activation(self.dice, self, self.window(x, 1, keeps_length=True))

    def dense(self, x):
        y = self.Mul(self.MatMul(self.Transpose(x, perm=[0, 2, 1]), self.weights(4, 4)), 0.7)
        y = activation(self.dice, self, self.Add(y, self.weights(4)))
        return self.Transpose(y, perm=[0, 2, 1])

    def image_layer(self, x, time_axis):
        size, dilation = self.pick(1, 2, 3, 3), self.pick(1, 1, 2)
        border = (size - 1) * dilation
        before = self.pick(border, border // 2)
        order = 1 if time_axis == 2 else -1
        y = self.Conv(
            x,
            self.random(PLANES, PLANES, *[size, 3][::order], scale=0.06),
            self.weights(PLANES),
            dilations=[dilation, 1][::order],
            pads=[before, 1][::order] + [border - before, 1][::order],
        )
        return activation(self.dice, self, self.Add(y, x) if self.dice.chance(0.4) else y)

    def image(self, x):
        time_axis, swap = self.pick(2, 3), [0, 1, 3, 2]
        y = self.Reshape(self.Conv(x, self.weights(PLANES * BANDS, 4, 1)), [0, PLANES, BANDS, -1])
        y = self.Transpose(y, perm=swap) if time_axis == 2 else y
        for _ in range(self.number(1, 2)):
            y = self.image_layer(y, time_axis)
        y = self.Transpose(y, perm=swap) if time_axis == 2 else y
        y = self.Reshape(y, [0, PLANES * BANDS, -1])
        return self.Conv(y, self.random(4, PLANES * BANDS, 1, scale=0.1))

    def layer(self, x):
        return self.dice.call(
            lambda: self.any_layer(x) if self.dice.chance(0.5) else self.same_length(x, 1),
            lambda: self.window(x, 2, keeps_length=True),
            lambda: self.Add(x, self.activated(x)),
            lambda: self.pick(self.activated, self.dense)(x),
            lambda: self.image(x),
        )


def draw(dice):
    g, rows = Stack(dice), dice.number(1, 2)
    dtype = dice.pick(*[np.float32] * 4, np.int16, np.uint8, np.int8, np.int32)

    def samples(length):
        x = dice.normal(rows, 4, length)
        return x if dtype == np.float32 else np.abs(x * 20).astype(dtype)

    y = g.input("x", samples(1), [dice.pick(rows, "rows"), 4, "time"])
    if dtype != np.float32:
        y = g.Div(g.Cast(y, to=1), 32.0)
    for _ in range(dice.number(1, 2)):
        y = g.layer(y)
    y, last = g.recurrent(y)
    if dice.chance(0.3):
        y = g.activated(y)
    outputs = {"y0": y} | ({"last": last} if dice.chance(0.3) else {})
    # Stock aborts if a GRU is left with no steps, so only layers that keep the length get few.
    lengths = [g.period, g.period * dice.number(2, 12)] if g.has_whole_strides else [144]
    return Case(
        finished(dice, g, outputs, g.opset),
        dice.pick(*["make_streamable"] * 4, "rewrite"),
        [[{"x": samples(length)}] for length in lengths],
        time_axes={"x": 2, "y0": 2},
    )
