"""Loops with exits, branches, inner loops and integer states."""

import numpy as np

from graphs import Graph, branch, gru_step
from loop_checks import BOOL, FLOAT, FOREVER, INT
from random_graphs.case import Case

WIDTH = 4
TYPES = [FLOAT, INT, BOOL]  # of a state: a row of floats, a count and a flag


class Maker:
    """Each method adds a random piece to a body, from its state and the step's entry."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]()

    def number(self, high):
        return int(self.rng.integers(high))

    def scores(self, b, h, n, x):
        """Return the row that decisions are made on."""
        return b.Reshape(b.Add(h, x), [-1])

    def condition(self, b, h, n, flag, x):
        return self.pick(
            lambda: b.Greater(b.Gather(self.scores(b, h, n, x), self.number(WIDTH)), -0.3),
            lambda: b.Not(b.Equal(b.Mod(n, 2 + self.number(5)), 1)),
            lambda: b.Or(flag, b.Less(n, self.number(9))),
        )

    def integer(self, b, h, n, flag, x):
        row = self.scores(b, h, n, x)
        return self.pick(
            lambda: b.Add(n, b.ArgMax(row, keepdims=0)),
            lambda: b.Mod(b.Sub(b.Mul(n, 7), b.ArgMin(row, keepdims=0)), 1 << 40),
            lambda: b.Where(flag, b.Div(n, 2), b.Add(n, 3)),
            lambda: b.Gather(b.CumSum(b.Add(n, np.arange(3)), 0), b.Cast(flag, to=7)),
        )

    def floats(self, b, h, n, flag, x):
        place = b.Reshape(b.Mod(n, WIDTH), [1])
        return self.pick(
            lambda: gru_step(b, x, h, WIDTH, WIDTH),
            lambda: b.Tanh(b.Add(b.Gather(b.weights(WIDTH, WIDTH), place), b.Mul(h, x))),
            lambda: b.Add(b.Mul(h, 0.5), b.OneHot(place, WIDTH, [-0.25, 0.5])),
            lambda: b.Sin(b.Add(x, b.GatherElements(h, b.Unsqueeze(place, [0]), axis=1))),
        )

    def step(self, b, state, x, depth):
        for _ in range(1 + self.number(3)):
            state = self.statement(b, state, x, depth)
        return state

    def statement(self, b, state, x, depth):
        h, n, flag = state

        def choice():
            def side(c):
                return self.step(c, state, x, depth - 1) if self.number(3) else state

            return branch(b, self.condition(b, *state, x), side, side)

        def inner_loop():
            def body(c, j, h, n, flag):
                new = self.step(c, [h, c.Add(n, j), flag], x, depth - 1)
                return self.condition(c, *new, x) if self.number(2) else True, *new

            entry = self.condition(b, *state, x) if self.number(2) else True
            results = b.loop(body, self.number(4), state, 0, entry, TYPES)
            b.nodes[-1].name = results[0]  # a graph may have several
            return results

        plain = [
            lambda: [self.floats(b, *state, x), n, flag],
            lambda: [h, self.integer(b, *state, x), flag],
            lambda: [h, n, b.Xor(flag, self.condition(b, *state, x))],
        ]
        return self.pick(*plain, *[choice, choice, inner_loop] * (depth > 0))


class ExactMaker(Maker):
    """Its decisions read no float state: among very many, rounding would flip one."""

    def scores(self, b, h, n, x):
        return b.Reshape(b.Mul(x, b.Cast(b.Sub(b.Mod(n, 4), 1), to=1)), [-1])


def random_loop(seed, maker_type=Maker, depth=2):
    """Return a model, its sets of feeds, and what bounds its loop."""
    g, maker = Graph(seed), maker_type(seed)
    xs = g.input("xs", g.random(12, 1, WIDTH), [None, 1, WIDTH])
    h = g.input("h", g.random(1, WIDTH), [1, WIDTH])
    bound = maker.pick(lambda: "length", lambda: "counter", lambda: "nothing")
    length, has_exit = g.length(xs), maker.number(3) > 0

    def body(b, i, *state):
        x = b.Gather(xs, b.Mod(i, length) if bound == "nothing" else i)
        new = maker.step(b, list(state), x, depth)
        goes_on = maker.condition(b, *new, x) if has_exit else True
        if bound == "counter":
            goes_on = b.And(goes_on, b.Less(b.Add(i, 1), length))
        return goes_on, *new, *new

    count = {"length": length, "counter": FOREVER, "nothing": g.input("count", 15)}[bound]
    model = g.model(*g.loop(body, count, [h, 2, False], 3, types=TYPES))
    feeds = [g.feeds | {"xs": g.random(steps, 1, WIDTH)} for steps in (1, 2, 12, 12, 40)]
    return model, feeds, bound


def draw(dice):
    model, feeds, _ = random_loop(dice.number(0, 2**31), ExactMaker, depth=dice.pick(1, 1, 2))
    return Case(model, "rewrite", [[each] for each in feeds], tolerance=1e-3)
