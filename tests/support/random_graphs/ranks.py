"""Steps on values of about the highest rank that compiles, which a loop's ports then exceed."""

from random_graphs.forms import recurrence


def _layer(dice, b, x, shape):
    rank, axis = len(shape), dice.number(0, len(shape) - 1)
    order = dice.rng.permutation(rank).tolist()
    return dice.call(
        lambda: b.Add(x, dice.normal(*(dice.pick(1, size) for size in shape))),
        lambda: b.Reshape(b.Tanh(b.Transpose(x, perm=order)), list(shape)),
        lambda: b.Sub(x, b.ReduceMean(x, axes=sorted(order[: dice.number(1, 4)]))),
        lambda: b.Softmax(x, axis=axis),
        lambda: b.MatMul(x, dice.normal(shape[-1], shape[-1], scale=0.5)),
        lambda: b.Squeeze(b.Sin(b.Unsqueeze(x, [axis])), [axis]),
        lambda: b.ReduceSum(b.Gather(x, [[0] * shape[axis]] * 2, axis=axis), [axis], keepdims=0),
        lambda: b.Slice(b.Concat(x, b.Neg(x), axis=axis), [1], [1 + shape[axis]], [axis]),
        lambda: b.Slice(b.Tile(x, [1 + (i in order[:3]) for i in range(rank)]), [0] * rank, shape),
    )


def draw(dice):
    shape = tuple(dice.pick(1, 2) for _ in range(dice.pick(6, 7, 7, 8, 8, 9)))

    def step(b, position, x, h):
        y = b.Add(x, h)
        for _ in range(dice.number(1, 3)):
            y = _layer(dice, b, y, shape)
        return b.Mul(b.Tanh(y), 0.3), y

    return recurrence(dice, step, lambda: [dice.normal(*shape)], [dice.normal(*shape)])
