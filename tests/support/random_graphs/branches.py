"""Steps with 10 to 40 branches: one after another, or each in the else of the one before."""

import numpy as np

from graphs import branch
from random_graphs.forms import recurrence

WIDTH = 4
DEEPEST = 20  # protobuf does not parse graphs that nest much deeper


def draw(dice):
    count = dice.pick(dice.number(10, 20), dice.number(10, 20), dice.number(21, 40))
    nested = dice.pick(0, 0, 0, dice.number(2, min(count, DEEPEST)))

    def step(b, position, scores, x, token, h):
        key = dice.call(
            lambda: b.ArgMax(scores, keepdims=0),
            lambda: b.Gather(token, 0),
            lambda: b.Mod(position.index, count) if position else b.Gather(token, 0),
        )
        holds = dice.pick(
            lambda c, k: c.Equal(key, k),
            lambda c, k: c.Less(key, k),
            lambda c, k: c.Greater(c.Gather(scores, k), 1.0),
        )
        reads = dice.chance(0.4)

        def action(c, k, value):
            if reads:
                return c.Gather(dice.normal(count, WIDTH), key)
            return dice.call(
                lambda: c.Tanh(c.MatMul(value, dice.normal(WIDTH, WIDTH, scale=0.3))),
                lambda: c.Add(x, dice.normal(WIDTH)),
                lambda: c.Mul(value, 0.7),
            )

        def choice(c, k, last, value):
            def otherwise(d):
                return [choice(d, k + 1, last, value) if k < last else value]

            return branch(c, holds(c, k), lambda d: [action(d, k, value)], otherwise)[0]

        value = choice(b, 0, nested, b.Add(x, h))
        for k in range(nested + 1, count):
            value = choice(b, k, k, value)
        return b.Mul(b.Tanh(value), 0.5), value

    def entries():
        return dice.normal(count), dice.normal(WIDTH), np.array([dice.number(0, count - 1)])

    return recurrence(dice, step, entries, [dice.normal(WIDTH)])
