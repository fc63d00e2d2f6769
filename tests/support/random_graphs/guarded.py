"""Steps with reads that would fail if their branch ran when it is not taken."""

import numpy as np

from graphs import branch
from random_graphs.forms import add_loop, recurrence

WIDTH, ROWS = 4, 5  # tokens run from -2 to 8, so that some are zero and some beyond a table


class Step:
    """A read is a list of conditions and a function that gives a row, which is safe where all hold.
    Each takes the graph to add to, so that one read can be made in several places."""

    def __init__(self, dice, position, x, token, buffer):
        self.dice, self.position, self.x, self.token, self.buffer = dice, position, x, token, buffer
        kinds = [self.lookup, self.quotient, self.scatter, self.inner_lookups, self.never]
        if position:
            kinds += [self.neighbour, self.neighbour, self.fixed_entry, self.share, self.window]
        self.reads = [dice.call(*kinds) for _ in range(dice.number(1, 2))]

    def scaled(self, b, integer):
        return b.Mul(self.x, b.Sin(b.Cast(integer, to=1)))

    def lookup(self):
        table, token = self.dice.normal(ROWS, WIDTH), self.token
        conditions = [lambda b: b.Less(token, ROWS), lambda b: b.GreaterOrEqual(token, 0)]
        return conditions[: self.dice.number(1, 2)], lambda b: b.Gather(table, token)

    def quotient(self):
        op, token = self.dice.pick("Div", "Mod"), self.token
        test = self.dice.pick(lambda b: b.Not(b.Equal(token, 0)), lambda b: b.Greater(token, 0))
        return [test], lambda b: self.scaled(b, getattr(b, op)(23, token))

    def scatter(self):
        weights = self.dice.normal(ROWS, scale=0.4)

        def read(b):
            place, row = b.Reshape(self.token, [1, 1]), b.Unsqueeze(self.x, [0])
            return b.MatMul(weights, b.ScatterND(self.buffer, place, row))

        return [lambda b: b.Less(self.token, ROWS)], read

    def summed(self, b, table, first, count):
        def body(c, j, total):
            return True, c.Tanh(c.Add(total, c.Gather(table, c.Add(first, j))))

        (total,) = add_loop(b, body, count, [self.x], 0, [np.float32])
        return b.Reshape(total, [WIDTH])  # stock's Scan must know the rank

    def inner_lookups(self):
        table, token, count = self.dice.normal(ROWS, WIDTH), self.token, self.dice.number(1, 3)
        if self.dice.chance(0.3):  # the data count the steps
            return [lambda b: b.Less(token, ROWS + 1)], lambda b: self.summed(b, table, 0, token)
        fits = [lambda b: b.LessOrEqual(b.Add(token, count), ROWS)]
        return fits, lambda b: self.summed(b, table, token, count)

    def never(self):
        table = self.dice.normal(ROWS, WIDTH)
        read = self.dice.pick(
            lambda b: b.Gather(table, b.Add(b.Size(self.x), ROWS)),
            lambda b: self.scaled(b, b.Div(7, b.Sub(b.Size(self.x), WIDTH))),
            lambda b: b.Gather(table, b.Add(self.token, 50)),
        )
        return [lambda b: b.Greater(self.token, 20)], read

    def neighbour(self):
        at, offset = self.position, self.dice.pick(1, 1, 2, 3, -1, -3)

        def is_inside(b):
            index = b.Add(at.index, offset)
            return b.Less(index, at.length) if offset > 0 else b.GreaterOrEqual(index, 0)

        return [is_inside], lambda b: b.Gather(at.sequence, b.Add(at.index, offset))

    def longer_than(self, count):
        """Return a condition that holds only if the sequence has more entries."""
        at = self.position
        return self.dice.pick(
            lambda b: b.GreaterOrEqual(at.index, count),
            lambda b: b.Equal(b.Mod(at.index, count + 1), count),
            lambda b: b.Greater(at.length, count),
        )

    def fixed_entry(self):
        index = self.dice.number(1, 3)
        return [self.longer_than(index)], lambda b: b.Gather(self.position.sequence, index)

    def share(self):
        op, count, at = self.dice.pick("Div", "Mod"), self.dice.number(1, 2), self.position

        def read(b):
            return self.scaled(b, getattr(b, op)(64, b.Sub(b.length(at.sequence), count)))

        return [self.longer_than(count)], read

    def window(self):
        at, count = self.position, self.dice.number(2, 3)
        fits = [lambda b: b.LessOrEqual(b.Add(at.index, count), at.length)]
        return fits, lambda b: self.summed(b, at.sequence, at.index, count)

    def mixed(self, b, value, values):
        other = self.dice.pick(*values)
        return self.dice.call(
            lambda: value,
            lambda: b.Tanh(value),
            lambda: b.Mul(b.Sub(value, other), 0.5),
            lambda: b.Tanh(
                b.MatMul(b.Add(value, other), self.dice.normal(WIDTH, WIDTH, scale=0.2))
            ),
        )

    def choice(self, b, condition, taken, values, count):
        def not_taken(c):
            return [self.dice.pick(*values) for _ in range(count)]

        if self.dice.chance(0.25):
            return branch(b, b.Not(condition), not_taken, taken)
        return branch(b, condition, taken, not_taken)

    def guarded(self, b, conditions, read, values, count):
        if not conditions:
            row = read(b)
            return [self.mixed(b, row, values) for _ in range(count)]
        condition, rest = conditions[0](b), conditions[1:]
        if rest and self.dice.chance(0.4):
            condition, rest = b.And(condition, rest[0](b)), rest[1:]
        return self.choice(
            b, condition, lambda c: self.guarded(c, rest, read, values, count), values, count
        )

    def statement(self, b, values):
        """Return some new rows: from a read, or from the latest rows, under an If."""
        column = self.dice.number(0, WIDTH - 1)

        def by_data(c):
            return c.Greater(c.Gather(self.x, column), 0.0)

        if len(values) > 2 and self.dice.chance(0.4):
            conditions, read = [by_data], lambda c: c.Add(values[-1], values[1])
        else:
            conditions, read = self.dice.pick(*self.reads)
            conditions = self.dice.pick(conditions, conditions, [by_data, *conditions])
        return self.guarded(b, conditions, read, values, self.dice.pick(1, 2, 2, 3))


def draw(dice):
    def step(b, position, x, token, h, buffer):
        maker, values = Step(dice, position, x, b.Gather(token, 0), buffer), [x, h]
        for _ in range(dice.number(1, 3)):
            values += maker.statement(b, values)
        if dice.chance(0.25):
            place, row = b.Reshape(token, [1, 1]), b.Unsqueeze(values[-1], [0])
            fits, old = b.Less(maker.token, ROWS), buffer
            (buffer,) = branch(b, fits, lambda c: [c.ScatterND(old, place, row)], lambda c: [old])
        return b.Mul(b.Tanh(values[-1]), 0.5), buffer, dice.pick(*values[2:])

    def entries():
        return dice.normal(WIDTH), np.array([dice.number(-2, 8)])

    return recurrence(dice, step, entries, [dice.normal(WIDTH), dice.normal(ROWS, WIDTH)])
