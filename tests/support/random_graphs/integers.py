"""Steps whose int32 and int64 arithmetic overflows.

There are no reductions, whose sums stock may saturate, and no divisor of -1, on which it aborts.
"""

import numpy as np
from onnx import helper

from random_graphs.forms import recurrence

WIDTH = 4


class Integers:
    def __init__(self, dice):
        self.dice, self.dtype = dice, np.dtype(dice.pick(np.int32, np.int32, np.int64))
        self.top = int(np.iinfo(self.dtype).max)
        self.type = helper.np_dtype_to_tensor_dtype(self.dtype)

    def constant(self, *shape):
        top, root = self.top, 1 << (4 * self.dtype.itemsize)
        large = [
            top,
            top - 2,
            -top - 1,
            -top + 1,
            top // 3,
            -top // 3,
            top // 2 + 1,
            root,
            root + 1,
        ]
        return self.dice.among([*large, 0, 1, 2, -3, 7], *shape, dtype=self.dtype)

    def small(self, *options):
        return np.array(self.dice.pick(*options), self.dtype)

    def operand(self, values):
        return self.dice.pick(*values) if self.dice.chance(0.4) else self.constant()

    def comparison(self, b, values):
        compare = self.dice.op(b, "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Equal")
        return compare(values[-1], self.dice.pick(*values[:-1], self.small(0), self.constant()))

    def grown(self, b, values):
        dice, value = self.dice, self.dice.pick(*values[-2:])
        factor = self.small(2, 3, 4, 1 << 16, 1000003)
        return dice.call(
            lambda: b.Add(value, self.constant()),
            lambda: dice.op(b, "Add", "Sub", "Mul")(value, self.operand(values)),
            lambda: dice.op(b, "Add", "Sub", "Mul")(self.operand(values), value),
            lambda: dice.op(b, "Min", "Max")(value, self.operand(values)),
            lambda: dice.op(b, "Neg", "Abs", "Sign")(value),
            lambda: dice.op(b, "Div", "Mod")(value, self.small(2, 3, -5, 1 << 16, self.top)),
            lambda: dice.op(b, "Div", "Mod")(b.Mul(value, factor), factor),
            lambda: b.Where(self.comparison(b, values), value, self.operand(values)),
            lambda: b.Cast(b.Cast(value, to=6), to=self.type),
            lambda: b.Cast(b.Mul(b.Cast(value, to=7), 3_000_000_019), to=self.type),
        )

    def as_floats(self, b, values, x):
        value, table = values[-1], self.dice.normal(5)
        return self.dice.call(
            lambda: b.Mul(x, b.Mul(b.Cast(value, to=1), 1 / self.top)),
            lambda: b.Where(self.comparison(b, values), b.Neg(x), x),
            lambda: b.Mul(x, b.Cast(self.comparison(b, values), to=1)),
            lambda: b.Add(x, b.Gather(table, b.Mod(value, self.small(5)))),
        )


def draw(dice):
    maker, shape = Integers(dice), dice.pick((), (1,), (1,), (WIDTH,))

    def step(b, position, x, sample, h, counter):
        counted = dice.op(b, "Add", "Add", "Sub")(counter, maker.constant())
        sources = [sample, b.Size(x)] + ([position.index, position.length] * 2 if position else [])
        source = b.Cast(dice.pick(*sources), to=maker.type)
        values = dice.pick([source, counter, counted], [counter, counted, source])
        for _ in range(dice.number(0, 4)):
            values.append(maker.grown(b, values))
        following = dice.call(
            lambda: counted,
            lambda: counted,
            lambda: b.Add(b.Mul(counter, maker.small(1664525)), maker.constant()),
            lambda: b.Add(counter, dice.pick(*values) if shape else maker.constant()),
        )
        y = b.Tanh(b.Add(maker.as_floats(b, values, x), h))
        shown = dice.call(lambda: values[-1], lambda: maker.comparison(b, values), lambda: b.Neg(y))
        return b.Mul(y, 0.5), following, y, shown

    def entries():
        return dice.normal(WIDTH), maker.constant(*shape or (1,))

    return recurrence(dice, step, entries, [dice.normal(WIDTH), maker.constant(*shape)], outputs=2)
