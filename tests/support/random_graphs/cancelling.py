"""The same terms from two equal inputs, which cancel exactly, ahead of ops that show any rest."""

from random_graphs.forms import recurrence


def _term(dice, h, width):
    """Return a function of a graph and a value, to be applied to both inputs."""
    scale = dice.normal(*dice.pick((), (width,)))
    matrix = dice.normal(width, width, scale=width**-0.5)
    return dice.pick(
        lambda b, x: b.Mul(x, x),
        lambda b, x: b.Mul(x, h),
        lambda b, x: b.Mul(x, scale),
        lambda b, x: b.Add(x, scale),
        lambda b, x: b.Add(b.Mul(x, scale), h),
        lambda b, x: b.Div(x, b.Add(b.Abs(scale), 0.5)),
        lambda b, x: b.MatMul(x, matrix),
        lambda b, x: b.Mul(x, b.Sigmoid(x)),
    )


def draw(dice):
    shape = dice.pick(1, 4), dice.pick(3, 16, 21)

    def step(b, position, x, twin, h):
        first, second = x, twin
        for _ in range(dice.number(1, 2)):
            term = _term(dice, h, shape[1])
            first, second = term(b, first), term(b, second)
        zero = dice.call(
            lambda: b.Sub(first, second),
            lambda: b.Add(first, b.Neg(second)),
            lambda: b.Add(b.Neg(first), second),
            lambda: b.Add(first, b.Mul(second, -1.0)),
            lambda: b.Sum(first, b.Neg(second)),
        )
        if dice.chance(0.3):
            zero = b.Mul(zero, dice.normal(shape[1]))
        y = dice.call(
            lambda: dice.op(b, "Sqrt", "Sign", "Floor", "Ceil")(zero),
            lambda: dice.op(b, "Sqrt", "Sign", "Floor", "Ceil")(zero),
            lambda: b.Where(dice.op(b, "Equal", "Less", "Greater")(zero, 0.0), x, h),
            lambda: b.Cast(b.Cast(zero, to=9), to=1),
            lambda: b.Cast(dice.op(b, "Equal", "Less", "GreaterOrEqual")(first, second), to=1),
        )
        return b.Mul(b.Tanh(b.Add(x, h)), 0.5), y

    return recurrence(dice, step, lambda: [dice.normal(*shape)] * 2, [dice.normal(*shape)])
