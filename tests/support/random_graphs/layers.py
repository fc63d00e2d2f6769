"""Steps with a cell among the layers that ORT fuses when it saves a model."""

from random_graphs.cells import add_cell
from random_graphs.forms import recurrence


def activation(dice, b, x):
    def gelu():
        return b.Mul(b.Mul(x, b.Add(b.Erf(b.Div(x, 2**0.5)), 1.0)), 0.5)

    return dice.call(
        lambda: dice.op(b, "Relu", "Tanh", "Sigmoid", "HardSigmoid")(x),
        lambda: b.Relu(x),
        lambda: b.LeakyRelu(x, alpha=0.2),
        lambda: b.Clip(x, -0.5, 1.0),
        lambda: b.Mul(x, b.Sigmoid(x)),
        gelu,
    )


def _layer(dice, b, x, rows, width):
    """It takes and gives [1, rows, width]."""
    matrix, bias = dice.normal(width, width, scale=width**-0.5), dice.normal(width, scale=0.3)

    def dense():
        y = b.Gemm(b.Squeeze(x, [0]), matrix, bias, transB=dice.number(0, 1))
        return b.Unsqueeze(activation(dice, b, y), [0])

    def convolution():
        y = b.Conv(x, dice.normal(rows, rows, 3, scale=0.3), dice.normal(rows), pads=[1, 1])
        if dice.chance(0.3):
            y = b.BatchNormalization(y, *dice.normal(3, rows), 1 + dice.normal(rows) ** 2)
        return activation(dice, b, b.Add(y, x) if dice.chance(0.4) else y)

    def attention():
        scores = b.Div(b.MatMul(x, b.Transpose(x, perm=[0, 2, 1])), float(width))
        return b.MatMul(b.Softmax(scores), x)

    def norm():
        y = b.Add(x, b.MatMul(x, matrix))
        y = b.Sub(y, b.ReduceMean(y, axes=[-1]))
        y = b.Div(y, b.Sqrt(b.Add(b.ReduceMean(b.Pow(y, 2.0), axes=[-1]), 0.1)))
        return b.Add(b.Mul(y, dice.normal(width, scale=0.5)), bias)

    def biased():
        return activation(dice, b, b.Add(b.MatMul(x, matrix), bias))

    return dice.call(dense, convolution, attention, norm, biased)


def draw(dice):
    rows, width = dice.pick(1, 2, 5), dice.pick(4, 9, 32)

    def step(b, position, x, h, c):
        for _ in range(dice.number(0, 1)):
            x = _layer(dice, b, x, rows, width)
        _, h, c = add_cell(dice, b, x, width, width, (h, c))
        return h, c, _layer(dice, b, h, rows, width)

    states = [dice.normal(1, rows, width, scale=0.4) for _ in "hc"]
    opset = dice.number(13, 17)
    return recurrence(dice, step, lambda: [dice.normal(1, rows, width)], states, opset=opset)
