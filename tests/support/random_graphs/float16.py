"""float16 steps whose values pass its largest number, and may come back.

All values are positive and have few bits, so that none cancels, is NaN, or lands by the limit.
"""

import numpy as np

from random_graphs.forms import recurrence

HALF = np.float16
SAMPLES = [0.5, 1, 3, 16, 256, 384, 512, 4096, 49152]
WIDTH = 4


def _layer(dice, b, value, x, values):
    other = dice.pick(*values)
    return dice.call(
        lambda: b.Mul(value, dice.pick(value, x)),
        lambda: b.Mul(value, HALF(dice.pick(2**-12, 2**-6, 0.5, 64))),
        lambda: b.Div(value, HALF(dice.pick(4096, 2**-6))),
        lambda: dice.op(b, "Add", "Max", "Min")(value, other),
        lambda: dice.op(b, "Abs", "Relu", "Sqrt", "Identity")(value),
        lambda: b.Clip(value, *dice.pick([HALF(2**-10)], ["", HALF(1024)], [HALF(1), HALF(32768)])),
        lambda: b.MatMul(value, dice.among([2**-8, 0.5, 2], WIDTH, WIDTH, dtype=HALF)),
        lambda: b.Reshape(b.Transpose(b.Reshape(value, [2, 2])), [1, WIDTH]),
        lambda: b.Cast(b.Mul(b.Cast(value, to=1), dice.pick(2.0**-8, 4.0)), to=10),
    )


def draw(dice):
    def step(b, position, x, h):
        values = [x, h, dice.op(b, "Mul", "Add")(x, dice.pick(x, h))]
        for _ in range(dice.number(2, 5)):
            values.append(_layer(dice, b, values[-1], x, values))
        return b.Max(b.Min(dice.pick(*values[2:]), h), x), values[-1], dice.pick(*values[2:])

    def sample():
        return dice.among(SAMPLES, 1, WIDTH, dtype=HALF)

    return recurrence(dice, step, lambda: [sample()], [sample()], outputs=2, tolerance=8e-3)
